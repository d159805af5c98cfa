"""The processes of a run and their device, through accelerate. With one process, every exchange is a no-op."""

import resource
import sys
from collections.abc import Sequence
from datetime import timedelta
from typing import TypeVar

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs
from accelerate.tracking import get_available_trackers
from accelerate.utils import gather_object

from forktune.data.batching import balanced_share
from forktune.data.errors import InputError

Value = TypeVar("Value")


class Cluster:
    def __init__(self, shard: bool = False, log_with: Sequence[str] = (), log_folder: str | None = None) -> None:
        for tracker in set(log_with) - {str(available) for available in get_available_trackers()}:
            raise InputError(f"train.log_with: {tracker} is not installed. Run pip install {tracker}.")
        self.accelerator = Accelerator(
            cpu=not torch.cuda.is_available(),
            mixed_precision="no",  # the scorer does its own autocast
            log_with=list(log_with) or None,
            project_dir=log_folder,
            kwargs_handlers=[
                # Without buffers to broadcast, ranks may run different numbers of micro-batches.
                DistributedDataParallelKwargs(broadcast_buffers=False),
                InitProcessGroupKwargs(timeout=timedelta(hours=2)),  # the others wait while rank 0 writes a large save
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
        self.sharded = shard and self.size > 1

    def gather(self, values: list[Value]) -> list[Value]:
        """Return every rank's values, joined in rank order."""
        return gather_object(values) if self.size > 1 else values

    def most(self, value: int) -> int:
        if self.size == 1:
            return value
        tensor = torch.tensor(value, device=self.device)
        torch.distributed.all_reduce(tensor, torch.distributed.ReduceOp.MAX)
        return int(tensor)

    def on_any_rank(self, condition: bool) -> bool:
        return bool(self.most(int(condition)))

    def in_step(self, count: int) -> int:
        """Under FSDP every forward pass is an exchange, so all ranks run as many as the one with the most."""
        return self.most(count) if self.sharded else count

    def share(self, costs: Sequence[int]) -> list[int]:
        return balanced_share(costs, self.rank, self.size)

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def peak_memory_mb(self) -> int:
        """The largest peak of any rank: allocated device memory on CUDA, resident memory on CPU."""
        return self.most(round(peak_memory_bytes(self.device) / 2**20))


def peak_memory_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
