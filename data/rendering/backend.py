"""The ids and the text that transformers would give, without the work that it repeats on every call."""

import functools
import inspect
import re
from collections.abc import Callable
from typing import Any

import transformers
from transformers.utils.chat_template_utils import _compile_jinja_template

_METHODS = ("__call__", "encode", "_encode_plus", "apply_chat_template")
_BOUNDARY_CHARACTERS = 64  # of a prompt, which is enough to tokenise what follows as if the whole were there
_REMEMBERED_PIECES = 512
_LONGEST_REMEMBERED_PIECE = 32_000  # characters


def is_standard(processor: Any) -> bool:
    """Say whether this is a tokenizer whose class adds nothing of its own to rendering or to tokenising."""
    standard = transformers.PreTrainedTokenizerFast
    return all(getattr(type(processor), name, None) is getattr(standard, name) for name in _METHODS)


def _remembered_by_type(is_safe: Callable[[Any, str, Any], bool]) -> Callable[[Any, str, Any], bool]:
    """Jinja's sandbox judges an attribute by its name and its owner's type alone, but does so anew for each message."""
    verdicts: dict[tuple[type, str], bool] = {}

    def remembered(owner: Any, name: str, value: Any) -> bool:
        key = type(owner), name
        if key not in verdicts:
            verdicts[key] = is_safe(owner, name, value)
        return verdicts[key]

    return remembered


class CompiledTemplate:
    """A standard tokenizer's template, for chats in which transformers has nothing to convert."""

    def __init__(self, tokenizer: Any, source: str, kwargs: dict[str, Any]) -> None:
        environment = _compile_jinja_template(source).environment.overlay()  # transformers shares its own
        environment.is_safe_attribute = _remembered_by_type(environment.is_safe_attribute)
        self._template = environment.from_string(source)
        # As a plain dict, since Jinja copies them for each rendering.
        self._template.globals = {
            **environment.globals,
            **tokenizer.special_tokens_map,
            **kwargs,
            "tools": None,
            "documents": None,
        }

    @staticmethod
    def can_serve(processor: Any, kwargs: dict[str, Any]) -> bool:
        return (
            is_standard(processor)
            and kwargs.keys().isdisjoint(inspect.signature(processor.apply_chat_template).parameters)
            and all(type(value) in (bool, int, float, str) for value in kwargs.values())
        )

    def render(self, messages: list[dict[str, str]], generation_prompt: bool) -> str:
        """Each message is only a role and a string."""
        return self._template.render(messages=messages, add_generation_prompt=generation_prompt)


class Encoder:
    """Text to ids, without the tokens that a tokenizer adds around it. The caller holds the tokenizer's lock.

    A tokenizer starts afresh at each special token. So a piece between two, such as a system prompt, is tokenised once.
    """

    def __init__(self, tokenizer: Any, markers: set[str]) -> None:
        """Text is cut into pieces before those of the `markers` that are safe to cut at."""
        self._tokenizer = tokenizer
        self._backend = tokenizer.backend_tokenizer if is_standard(tokenizer) else None
        cuts = _fresh_starts(tokenizer, markers) if self._backend is not None else []
        self._cut = re.compile("|".join(map(re.escape, cuts)) or "(?!)")
        self._remembered = functools.lru_cache(_REMEMBERED_PIECES)(self.encode)

    def encode(self, text: str, as_plain_text: bool = False) -> list[int]:
        backend = self._backend
        if backend is None:
            return self._tokenizer.encode(
                text, add_special_tokens=False, split_special_tokens=as_plain_text, verbose=False
            )
        # transformers would also have each token's offsets worked out, which takes half as long again.
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = as_plain_text
        return backend.encode_batch_fast([text], add_special_tokens=False)[0].ids

    def encode_in_pieces(self, text: str) -> list[int]:
        """Return the same as `encode`, but sooner where some of the text has been met before."""
        ids: list[int] = []
        start = 0
        for end in [*(cut.start() for cut in self._cut.finditer(text, 1)), len(text)]:
            encode = self._remembered if end - start <= _LONGEST_REMEMBERED_PIECE else self.encode
            ids += encode(text[start:end])
            start = end
        return ids

    def boundary(self, prompt: str) -> str:
        """Return the end of a prompt: as much as has a bearing on the tokens that follow."""
        start = max(0, len(prompt) - _BOUNDARY_CHARACTERS)
        for cut in self._cut.finditer(prompt, start):
            start = cut.start()
        return prompt[start:]


def _fresh_starts(tokenizer: Any, markers: set[str]) -> list[str]:
    """Return the markers that are a token whatever precedes them, and that leave what precedes them alone."""
    added = {token.content: token for token in tokenizer.added_tokens_decoder.values()}
    initials = {marker[0] for marker in markers}
    inner_ends = {text[start:] for text in added for start in range(1, len(text)) if text[start] in initials}
    looks_back = {text for text, token in added.items() if token.lstrip or token.single_word}
    return [
        marker
        for marker in sorted(markers)
        if not added[marker].normalized
        and not any(text.startswith(marker) for text in looks_back)
        and not any(end.startswith(marker) or marker.startswith(end) for end in inner_ends)  # a token could span it
        and not marker[0].isspace()  # the token before it could take that space
    ]


def tokenizer_of(processor: Any) -> Any:
    """A text model's processor is its tokenizer."""
    return getattr(processor, "tokenizer", processor)
