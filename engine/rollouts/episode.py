"""One episode while it is played: each sampled turn is read, answered by tools or by `step`, and given its bridge."""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from forktune.data.call_parser import CallParser, MalformedCall
from forktune.data.errors import BadRow, InputError, SkipRow
from forktune.data.example import Example, MediaFile, Message, UnprocessedPrompt, text_of
from forktune.data.fork import Fork, stack_media
from forktune.data.media import modalities
from forktune.data.media.decoding import Decoded
from forktune.data.rendering.bridges import Bridges, Observation, stand_in_for, tool_result
from forktune.data.rendering.renderer import Renderer
from forktune.data.response_parser import ResponseParser
from forktune.data.storage import digest
from forktune.engine.rollouts.environments import Environment, EnvironmentFailure, Harness, Step, ToolResult
from forktune.engine.rollouts.observations import Content, UnsupportedMedia, content_of, without_messages
from forktune.engine.rollouts.trajectory import EpisodeLog, Prompt, Turn
from forktune.models.sampling.interface import Completion, MediaPart, Request

Files = dict[str, list[MediaFile]]


class EpisodeRules:
    """How one model's turns are parsed and joined. Building it refuses a template that cannot play episodes."""

    def __init__(self, harness: Harness, renderer: Renderer) -> None:
        self.harness = harness
        self.renderer = renderer
        self.responses = ResponseParser(renderer)
        has_tools = any(kind.schemas for kind in harness.kinds.values())
        self.calls = CallParser(renderer, harness.response_template) if has_tools else None
        self._bridges: dict[str, Bridges] = {}
        self._observations: dict[str, Observation] = {}
        for kind in harness.kinds.values():
            self.bridges(kind.schemas or None)

    def bridges(self, tools: list[Any] | None, unprocessed: bool = False) -> Bridges:
        key = digest(tools, unprocessed)
        if key not in self._bridges:
            try:
                self._bridges[key] = self.renderer.bridges(tools, unprocessed)
            except BadRow as problem:
                raise InputError(f"Episodes cannot be played: {problem}") from None
        return self._bridges[key]

    def observation(
        self, tools: list[Any] | None, answer: Message, messages: list[Message], files: Files
    ) -> Observation:
        """A group's episodes often see the same, whose media are then processed and held once."""
        key = digest(tools, stand_in_for(answer), messages, _keys_of(files))
        if key not in self._observations:
            self._observations[key] = self.bridges(tools).observation(answer, messages, self.decode(files))
        return self._observations[key]

    def check_media(self, files: Files) -> None:
        for clip in self.decode(files).get("audio", []):
            self.renderer.check_audio_length(clip)

    def decode(self, files: Files) -> Decoded:
        return modalities.decode(files, self.renderer.sampling_rate, self.renderer.options.max_audio_samples)

    def end_batch(self) -> None:
        self._observations.clear()


class Reply(NamedTuple):
    """What came of a turn."""

    results: list[ToolResult]  # one for each call
    step: Step | None = None  # where it had none


