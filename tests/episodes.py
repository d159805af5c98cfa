"""Small environments, a way to put words in the sampler's mouth, and the update that plain transformers would make."""

import collections
import contextlib
import random
from unittest.mock import patch

import numpy as np
import torch
from PIL import Image

from forktune.engine.rollouts.episode_queue import EpisodeQueue
from forktune.models.sampling import continuous_batching, static_batching
from tests import support

WITH_TOOLS = "model.chat_template=with_tools"


def add(a: int, b: int) -> int:
    """Add two numbers.

    Args:
        a: One.
        b: The other.
    """
    return a + b


def calling(name, arguments):
    """As `with_tools` writes it. The arguments are text, so that they may be malformed."""
    return f'<tool_call>{{"name": "{name}", "arguments": {arguments}}}</tool_call>'


def noise(seed):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (24, 40, 3), dtype=np.uint8))


def tone(seed):
    return np.sin(np.arange(5000 + 900 * (seed % 5)) * (0.1 + seed % 7 / 10)).astype(np.float32) / 2


class Game:
    """It lasts one to three turns. What it shows and pays depends on its seed and on all that the model wrote."""

    def reset(self, seed):
        self.total, self.turns = seed % 1000, 0
        return f" Task {self.total}."

    def step(self, text):
        self.total += sum(text.encode())
        self.turns += 1
        return self.shown(), self.total % 11 / 10, self.turns == 3 or self.total % 4 == 0

    def shown(self):
        return f"Now {self.total}."


class PictureGame(Game):
    def shown(self):
        picture = [{"type": "image", "image": noise(self.total % 3)}] if self.total % 5 else []
        return [*picture, {"type": "text", "text": "Look."}]


class SoundGame(Game):
    def shown(self):
        return [
            {"type": "text", "text": "Hear."},
            {"type": "audio", "audio": tone(self.total), "sampling_rate": 16_000},
        ]


class UnseededGame(Game):
    """A group's episodes begin in two ways, which the test can repeat."""

    resets = 0

    def reset(self, seed):
        UnseededGame.resets += 1
        return super().reset(seed + UnseededGame.resets % 2)


def lasting(game):
    """Its episodes all have three turns."""
    return type("Lasting", (game,), {"step": lambda self, text: (*game.step(self, text)[:2], self.turns == 3)})


class Counter:
    """TRL's kind, with its task drawn from the global generator."""

    def reset(self, **row):
        self.count, self.target = 0, random.randint(1, 1000)
        return f"Count to {self.target}."

    def increment(self, by: int) -> int:
        """Raise the count.

        Args:
            by: How far.
        """
        self.count += by
        return self.count

    def get_reward(self):
        return float(self.count)

    @property
    def trap(self):
        raise AssertionError("a property was run")

    def _helper(self):
        pass


@contextlib.contextmanager
def speaking(renderer, script):
    """The real sampler writes `script(turn, number)` and ends the turn. `number` is the episode's within its group."""
    draw = continuous_batching.draw
    numbers = collections.defaultdict(dict)

    def forced(samples, logits, params, stops):
        logits = logits.clone()
        for row, sample in enumerate(samples):
            seed, own = sample.request.seed, numbers[sample.request]
            is_first = len(seed) == 3 + seed[2]
            turn, number = (0, own.setdefault(sample, len(own))) if is_first else (seed[-1], seed[-2])
            text = script(turn, number)
            ids = renderer.tokenizer.encode(text, add_special_tokens=False) if isinstance(text, str) else text
            logits[row, [*ids, renderer.end_of_turn][len(sample.ids)]] += 1000
        draw(samples, logits, params, stops)

    with patch.object(continuous_batching, "draw", forced), patch.object(static_batching, "draw", forced):
        yield


@contextlib.contextmanager
def sampled_turns():
    """Yield each episode's turns, as the sampler was asked for and gave them, by its row's index and its number."""
    turns = collections.defaultdict(list)
    finish = EpisodeQueue.finish

    def noted(queue, request, number, completion):
        seed = request.seed
        episode = queue._sampling[request][number]
        turns[episode.prompt.row.index, queue._seeds[episode][-1]].append((request.prompt, completion))
        assert seed[4] == episode.prompt.row.index
        finish(queue, request, number, completion)

    with patch.object(EpisodeQueue, "finish", noted):
        yield turns


def plain_turn_logprobs(model, context, ids):
    logits = support.plain_pass(model, context, ids).logits[0, -len(ids) - 1 : -1]
    return support.without_placeholders(model, logits).log_softmax(-1)[range(len(ids)), ids]


def plain_update(folder, turns, rewards, rate):
    """GRPO's first step with SGD, one turn a pass. `rewards` has those episodes that count, by the keys of `turns`."""
    model = support.plain_model(folder)
    tokens = sum(len(completion.ids) for key in rewards for _, completion in turns[key])
    for key, reward in rewards.items():
        group = torch.tensor([other for (row, _), other in rewards.items() if row == key[0]])
        advantage = (reward - group.mean()) / (group.std() + 1e-6)
        for context, completion in turns[key]:
            (-advantage * plain_turn_logprobs(model, context, completion.ids).sum() / tokens).backward()
    named = model.named_parameters()
    return {f"model.{name}": weight.detach() - rate * weight.grad for name, weight in named if weight.grad is not None}
