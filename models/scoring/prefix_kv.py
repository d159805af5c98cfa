"""Scoring a prompt's answers in several passes, with the prompt computed once for them all.

The first pass computes the prompt and keeps its keys, values and recurrent states. Each pass goes on from those, and
its backward pass leaves a gradient on them. The last pass carries the sum of those gradients on through the prompt.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor, nn

from forktune.data.fork import Answer, Fork
from forktune.models.attention.packing import LayerCache, LayerKeys, map_tensors

Record = Callable[[nn.Module, LayerCache], None]


class CachedPrefix(NamedTuple):
    """What an earlier pass left of the leading tokens of each fork in this one."""

    layers: Callable[[nn.Module], LayerCache]
    next_positions: Tensor  # [forks], or [axes, forks] under M-RoPE: the position id of the token after them


class PrefixKv:
    def __init__(self, fork: Fork) -> None:
        # Its last token predicts each answer's first, so that one is left to the answers' passes.
        self._fork = Fork(fork.prompt[:-1], [Answer(fork.prompt[-1:])], fork.media)
        self._attached: dict[nn.Module, LayerCache] = {}
        self._detached: dict[nn.Module, LayerCache] = {}

    def cached(self, read: Callable[[Fork, Record], Tensor], is_last: bool) -> CachedPrefix:
        """Return the keys for one pass. `read` computes the prompt, and is called only for the first."""
        if not self._detached:
            self._next_positions = read(self._fork, self._record)
            self._detached = {layer: map_tensors(_as_leaf, own) for layer, own in self._attached.items()}
        attached = self._attached
        if not is_last:
            return CachedPrefix(self._detached.__getitem__, self._next_positions)

        for layer, own in attached.items():
            for tensor, leaf in zip(own, self._detached[layer], strict=True):
                if isinstance(tensor, Tensor) and isinstance(leaf, Tensor):
                    _add_gradient(tensor, leaf.grad)
        self._attached, self._detached = {}, {}  # the parts outlive their passes, and must not keep the memory
        return CachedPrefix(attached.__getitem__, self._next_positions)

    def _record(self, layer: nn.Module, carried: LayerCache) -> None:
        is_by_token = isinstance(carried, LayerKeys)
        self._attached[layer] = map_tensors(lambda tensor: tensor[:-1], carried) if is_by_token else carried


@dataclass(frozen=True, eq=False, kw_only=True)
class ForkPart(Fork):
    """Some of a reused prefix's answers. Each part has a pass to itself, in order, with its backward pass if any."""

    prefix: PrefixKv
    is_last: bool


def sharing_prefix_kv(parts: list[Fork]) -> list[Fork]:
    prefix = PrefixKv(parts[0])
    return [ForkPart(part.prompt, part.answers, prefix=prefix, is_last=part is parts[-1]) for part in parts]


def _as_leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(tensor.requires_grad)


def _add_gradient(tensor: Tensor, earlier: Tensor | None) -> None:
    if earlier is not None:
        tensor.register_hook(lambda gradient: gradient + earlier)