@dataclasses.dataclass(eq=False)
class Episode:
    rules: EpisodeRules
    prompt: Prompt
    environment: Environment
    turns: list[Turn] = dataclasses.field(default_factory=list)
    log: EpisodeLog = dataclasses.field(default_factory=EpisodeLog)
    text: str = ""  # of its last turn, less any call, which is no answer
    reward: float | None = None  # the environment's sum

    def __post_init__(self) -> None:
        # A missing reward counts as the group's mean, which would pay an episode for never calling `step`.
        if self.environment.kind.has_step:
            self.reward = 0.0
        self._calls: list[dict[str, Any]] = []  # the last turn's
        self._unread: str | None = None  # why they could not be read
        self._before: list[int] = []  # the last turn's context and ids, once a next one has been asked for
        self._new_media: dict[str, Any] = {}  # the tensors of the observation between the two

    @functools.cached_property
    def _context(self) -> list[int]:
        """The ids that the turn now being sampled follows."""
        return self.prompt.fork.prompt

    @functools.cached_property
    def _media(self) -> list[MediaPart]:
        fork = self.prompt.fork
        return [self._media_part(fork.prompt, fork.media)] if fork.media else []

    @functools.cached_property
    def _unprocessed(self) -> Callable[[], UnprocessedPrompt]:
        """Gives the context as a server takes it."""
        return self.prompt.unprocessed

    @property
    def _tools(self) -> list[Any] | None:
        return self.prompt.row.example.tools

    def add_turn(self, completion: Completion, text: str) -> None:
        turn = Turn(**vars(completion))
        self.turns.append(turn.after(self._before, self._context, self._new_media) if self.turns else turn)
        self._unread = None
        calls = None
        # A turn that was cut may end within a call, which is then not made.
        if self.rules.calls and self.environment.kind.schemas and completion.finish_reason != "length":
            try:
                parsed = self.rules.calls.parse(completion.content_ids, self._context, self._tools, self.log.tool_calls)
                calls = parsed.get("tool_calls")
            except MalformedCall as error:
                self._unread = str(error)
        self.log.messages.append(parsed if calls else self.rules.responses.parse_turn(text))
        self.log.is_well_formed &= bool(calls) or self.rules.responses.parse(text) is not None
        self._calls = calls or []
        self.text = text_of(parsed) if calls else "" if self._unread else text

    async def reply(self) -> Reply:
        """Have the user's code answer the last turn, even if no turn can follow: it may be the one that submits."""
        if self._unread is not None:
            return Reply([ToolResult(f"Error: the tool call cannot be read: {self._unread}.", is_error=True)])
        if self._calls:
            offered = [tool["function"]["name"] for tool in self._tools or ()]
            calls = copy.deepcopy([call["function"] for call in self._calls])  # a tool may change its arguments
            return Reply([await self.environment.use_tool(one["name"], one["arguments"], offered) for one in calls])
        if self.environment.kind.has_step:
            return Reply([], await self.environment.step(self.text))
        return Reply([], Step(None, None, is_done=True))

    def observe(self, reply: Reply, seed: tuple[int, ...]) -> Request | None:
        """Return the request for the next turn, or None if the episode has ended. Raises `EnvironmentFailure`."""
        log, answer = self.log, self.log.messages[-1]
        if reply.step is not None:
            self._add_reward(reply.step.reward)
            if reply.step.is_done:
                return None
        results = [self._readable(result) for result in reply.results]
        log.tool_calls += len(results)
        log.tool_errors += [str(result.value) for result in results if result.is_error]
        with as_environment_failure("an observation"):
            messages, files = self._messages(reply._replace(results=results))
            is_at_limit = len(self.turns) == self.rules.harness.limits.max_turns
            observation = None if is_at_limit else self.rules.observation(self._tools, answer, messages, files)

        history = self.prompt.row.example.prompt + log.messages[:-1]
        log.messages += messages if observation is None else observation.messages
        log.files = _joined(log.files, files)
        self.rules.harness.on_observation(messages)
        return None if observation is None else self._request_after(history, answer, observation, seed)

    def _readable(self, result: ToolResult) -> ToolResult:
        """The model chose the arguments, so a crop without pixels is its own mistake, and goes back to it."""
        with as_environment_failure("a tool's result"):
            try:
                content = self._content(result.value)
                self.rules.check_media(content.files)
            except (BadRow, SkipRow) as problem:
                reason = str(problem).replace("the row's inline", "its").partition(". ")[0].rstrip(".")
                return ToolResult(f"Error: the result cannot be shown: {reason}.", is_error=True)
        return result._replace(value=result.value if result.is_error else content)

    def _content(self, value: Any) -> Content:
        if isinstance(value, Content):
            return value
        harness = self.rules.harness
        return content_of(value, self.rules.renderer, harness.data, harness.limits.max_observation_chars)

    async def add_final_reward(self) -> None:
        self._add_reward(await self.environment.final_reward())

    def _add_reward(self, reward: float | None) -> None:
        if reward is not None:
            self.reward = (self.reward or 0.0) + reward

    def _messages(self, reply: Reply) -> tuple[list[Message], Files]:
        values = [result.value for result in reply.results]
        if reply.step is not None:
            values = ["" if reply.step.observation is None else without_messages(reply.step.observation)]
        contents = [self._content(value) for value in values]
        files = functools.reduce(_joined, [content.files for content in contents])
        if reply.step is not None or self._unread is not None:  # templates refuse a result that follows no call
            return [{"role": "user", "content": contents[0].parts}], files
        return [tool_result(call, one.parts) for call, one in zip(self._calls, contents, strict=True)], files

    def _request_after(
        self, history: list[Message], answer: Message, observation: Observation, seed: tuple[int, ...]
    ) -> Request | None:
        rules = self.rules
        files = _joined(self.prompt.row.example.media, self.log.files)
        try:
            context = rules.bridges(self._tools).next_context(
                self._context + self.turns[-1].content_ids, history, answer, observation, lambda: rules.decode(files)
            )
        except BadRow:  # the template refuses what the model wrote, as it would at inference
            self.log.is_well_formed = False
            return None
        room = rules.renderer.max_length - len(context)
        if room <= 0:  # an observation is shown whole or not at all
            self.log.ran_out_of_room = True
            return None

        self._before, self._context, self._new_media = self._context + self.turns[-1].ids, context, observation.media
        if observation.media:
            self._media = [*self._media, self._media_part(observation.ids, observation.media)]
        fork = Fork(context, [], stack_media([part.tensors for part in self._media]))
        self._unprocessed = self._unprocessed_after(history, answer, observation.messages, files)
        return Request(fork, 1, seed, room, self._media, self._unprocessed)

    def _unprocessed_after(
        self, history: list[Message], answer: Message, messages: list[Message], files: Files
    ) -> Callable[[], UnprocessedPrompt]:
        """The turns are joined just as in the context itself, so that the sampled ids stay as they are."""
        before, sampled = self._unprocessed, self.turns[-1].content_ids
        rules, tools = self.rules, self._tools  # a reference to the episode would keep its media alive in a cycle

        @functools.cache
        def unprocessed() -> UnprocessedPrompt:
            bridges = rules.bridges(tools, unprocessed=True)
            observation = bridges.observation(answer, messages, {})
            ids = bridges.next_context(before().ids + sampled, history, answer, observation, media=dict)
            return UnprocessedPrompt(ids, files)

        return unprocessed

    def _media_part(self, ids: list[int], tensors: dict[str, Any]) -> MediaPart:
        return MediaPart(sum(token in self.rules.renderer.media_ids for token in ids), tensors)


