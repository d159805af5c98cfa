"""What `chat` does. Each turn is a rollout of the chat so far, and with tools an episode."""

import contextlib
import dataclasses
import functools
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from forktune.data import progress
from forktune.data.errors import BadRow, InputError, SkipRow
from forktune.data.example import Example, MediaFile, Message, text_message
from forktune.data.loader import RowBatch
from forktune.data.log import log, printable
from forktune.data.media import locating
from forktune.data.media.modalities import MODALITIES
from forktune.data.response_parser import ResponseParser
from forktune.data.row import Row
from forktune.engine.commands.model_or_run import ModelOrRun
from forktune.engine.config.plugins import Plugins
from forktune.engine.distributed.run_models import Models
from forktune.engine.loading.user_code import load_harness
from forktune.engine.rollouts.episode import EpisodeRules
from forktune.engine.rollouts.source import RolloutSource, Sampling
from forktune.models.sampling.interface import FinishReason

_HELP = "/image FILE, /audio FILE and /video FILE attach to your next line. /clear starts afresh, and /exit ends."


class Chat:
    def __init__(self, model: ModelOrRun, system: str | None, max_new_tokens: int, temperature: float | None) -> None:
        config, self.renderer = model.config, model.renderer
        if self.renderer.transcribes:
            raise InputError("Whisper takes no chat. Use `forktune generate MODEL --audio FILE`.")
        self._model = model
        self._opening = Example([text_message("system", system)] if system else [], [], was_chat=True)
        stop = config.rollout.stop
        self._sampling = Sampling(config.seed, max_new_tokens, temperature, stop=stop, on_token=self._print_new_text)
        self._harness = load_harness(config, Plugins())
        if self._harness is not None:
            # This refuses a template without tools, before the weights load.
            EpisodeRules(self._harness, self.renderer)
            self._harness.on_observation = _print_results
        self._turns = 0
        self._printed = ""
        self._models: Models | None = None
        self.clear()
        with contextlib.suppress(BadRow, SkipRow):  # a model that needs an image loads with the first
            self._loaded(self._row("Hello.")[0])

    def clear(self) -> None:
        self._history = self._opening
        self._attached: list[tuple[str, MediaFile]] = []

    def attach(self, kind: str, path: str) -> None:
        if kind not in self.renderer.placeholders:
            raise BadRow(f"this model takes no {kind}.")
        data = self._model.config.data
        named = Path(path.strip("'\"")).expanduser()
        if not os.path.isfile(named):  # noqa: PTH113 (a Path raises at a name that is too long)
            raise BadRow(f"{kind} {named} was not found in {Path.cwd()}.")
        file = locating.locate(named, kind, Path(), locating.MediaStore())
        self._attached.append((kind, locating.with_settings(file, kind, data.max_pixels, data.video.sampling)))

    def answer(self, text: str) -> None:
        """Print the answer as it is written. A turn that fails is left out of the history."""
        try:
            row, asked = self._row(text)
        finally:
            self._attached = []
        models = self._loaded(row)
        self._turns += 1
        self._printed = ""
        batches = [RowBatch([dataclasses.replace(row, index=self._turns)])]  # so that each turn has its own draws
        source = RolloutSource(batches, models, self._model.sampler(models), self._sampling, harness=self._harness)
        ((trajectory,),) = next(source)
        models.end_batch()
        if trajectory.failure:
            raise BadRow(f"{trajectory.failure}.")
        if trajectory.is_truncated:
            log.info("(The answer was cut at --max-new-tokens, or at the model's context.)")

        episode = trajectory.episode
        turns = [self._parser.parse_turn(trajectory.text)] if episode is None else episode.messages
        files = [(kind, file) for kind, own in (episode.files if episode else {}).items() for file in own]
        self._history = _extended(asked, turns, files)

    def _row(self, text: str) -> tuple[Row, Example]:
        parts = [*({"type": kind} for kind, _ in self._attached), {"type": "text", "text": text}]
        asked = _extended(self._history, [{"role": "user", "content": parts}], self._attached)
        tools = self._harness and self._harness.kinds[None].schemas
        return self.renderer.row("the chat", dataclasses.replace(asked, tools=tools or None)), asked

    def _loaded(self, probe: Row) -> Models:
        self._models = self._models or self._model.load("tuned", probe)
        return self._models

    @functools.cached_property
    def _parser(self) -> ResponseParser:
        return ResponseParser(self.renderer)

    def _print_new_text(self, ids: list[int], finish_reason: FinishReason | None) -> None:
        text = self.renderer.response_text(ids[:-1] if finish_reason == "stop" else ids)
        if finish_reason is None:
            text = text.rstrip("\ufffd")  # a character may take several tokens
        print(printable(text[len(self._printed) :]), end="\n" if finish_reason else "", flush=True)
        self._printed = "" if finish_reason else max(text, self._printed, key=len)


def _extended(example: Example, turns: list[Message], files: list[tuple[str, MediaFile]]) -> Example:
    media = {kind: list(own) for kind, own in example.media.items()}
    for kind, file in files:
        media.setdefault(kind, []).append(file)
    return dataclasses.replace(example, prompt=example.prompt + turns, media=media)


def _print_results(messages: list[Message]) -> None:
    for message in messages:
        parts = (part.get("text", f"[{part['type']}]") for part in message["content"])
        print(printable(f"tool: {' '.join(parts)}"), flush=True)


def talk(chat: Chat) -> None:
    """A person can fix a mistake and go on. In a pipe, the later lines would be answered without what it lost."""
    is_typed = sys.stdin.isatty()
    if is_typed:
        log.info(_HELP)
    with progress.paused():
        for number, line in enumerate(_typed_lines() if is_typed else sys.stdin, 1):
            if line.strip() == "/exit":
                return
            try:
                _take(chat, line.strip())
            except (BadRow, SkipRow) as problem:
                is_full = isinstance(problem, SkipRow) and problem.needed_length
                message = "the chat fills the model's context. Start afresh with /clear." if is_full else str(problem)
                if not is_typed:
                    raise InputError(f"line {number}: {message}") from None
                log.info(f"That line is left out: {message}")
            except KeyboardInterrupt:
                if not is_typed:
                    raise
                log.info("\nStopped. That turn is left out.")


def _take(chat: Chat, line: str) -> None:
    command, _, rest = line.partition(" ")
    if command[:1] == "/" and command[1:] in MODALITIES:
        chat.attach(command[1:], rest.strip())
    elif line == "/clear":
        chat.clear()
    elif line == "/help":
        log.info(_HELP)
    elif line:
        chat.answer(line)


def _typed_lines() -> Iterator[str]:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 (it gives `input` editing and history)
    with contextlib.suppress(EOFError):
        while True:
            yield input("> ")
