"""Calling a model's chat template, with the run's settings and date."""

import datetime
import functools
import itertools
import json
import operator
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from forktune.data.example import Message, text_of
from forktune.data.media.decoding import Decoded
from forktune.data.rendering.backend import CompiledTemplate
from forktune.data.rendering.options import RenderOptions

# What a template raises at a chat that it was not written for.
TEMPLATE_ERRORS = (jinja2.TemplateError, TypeError, ValueError, AttributeError, LookupError)


class Dialect(NamedTuple):
    """Templates differ in the form in which they take the same chat. The default is the form of transformers' docs."""

    other_content: bool = False  # parts for a tokenizer, or strings for a multimodal processor
    arguments_as_text: bool = False  # a tool call's arguments as JSON text, in place of an object
    wrapped_tools: bool = False  # a bare tool schema inside {"type": "function", "function": ...}


DIALECTS = [Dialect(*flags) for flags in sorted(itertools.product((False, True), repeat=3), key=sum)]  # usual first


class _Rendered(NamedTuple):
    inputs: list[Any]  # the dialect, the tools and each message
    text: str


class ChatTemplate:
    def __init__(self, processor: Any, source: str | dict[str, str], options: RenderOptions) -> None:
        self.processor = processor
        self._is_multimodal = hasattr(processor, "tokenizer")
        named = source if isinstance(source, dict) else {"default": source}
        self._sources = {name: _with_fixed_date(text, options.date) for name, text in named.items()}
        self._kwargs = options.template_kwargs
        # SmolVLM2's passes over a video, and its processor then takes another template that writes this text.
        self._video_text = options.frames_are_images and not any("video" in text for text in named.values())
        self._last_prompt = _Rendered([], "")

    @property
    def sources(self) -> list[str]:
        return list(self._sources.values())

    @property
    def fingerprint_parts(self) -> Any:
        return self._sources, self._kwargs

    def arguments(
        self, messages: list[Message], tools: list[Any] | None, dialect: Dialect, media: Decoded | None = None
    ) -> dict[str, Any]:
        """Return the arguments of `apply_chat_template` for a chat, with any decoded `media` in their slots."""
        name = "tool_use" if tools and "tool_use" in self._sources else "default"
        source = self._sources[name]
        if tools and dialect.wrapped_tools:
            tools = [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]
        queues = {kind: iter(values) for kind, values in (media or {}).items()}
        conversation = [self._in_dialect(message, dialect, queues) for message in messages]
        return {"conversation": conversation, "tools": tools, "chat_template": source, **self._kwargs_for(source)}

    def render(
        self, messages: list[Message], tools: list[Any] | None, dialect: Dialect, generation_prompt: bool = False
    ) -> str:
        # A prompt is asked for again by each of its answers. Equal values, such as 1 and True, need not print alike,
        # so they must be the very same objects, which nothing changes once they are in an example.
        inputs = [dialect, tools, *messages]
        last = self._last_prompt
        if generation_prompt and len(inputs) == len(last.inputs) and all(map(operator.is_, inputs, last.inputs)):
            return last.text
        text = self._render(messages, tools, dialect, generation_prompt)
        if generation_prompt:
            self._last_prompt = _Rendered(inputs, text)
        return text

    def _render(
        self, messages: list[Message], tools: list[Any] | None, dialect: Dialect, generation_prompt: bool
    ) -> str:
        if tools is None and not dialect.other_content and self._compiled is not None:
            as_strings = _as_strings(messages)
            if as_strings:
                return self._compiled.render(as_strings, generation_prompt)
        arguments = self.arguments(messages, tools, dialect)
        return self.processor.apply_chat_template(**arguments, add_generation_prompt=generation_prompt, tokenize=False)

    @functools.cached_property
    def _compiled(self) -> CompiledTemplate | None:
        source = self._sources["default"]
        kwargs = self._kwargs_for(source)
        can_serve = CompiledTemplate.can_serve(self.processor, kwargs)
        return CompiledTemplate(self.processor, source, kwargs) if can_serve else None

    def _kwargs_for(self, source: str) -> dict[str, Any]:
        """A processor would take a keyword that its template does not read for a setting of its own."""
        return {key: value for key, value in self._kwargs.items() if key in source}

    def _in_dialect(self, message: Message, dialect: Dialect, media_queues: dict[str, Any]) -> Message:
        message = dict(message)
        has_media = any(part["type"] != "text" for part in message["content"])
        takes_parts = self._is_multimodal != dialect.other_content
        if takes_parts or has_media:
            message["content"] = [one for part in message["content"] for one in self._filled(part, media_queues)]
        else:
            message["content"] = text_of(message)
        if dialect.arguments_as_text and "tool_calls" in message:
            message["tool_calls"] = [_with_arguments_as_text(call) for call in message["tool_calls"]]
        return message

    def _filled(self, part: dict[str, Any], media_queues: dict[str, Any]) -> list[dict[str, Any]]:
        kind = part["type"]
        if kind in media_queues:
            value = next(media_queues[kind])
            part = {**part, kind: value.frames if kind == "video" else value}
        return [part, {"type": "text", "text": "<video>"}] if kind == "video" and self._video_text else [part]


def with_tools(source: str) -> str:
    """Return a template that writes tools, calls and results as text within the turns of this one."""
    return Path(__file__).with_name("with_tools.jinja").read_text(encoding="utf-8") + source


def with_variables(source: str | dict[str, str], variables: dict[str, Any]) -> Any:
    """Return a template in which these have their values, unless the caller gives others."""
    if isinstance(source, dict):
        return {name: with_variables(text, variables) for name, text in source.items()}
    defaults = (f"{{% set {name} = {name} | default({value!r}) %}}\n" for name, value in variables.items())
    return "".join(defaults) + source


def _as_strings(messages: list[Message]) -> list[dict[str, str]] | None:
    """Return a chat whose messages are only a role and one text, with each text as a string. Of any other, None."""
    as_strings = []
    for message in messages:
        parts = message["content"]
        if len(message) != 2 or len(parts) != 1 or parts[0]["type"] != "text":
            return None
        as_strings.append({**message, "content": str(parts[0]["text"])})
    return as_strings


def _with_arguments_as_text(call: dict[str, Any]) -> dict[str, Any]:
    text = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return {**call, "function": {**call["function"], "arguments": text}}


def _with_fixed_date(source: str, date: datetime.date) -> str:
    """Put a macro before the template that takes the place of `strftime_now`, and always gives midnight on `date`.

    transformers lets no function be passed to a template, so the macro replaces each format code by its value.
    """
    if "strftime_now" not in source:
        return source
    codes = [f"%{letter}" for letter in "aAbBcdeFHIjmMpSTuwxXyYzZ"]
    codes += ["%-d", "%-m", "%-H", "%-I"]
    replacements = "".join(f".replace('{code}', {json.dumps(date.strftime(code))})" for code in codes)
    # transformers has Jinja drop the one line break that follows a block.
    return "{% macro strftime_now(format) %}{{ format" + replacements + " }}{% endmacro %}\n" + source