@contextlib.contextmanager
def as_environment_failure(what: str) -> Iterator[None]:
    try:
        yield
    except (BadRow, SkipRow, UnsupportedMedia) as problem:
        raise EnvironmentFailure(f"the model cannot be shown {what}: {str(problem).rstrip('.')}") from None


def opening(rules: EpisodeRules, example: Example, tools: list[Any] | None, from_reset: Any) -> Example:
    """Return the example as its episode begins: with the tools, and with what `reset` adds to its last message."""
    example = dataclasses.replace(example, tools=tools, was_chat=True)
    if from_reset is None:
        return example
    content = content_of(without_messages(from_reset), rules.renderer, rules.harness.data)
    *earlier, last = example.prompt
    parts = [part for part in last["content"] if part.get("text") != ""]
    for part in content.parts:
        if parts and parts[-1]["type"] == part["type"] == "text":  # some templates put a break between parts
            part = {"type": "text", "text": parts.pop()["text"] + part["text"]}
        parts.append(part)
    return dataclasses.replace(
        example, prompt=[*earlier, last | {"content": parts}], media=_joined(example.media, content.files)
    )


def identity_of(example: Example) -> str:
    return digest(example.prompt, _keys_of(example.media))


def _joined(earlier: Files, later: Files) -> Files:
    return {kind: earlier.get(kind, []) + later.get(kind, []) for kind in earlier | later}


def _keys_of(files: Files) -> dict[str, list[str]]:
    return {kind: [file.decoded_key for file in own] for kind, own in files.items()}
