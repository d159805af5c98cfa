"""Episodes of fixed lengths for both trainers: a turn samples some tokens freely, and is then made to call a tool."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any
from unittest.mock import patch

from torch import Tensor

from benchmarks.throughput.workloads import WORDS, Workload

_CALL = '<tool_call>{"name": "search", "arguments": {"query": "more"}}</tool_call>'
_RESULT_WORDS = 40
TURN_TOKENS = 128  # a limit that no turn reaches


def search(query: str) -> str:
    """Search the archive.

    Args:
        query: What to look for.
    """
    return " ".join(random.choices(WORDS.split(), k=_RESULT_WORDS))


class Script:
    def __init__(self, workload: Workload, tokenizer: Any) -> None:
        self._workload = workload
        self._end: int = tokenizer.eos_token_id
        self._special = tokenizer.all_special_ids
        self._call = tokenizer.encode(_CALL, add_special_tokens=False)
        self._tokenizer = tokenizer

    def turn_after(self, context: list[int]) -> int:
        return self._tokenizer.decode(context).count("<tool_response>")

    def steer(self, logits: Tensor, turns: list[int], positions: list[int]) -> Tensor:
        """`logits` are [rows, V], for the token at each row's position within its turn."""
        steered = logits.clone()
        steered[:, self._special] = -1e4
        for row, (turn, position) in enumerate(zip(turns, positions, strict=True)):
            forced = [*(self._call if turn + 1 < self._workload.turns else []), self._end]
            if position >= self._workload.new_tokens:
                steered[row, forced[min(position - self._workload.new_tokens, len(forced) - 1)]] = 1e4
        return steered

    @contextlib.contextmanager
    def in_forktune(self) -> Iterator[None]:
        from forktune.models.sampling import continuous_batching

        draw = continuous_batching.draw
        turns: dict[Any, int] = {}

        def steered(samples: Any, logits: Tensor, *more: Any) -> None:
            turns.update((one, self.turn_after(one.request.prompt.prompt)) for one in samples if not one.ids)
            positions = [len(one.ids) for one in samples]
            draw(samples, self.steer(logits, [turns[one] for one in samples], positions), *more)

        with patch.object(continuous_batching, "draw", steered):
            yield

    def put_into(self, model: Any) -> None:
        """For TRL, which calls the model's `generate`."""
        generate = model.generate

        def steered(*arguments: Any, input_ids: Tensor, **named: Any) -> Any:
            turns = [self.turn_after(row) for row in input_ids.tolist()]

            def processor(ids: Tensor, logits: Tensor) -> Tensor:
                return self.steer(logits, turns, [ids.shape[1] - input_ids.shape[1]] * len(ids))

            return generate(*arguments, input_ids=input_ids, logits_processor=[processor], **named)

        model.generate = steered
