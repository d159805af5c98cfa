"""Putting a model on its device: precision and FSDP2 sharding."""

import contextlib
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor

from forktune.models import families
from forktune.models.patches import deferred_experts
from forktune.models.scoring.scorer import ScoringModel


def place(scorer: ScoringModel, mesh: DeviceMesh | None) -> None:
    """Move the weights a block at a time, so that a sharded model is never whole in any process."""
    # Weights travel in the compute dtype. Autocast would round the linear layers' anyway, though not the embeddings'
    # and the norms'. Gradients add up in float32.
    in_compute_dtype = MixedPrecisionPolicy(scorer.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    blocks = families.blocks(families.decoder(scorer.model), scorer.model)
    head_parameters = set() if scorer.head is None else set(scorer.head.parameters())
    # The scalar head computes in float32, so it is a unit of its own.
    # Towers stay in the root unit, which every pass gathers: a rank with only text never enters their blocks.
    for unit in [*blocks, *filter(None, [scorer.head]), scorer]:
        for name, parameter in unit.named_parameters():
            if type(parameter) is nn.Parameter:  # neither quantised nor sharded already
                # Trained weights are float32 under autocast: in bfloat16, small updates would round away.
                needs_float32 = parameter.requires_grad or "lora_" in name or parameter in head_parameters
                dtype = torch.float32 if needs_float32 else scorer.dtype
                stored = deferred_experts.value_of(parameter)
                parameter.data = stored.to(scorer.device, dtype if parameter.is_floating_point() else None)
        if mesh is not None:
            precision = MixedPrecisionPolicy() if unit is scorer.head else in_compute_dtype
            fully_shard(unit, mesh=mesh, reshard_after_forward=True, mp_policy=precision)
    for buffer in scorer.buffers():
        buffer.data = buffer.data.to(scorer.device)
    if mesh is not None:
        for method in ("next_token", "prefill", "decode_step", "final_states", "head_weights"):
            register_fsdp_forward_method(scorer, method)


def whole_bytes(scorer: ScoringModel) -> int:
    return scorer.dtype.itemsize * sum(parameter.numel() for parameter in scorer.parameters())


@contextlib.contextmanager
def unsharded(model: nn.Module) -> Iterator[None]:
    """Gather a sharded model's weights once. Within this, each rank may run its own number of passes."""
    units = [module for module in model.modules() if isinstance(module, FSDPModule)]
    try:
        for unit in units:
            unit.set_reshard_after_forward(False, recurse=False)
            unit.unshard()
        yield
    finally:
        for unit in units:
            unit.set_reshard_after_forward(True, recurse=False)
            unit.reshard()


def local(tensor: Tensor) -> Tensor:
    """Return the part of a tensor that this process holds."""
    return tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor.detach()  # type: ignore[attr-defined]


def gathered(named: Iterable[tuple[str, Tensor]], keep: bool, dtype: torch.dtype | None = None) -> dict[str, Tensor]:
    """Return whole tensors on the CPU, tied ones still tied. All ranks take part; those that `keep` hold them."""
    whole: dict[int, Tensor] = {}
    state = {}
    for name, tensor in list(named):
        if id(tensor) not in whole:
            value = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
            whole[id(tensor)] = (
                value.detach().to("cpu", dtype if value.is_floating_point() else None) if keep else torch.empty(0)
            )
        state[name] = whole[id(tensor)]
    return state
