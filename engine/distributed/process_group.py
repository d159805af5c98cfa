"""The processes of a run and their device, through accelerate. With one process, every collective is a no-op."""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from typing import TypeVar

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs
from accelerate.tracking import get_available_trackers
from accelerate.utils import gather_object
from torch.distributed.device_mesh import DeviceMesh

from forktune.data import batching
from forktune.data.errors import InputError, first_line
from forktune.engine.errors import PeerFailure
from forktune.models import mesh
from forktune.models.device import use_expandable_segments

Value = TypeVar("Value")


class ProcessGroup:
    def __init__(
        self,
        shard: mesh.Sharding = False,
        sequence_parallel: int = 1,
        log_with: Sequence[str] = (),
        log_folder: str | None = None,
    ) -> None:
        """Where the ranks cannot form groups of `sequence_parallel`, they form the largest that divide both."""
        installed = {str(tracker) for tracker in get_available_trackers()}
        for tracker in log_with:
            if tracker not in installed:
                raise InputError(f"train.log_with: {tracker} is not installed. Run pip install {tracker}.")
        use_expandable_segments()
        self.accelerator = Accelerator(
            cpu=not torch.cuda.is_available(),
            mixed_precision="no",  # the scorer does its own autocast
            log_with=list(log_with) or None,
            project_dir=log_folder,
            kwargs_handlers=[
                # Without buffers to broadcast, ranks may run different numbers of micro-batches.
                DistributedDataParallelKwargs(broadcast_buffers=False),
                InitProcessGroupKwargs(timeout=mesh.TIMEOUT),
            ],
        )
        if self.accelerator.distributed_type.name in ("FSDP", "DEEPSPEED", "MEGATRON_LM"):
            raise InputError(
                "Launch without accelerate's FSDP, DeepSpeed or Megatron options, and set train.shard=true."
            )
        self.device: torch.device = self.accelerator.device
        self.rank: int = self.accelerator.process_index
        self.size: int = self.accelerator.num_processes
        self.is_main = self.rank == 0
        self.shards = mesh.shard_count(shard, self.size)
        self.sharded = self.shards > 1
        self.sequence_ranks = math.gcd(sequence_parallel, self.size)
        self.is_exchanging = False  # a rank that left an exchange half done would leave the others waiting

    @functools.cached_property
    def weights_mesh(self) -> DeviceMesh | None:
        """Making a mesh is a collective, so every rank first asks for it at the same time."""
        if len(set(self.all_gather([self.shards]))) > 1:
            raise InputError("train.shard: node needs as many processes on every node. Set it to true.")
        return mesh.weights_mesh(self.device, self.size, self.shards) if self.sharded else None

    @functools.cached_property
    def sequence_group(self) -> mesh.SequenceGroup | None:
        return mesh.SequenceGroup(self.device, self.size, self.sequence_ranks) if self.sequence_ranks > 1 else None

    def all_gather(self, values: list[Value]) -> list[Value]:
        """Return every rank's values, joined in rank order."""
        if self.size == 1:
            return values
        with self._exchanging():
            if self.sharded:
                self._reduce_or_raise(0)  # which a rank that has failed can answer
            return gather_object(values)

    def all_reduce_max(self, value: int) -> int:
        if self.size == 1:
            return value
        with self._exchanging():
            return self._reduce_or_raise(value)

    def stop_the_others(self, error: BaseException) -> None:
        """Have the ranks that are still at work raise `PeerFailure` in their next exchange."""
        if not isinstance(error, PeerFailure):
            with self._exchanging():
                self._reduce(0, has_failed=True)
                gather_object([f"Rank {self.rank} failed: {error}"])

    @contextlib.contextmanager
    def _exchanging(self) -> Iterator[None]:
        self.is_exchanging = True
        try:
            yield
        except RuntimeError as error:
            if isinstance(error, PeerFailure | torch.OutOfMemoryError):
                raise
            raise PeerFailure(
                f"Rank {self.rank} lost the others; see why one ended ({first_line(error):.200})."
            ) from None
        finally:
            self.is_exchanging = False

    def _reduce_or_raise(self, value: int) -> int:
        """Every exchange of a sharded run begins with this, so it is where the ranks learn of one that has failed."""
        largest, has_failed = self._reduce(value, has_failed=False)
        if has_failed:
            raise PeerFailure("\n".join(gather_object([])))
        return largest

    def _reduce(self, value: int, has_failed: bool) -> list[int]:
        tensor = torch.tensor([value, has_failed], device=self.device)
        torch.distributed.all_reduce(tensor, torch.distributed.ReduceOp.MAX)
        return tensor.tolist()

    def on_any_rank(self, condition: bool) -> bool:
        return bool(self.all_reduce_max(int(condition)))

    def max_if_in_step(self, passes: int) -> int:
        """With sharded weights or sliced rows a pass is a collective, so all ranks run as many as the busiest."""
        return self.all_reduce_max(passes) if self.sharded or self.sequence_ranks > 1 else passes

    def take_turns(self, passes: int) -> tuple[int, int]:
        """Ranks that share rows run their passes one after another. Return this rank's first, and how many all run."""
        counts, size = self.all_gather([passes]), self.sequence_ranks
        by_group = [sum(counts[first : first + size]) for first in range(0, self.size, size)]
        first_of_group = self.rank - self.rank % size
        return sum(counts[first_of_group : self.rank]), max(by_group)

    def indices_for_rank(self, costs: Sequence[int]) -> list[int]:
        """Deal items out to the ranks, so that their costs balance, and return this rank's."""
        return batching.indices_for_rank(costs, self.rank, self.size)

    def barrier(self) -> None:
        self.all_reduce_max(0)

    def wait_for_device(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def close(self) -> None:
        self.accelerator.free_memory()
        for tracker in self.accelerator.trackers:
            tracker.finish()
