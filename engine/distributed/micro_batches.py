"""Splitting work into forward passes that fit in memory and keep the ranks in step."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Protocol, TypeVar, cast

import torch

from forktune.data import batching
from forktune.data.fork import Answer, Fork
from forktune.data.log import log
from forktune.engine.distributed.loss_scale import MethodT
from forktune.engine.distributed.process_group import ProcessGroup
from forktune.engine.errors import RunFailure
from forktune.engine.interruptions import retrying
from forktune.models.loaded_model import LoadedModel
from forktune.models.scoring.layout_choice import can_reuse_prefix_kv
from forktune.models.scoring.plan import UNMODIFIED, Distribution, ScoringPlan
from forktune.models.scoring.prefix_kv import ForkPart, sharing_prefix_kv
from forktune.models.scoring.scores import Scores
from forktune.models.scoring.sequence_parallel import IdleFork

WEIGHTS_ADVICE = (
    "Spread the run over more devices with train.shard=true. Or start a new one with model.lora, model.quantize, "
    "train.optimizer=adamw_8bit or a smaller reward model."
)
MEMORY_ADVICE = (
    "Set train.gradient_checkpointing=true or, if nothing is quantised, train.shard=true, or share long rows "
    "among devices with train.sequence_parallel. The run resumes with any of those. "
    "Or start a new one with a lower data.max_length, model.lora or model.quantize."
)


class HasForks(Protocol):
    """An item: forks that must be in the same pass, because one term of the loss needs them all."""

    @property
    def forks(self) -> list[Fork]: ...


ItemT = TypeVar("ItemT", bound=HasForks)


class _Alone(NamedTuple):
    forks: list[Fork]


@dataclass(frozen=True)
class MicroBatch(Generic[ItemT]):
    items: list[ItemT]  # empty in an idle pass, which keeps step with the other ranks, or helps with their row
    forks: list[Fork]
    tokens: int
    is_last: bool = False


class MicroBatcher:
    def __init__(self, processes: ProcessGroup, budget: int) -> None:
        self.processes = processes
        self.budget = budget  # tokens in a pass, on each rank
        self._running: MicroBatch[Any] | None = None  # the pass to blame if memory runs out
        self._can_split_forks = False  # whether a smaller budget would take that pass's forks apart

    @property
    def is_in_passes(self) -> bool:
        """Say whether a series of passes has begun and not ended. One that raises never ends."""
        return self._running is not None

    @contextlib.contextmanager
    def in_passes(self) -> Iterator[None]:
        """Mark passes that do not come from `iterate`."""
        self._running = MicroBatch(items=[], forks=[], tokens=0)
        yield
        self._running = None

    def divide(self, fork: Fork, model: LoadedModel, counts: Sequence[int] | None = None) -> list[Fork]:
        """Divide a prompt's samples among forks that fit the budget. Where they can, those compute it only once."""
        if model.scorer.transcribes:  # each part would run the encoder again, which costs more than all the answers
            return [fork]
        if not (model.plan.reuses_prefix_kv and can_reuse_prefix_kv(model.scorer.model, fork)):
            return batching.within_budget(fork, self._row_budget(model.plan), counts)
        # A long prompt must not leave the passes after it too small to keep the device busy.
        parts = batching.within_budget(fork, max(self.budget, len(fork.prompt) + self.budget // 2), counts)
        return sharing_prefix_kv(parts) if len(parts) > 1 else parts

    def _row_budget(self, plan: ScoringPlan) -> int:
        return self.budget * self.processes.sequence_ranks if plan.slices_rows else self.budget

    def split(self, items: Sequence[ItemT], plan: ScoringPlan) -> list[MicroBatch[ItemT]]:
        free = [item for item in items if not isinstance(item.forks[0], ForkPart)]
        packs = batching.pack([item.forks for item in free], self._row_budget(plan), plan.shared)
        passes = [[free[index] for index in indices] for indices in packs]
        passes += [[item] for item in items if isinstance(item.forks[0], ForkPart)]  # alone, and in their order
        micro_batches = []
        for members in passes:
            forks = [fork for item in members for fork in item.forks]
            micro_batches.append(MicroBatch(members, forks, batching.computed_tokens(forks, plan.shared)))
        return micro_batches

    def iterate(
        self, micro_batches: list[MicroBatch[ItemT]], model: LoadedModel, at_least: int = 0, are_samples: bool = False
    ) -> Iterator[MicroBatch[ItemT]]:
        """Yield the micro-batches, among as many idle ones as keep this rank in step with the others.

        `are_samples` says that the caller divides each prompt's samples among forks by the budget.
        """
        self._can_split_forks = are_samples
        if model.plan.slices_rows:
            first, count = self.processes.take_turns(len(micro_batches))
        else:
            first, count = 0, self.processes.max_if_in_step(len(micro_batches))
        count = max(at_least, count)
        own = dict(enumerate(micro_batches, start=first))
        idle_fork = IdleFork([model.scorer.pad_id], [Answer([model.scorer.pad_id])])
        idle = MicroBatch[ItemT](items=[], forks=[idle_fork], tokens=idle_fork.tokens)
        for number in range(count):
            micro_batch = own.get(number, idle)
            self._running = micro_batch
            yield dataclasses.replace(micro_batch, is_last=number == count - 1)
        self._running = None

    def halve_budget(self, cause: str) -> None:
        """Call this after memory ran out. It raises where repeating the work cannot help."""
        failed = self._running
        if failed is None:
            raise RunFailure(
                f"Out of memory outside the forward and backward passes, as in the optimizer ({cause}). "
                f"{WEIGHTS_ADVICE}"
            )
        smaller = min(self.budget, failed.tokens // self.processes.sequence_ranks) // 2
        has_several_samples = self._can_split_forks and len(failed.forks[0].answers) > 1
        if not failed.items and failed.forks and self.processes.sequence_ranks > 1:  # the row is another rank's
            raise RunFailure(f"Out of memory on a slice of a row. Lower train.micro_batch_tokens. {MEMORY_ADVICE}")
        if not (len(failed.items) > 1 or has_several_samples) or smaller == 0:
            raise RunFailure(f"Out of memory on a single row. {MEMORY_ADVICE}")
        if self.processes.size > 1:  # the other ranks are in the middle of a collective, and cannot go back
            raise RunFailure(f"Out of memory. Run again with train.micro_batch_tokens={smaller}, which resumes.")
        log.warning(f"Out of memory; repeating the work with train.micro_batch_tokens={smaller}.")
        self.budget = smaller
        self._running = None


def retry_on_oom(method: MethodT) -> MethodT:
    """Call the method again, with half the token budget, each time that one of its passes runs out of memory.

    Its first argument must be a `MicroBatcher`, or have one as `batcher`.
    """

    @functools.wraps(method)
    def retried(owner: Any, *args: Any, **kwargs: Any) -> Any:
        batcher = owner if isinstance(owner, MicroBatcher) else owner.batcher
        return retrying(lambda: method(owner, *args, **kwargs), batcher.halve_budget)

    return cast(MethodT, retried)


@retry_on_oom
@torch.no_grad()
def score_forks(
    batcher: MicroBatcher,
    model: LoadedModel,
    forks: Sequence[Fork],
    distribution: Distribution = UNMODIFIED,
    entropy: bool = False,
    are_samples: bool = False,
) -> list[Scores]:
    """Score any number of forks without gradients, and return each fork's scores on the CPU.

    Where the answers `are_samples`, a fork that is over the budget is scored a few of them at a time.
    """
    parts = [batcher.divide(fork, model) if are_samples else [fork] for fork in forks]
    items = [_Alone([part]) for own in parts for part in own]
    scored: dict[Fork, Scores] = {}
    for micro_batch in batcher.iterate(batcher.split(items, model.plan), model, are_samples=are_samples):
        per_fork = model.score(micro_batch.forks, distribution, entropy).by_fork(micro_batch.forks)
        scored.update(zip(micro_batch.forks, per_fork, strict=True))
    return [Scores.joined([scored[part] for part in own]) for own in parts]


@retry_on_oom
@torch.no_grad()
def final_states(batcher: MicroBatcher, model: LoadedModel, forks: Sequence[Fork]) -> list[torch.Tensor]:
    """As `score_forks` for samples, but return the last hidden states before each fork's scored tokens, [tokens, H]."""
    parts = [batcher.divide(fork, model) for fork in forks]
    items = [_Alone([part]) for own in parts for part in own]
    states: dict[Fork, torch.Tensor] = {}
    for micro_batch in batcher.iterate(batcher.split(items, model.plan), model, are_samples=True):
        sizes = [sum(answer.scored_count for answer in fork.answers) for fork in micro_batch.forks]
        flat = model.scorer.final_states(micro_batch.forks, model.plan).cpu()
        states.update(zip(micro_batch.forks, flat.split(sizes), strict=True))
    return [torch.cat([states[part] for part in own]) for own in parts]
