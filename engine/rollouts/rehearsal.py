"""An episode without a model: the tools and the environment are real, and each turn is written for it."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from forktune.data.errors import BadRow, InputError
from forktune.data.example import Message, ScoredTurn, text_message
from forktune.data.fork import Fork
from forktune.data.log import WarnOnce
from forktune.data.rendering.bridges import Bridges, tool_call
from forktune.data.row import Row
from forktune.engine.rollouts.episode import EpisodeRules
from forktune.engine.rollouts.episode_queue import EpisodeQueue
from forktune.engine.rollouts.trajectory import Prompt, Trajectory
from forktune.models.sampling.interface import Completion, Request

_MADE_UP = {"string": "example", "integer": 1, "number": 1.5, "boolean": True, "array": [], "object": {}}
_ANSWER = text_message("assistant", "An example answer.")


def rehearse(rules: EpisodeRules, row: Row, turns: Iterable[Message] | None = None) -> Trajectory:
    """Its one reward is the environment's. It ends when the `turns` do, which are by default a call and two answers."""
    renderer = rules.renderer
    queue = EpisodeQueue(rules, lambda completion: renderer.response_text(completion.content_ids), WarnOnce())
    with queue.playing(episodes=1):
        ((episode,),) = queue.begin([(Prompt(row, renderer, is_local=True), Request(Fork([], []), 1, (0,)), 0)])
        example = episode.prompt.row.example
        for message in _made_up_turns(example.tools if rules.calls else None) if turns is None else turns:
            for request in queue.take(wait=True):
                ids = _ids_of(message, example.prompt + episode.log.messages, rules.bridges(example.tools))
                queue.finish(request, 0, Completion(ids, [0.0] * len(ids), "stop"))
        queue.take(wait=True)
    reward = torch.tensor([torch.nan if episode.reward is None else episode.reward], dtype=torch.float64)
    return Trajectory(episode.prompt, episode.turns, episode.text, reward, episode=episode.log)


def _ids_of(message: Message, context: list[Message], bridges: Bridges) -> list[int]:
    """Some templates can write a turn only with reasoning."""
    with contextlib.suppress(BadRow):
        return bridges.ids_of(ScoredTurn(0, context, message))
    try:
        return bridges.ids_of(ScoredTurn(0, context, {"reasoning_content": "Some reasoning."} | message))
    except BadRow as problem:
        raise InputError(f"Episodes cannot be played: {problem}") from None


def _made_up_turns(tools: list[Any] | None) -> Iterator[Message]:
    for tool in (tools or [])[:1]:
        parameters = tool["function"].get("parameters", {})
        arguments = {name: _made_up(parameters["properties"][name]) for name in parameters.get("required", ())}
        yield text_message("assistant", "") | {"tool_calls": [tool_call(0, tool["function"]["name"], arguments)]}
    yield from itertools.repeat(_ANSWER, 2)


def _made_up(schema: dict[str, Any]) -> Any:
    return schema["enum"][0] if schema.get("enum") else _MADE_UP.get(str(schema.get("type")), "example")
