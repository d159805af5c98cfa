"""A batch's episodes, side by side. The sampler takes each one's next turn when its tools have answered."""

import contextlib
import copy
import dataclasses
import random
import time
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future
from typing import Any

import numpy as np
import torch

from forktune.data import progress
from forktune.data.errors import BadRow
from forktune.data.example import Example, text_of
from forktune.data.log import WarnOnce
from forktune.data.randomness import Seed
from forktune.engine import event_loop
from forktune.engine.rollouts.environments import EnvironmentFailure
from forktune.engine.rollouts.episode import Episode, EpisodeRules, as_environment_failure, identity_of, opening
from forktune.engine.rollouts.trajectory import Prompt
from forktune.engine.rollouts.user_thread import result_of, wait_for
from forktune.models.sampling.interface import Completion, Request

# Calls that answer within this rejoin the batch at fixed points. Its sums then round alike in every run.
_GRACE_SECONDS = 0.1


@dataclasses.dataclass
class _Call:
    episode: Episode
    future: Future[Any]
    has_ended: bool  # the episode has, and this asks for the final reward
    deadline: float = dataclasses.field(default_factory=lambda: time.monotonic() + _GRACE_SECONDS)
    is_new: bool = True


class EpisodeQueue:
    """A `TurnQueue`, for one thread at a time. Leaving `playing` closes the environments."""

    def __init__(self, rules: EpisodeRules, text_of: Callable[[Completion], str], warn_once: WarnOnce) -> None:
        self._rules = rules
        self._text_of = text_of
        self._warn_once = warn_once
        self._seeds: dict[Episode, Seed] = {}
        self._ready: list[Request] = []
        self._sampling: dict[Request, list[Episode]] = {}
        self._calls: list[_Call] = []
        self._on_end: Callable[[], None] = lambda: None

    @contextlib.contextmanager
    def playing(self, episodes: int) -> Iterator[None]:
        try:
            with progress.task("playing episodes", episodes) as task:
                self._on_end = lambda: setattr(task, "done", task.done + 1)
                yield
        finally:
            self._release()

    def begin(self, starts: list[tuple[Prompt, Request, int]]) -> list[list[Episode]]:
        """Reset an environment for each completion of each request. A group's all get the seed beside it."""
        groups, resets = [], []
        for prompt, request, seed in starts:
            kind = self._rules.harness.kind_for(prompt.row)
            groups.append([Episode(self._rules, prompt, kind.take()) for _ in range(request.count)])
            self._seeds |= {episode: (*request.seed, number) for number, episode in enumerate(groups[-1])}
            resets.append([self._reset(episode, seed) for episode in groups[-1]])
        for group, own, (_, request, _) in zip(groups, resets, starts, strict=True):
            self._open(group, own, request.seed)
        return groups

    def _reset(self, episode: Episode, seed: int) -> Future[Any]:
        environment, row = episode.environment, episode.prompt.row
        columns = copy.deepcopy(self._rules.harness.columns_for(row))
        for kind, items in self._rules.renderer.media_of(row).items() if environment.kind.factory else ():
            columns |= {f"{kind}s": items, kind: items[0]}

        async def reset() -> Any:
            await environment.create()
            if not environment.kind.resets_side_by_side:
                _seed_global_generators(seed)  # again, since a new object may have drawn from them
            return await environment.reset(columns, seed)

        if environment.kind.resets_side_by_side:
            return event_loop.start(reset())
        with _own_global_generators(seed):  # TRL's environments draw their tasks from these
            wait_for([future := event_loop.start(reset())])
        return future

    def _open(self, group: list[Episode], resets: list[Future[Any]], seed: Seed) -> None:
        """Episodes that begin alike, as all of a seeded environment's do, have one prompt and one request."""
        row = group[0].prompt.row
        tools = self._rules.harness.schemas_for(row)
        alike: dict[str, list[Episode]] = {}
        for episode, reset in zip(group, resets, strict=True):
            with self._noting_failure(episode), as_environment_failure("the prompt"):
                example = opening(self._rules, row.example, tools, result_of(reset))
                others = alike.setdefault(identity_of(example), [])
                episode.prompt = others[0].prompt if others else self._prompt(episode.prompt, example)
                others.append(episode)
        for number, episodes in enumerate(filter(None, alike.values())):
            fork = episodes[0].prompt.fork
            room = self._rules.renderer.max_length - len(fork.prompt)
            own_seed = (*seed, 0, 0, number) if number else seed  # longer than a later turn's, and so like no other
            unprocessed = episodes[0].prompt.unprocessed
            self._ask(Request(fork, len(episodes), own_seed, room, unprocessed=unprocessed), episodes)

    def _prompt(self, of_row: Prompt, example: Example) -> Prompt:
        renderer = self._rules.renderer
        if not (example.media or any(text_of(one).strip() for one in example.prompt if one["role"] != "system")):
            raise BadRow("it is empty, as the row has none and reset returned none")
        fork = renderer.first_prompt(example)
        if len(fork.prompt) >= renderer.max_length:
            raise BadRow(f"with its tools it has {len(fork.prompt)} tokens, which fill data.max_length")
        return Prompt.rewritten(of_row.row, example, fork, renderer)

    def _ask(self, request: Request, episodes: list[Episode]) -> None:
        self._ready.append(request)
        self._sampling[request] = episodes

    @property
    def is_empty(self) -> bool:
        return not (self._ready or self._calls)

    def finish(self, request: Request, number: int, completion: Completion) -> None:
        episode = self._sampling[request][number]
        if request.count == 1:
            del self._sampling[request]  # with its copy of all the episode's media
        episode.add_turn(completion, self._text_of(completion))
        self._call(episode, episode.reply(), has_ended=False)

    def take(self, wait: bool) -> list[Request]:
        # A busy sampler leaves the newest calls until its next visit, and so seldom waits even for the grace.
        self._collect([call for call in self._calls if wait or not call.is_new])
        while wait and self._calls and not self._ready:
            wait_for([call.future for call in self._calls])
            self._collect(list(self._calls))
        for call in self._calls:
            call.is_new = False
        ready, self._ready = self._ready, []
        return ready

    def _collect(self, calls: list[_Call]) -> None:
        for call in calls:
            wait_for([call.future], until=call.deadline)
            if call.future.done():
                self._calls.remove(call)
                with self._noting_failure(call.episode):
                    self._go_on(call.episode, call.future.result(), call.has_ended)

    def _go_on(self, episode: Episode, reply: Any, has_ended: bool) -> None:
        if has_ended:
            self._on_end()
        elif request := episode.observe(reply, seed=(*self._seeds[episode], len(episode.turns))):
            self._ask(request, [episode])
        else:
            self._call(episode, episode.add_final_reward(), has_ended=True)

    def _call(self, episode: Episode, coroutine: Coroutine[Any, Any, Any], has_ended: bool) -> None:
        self._calls.append(_Call(episode, event_loop.start(coroutine), has_ended))

    @contextlib.contextmanager
    def _noting_failure(self, episode: Episode) -> Iterator[None]:
        try:
            yield
        except EnvironmentFailure as problem:
            episode.log.failure = str(problem)
            self._on_end()

    def _release(self) -> None:
        busy = {call.episode for call in self._calls}
        releases = [
            event_loop.start(episode.environment.release(episode.log.failure is None and episode not in busy))
            for episode in self._seeds
        ]
        for release in releases:
            try:
                result_of(release)
            except EnvironmentFailure as problem:  # its episode is whole, and counts
                self._warn_once("close", f"An environment may still be open, as its {problem}.")
        self._rules.end_batch()


@contextlib.contextmanager
def _own_global_generators(seed: int) -> Iterator[None]:
    of_python, of_numpy, of_torch = random.getstate(), np.random.get_state(), torch.get_rng_state()
    _seed_global_generators(seed)
    try:
        yield
    finally:
        random.setstate(of_python)
        np.random.set_state(of_numpy)
        torch.set_rng_state(of_torch)


def _seed_global_generators(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
