"""How the ranks are arranged, as torch's device meshes with named axes, and the collectives that have a gradient.

    weights   ("replicate", "shard")   FSDP2 spreads each weight along "shard", and repeats that along "replicate"
    rows      ("data", "sequence")     the ranks along "sequence" each compute a slice of one packed row

Both cover all the ranks, and neither depends on the other. Neighbours lie along the last axis, and so in one node.
"""

import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any, Literal

import torch
from torch import Tensor, distributed
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

Sharding = bool | Literal["node"]  # `train.shard`

TIMEOUT = timedelta(hours=2)  # the others wait while rank 0 writes a large save
_USUAL_NODE = 8  # GPUs, for an estimate that is made on another machine


def shard_count(sharding: Sharding, ranks: int) -> int:
    if sharding == "node":
        return min(ranks, int(os.environ.get("LOCAL_WORLD_SIZE", _USUAL_NODE)))
    return ranks if sharding else 1


def weights_mesh(device: torch.device, ranks: int, shards: int) -> DeviceMesh:
    if shards == ranks:
        return init_device_mesh(device.type, (ranks,), mesh_dim_names=("shard",))
    return _mesh(device, torch.arange(ranks).view(-1, shards), ("replicate", "shard"))


def _mesh(device: torch.device, ranks: Tensor, names: tuple[str, str]) -> DeviceMesh:
    """`init_device_mesh` would give its groups torch's own timeout, which for NCCL is ten minutes."""
    groups = [distributed.new_subgroups_by_enumeration(lines.tolist(), TIMEOUT)[0] for lines in (ranks.T, ranks)]
    return DeviceMesh.from_group(groups, device.type, ranks, mesh_dim_names=names)


class SequenceGroup:
    """This rank and those that share its rows. They must all make the same calls, forward and backward."""

    def __init__(self, device: torch.device, ranks: int, size: int) -> None:
        mesh = _mesh(device, torch.arange(ranks).view(-1, size), ("data", "sequence"))
        self._group = mesh.get_group("sequence")
        self.rank = mesh.get_local_rank("sequence")
        self.size = size

    def all_gather(self, value: Any) -> list[Any]:
        values: list[Any] = [None] * self.size
        distributed.all_gather_object(values, value, self._group)
        return values

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Return the ranks' sum."""

        def summed(own: Tensor) -> Tensor:
            total = own.clone(memory_format=torch.contiguous_format)
            distributed.all_reduce(total, group=self._group)
            return total

        return _SelfAdjoint.apply(summed, tensor)

    def all_to_all(self, tensor: Tensor) -> Tensor:
        """From a part for each rank to a part from each rank, both [ranks, ...]."""

        def exchanged(parts: Tensor) -> Tensor:
            received = parts.new_empty(parts.shape)
            distributed.all_to_all_single(received, parts.contiguous(), group=self._group)
            return received

        return _SelfAdjoint.apply(exchanged, tensor)


class _SelfAdjoint(torch.autograd.Function):
    """A linear collective whose gradient is that same collective."""

    @staticmethod
    def forward(ctx: Any, collective: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
        ctx.collective = collective
        return collective(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, ctx.collective(gradient)
