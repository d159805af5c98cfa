"""Scoring a prompt's answers in several passes, with the prompt computed once for them all.

The first pass computes the prompt and keeps its keys and values. Each pass attends to those, and its backward pass
leaves a gradient on them. The last pass carries the sum of those gradients on through the prompt.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor, nn

from forktune.data.fork import Answer, Fork
from forktune.models.attention.packed_attention import LayerKeys


class PromptStates(NamedTuple):
    """What a packed pass over some prompts leaves for the tokens that follow them."""

    layers: dict[nn.Module, LayerKeys]  # by attention layer, for the whole packed row
    places: list[Tensor]  # where each prompt's tokens are in that row
    next_positions: Tensor  # [prompts], or [axes, prompts] under M-RoPE: the position id of the token after each
    logits: Tensor  # [prompts, V] for that token, if they were asked for


class PrefixKv:
    def __init__(self, fork: Fork) -> None:
        # Its last token predicts each answer's first, so that one is left to the answers' passes.
        self._fork = Fork(fork.prompt[:-1], [Answer(fork.prompt[-1:])], fork.media)
        self._attached: PromptStates | None = None
        self._detached: dict[nn.Module, LayerKeys] = {}

    def states(self, read: Callable[[Fork], PromptStates], is_last: bool) -> PromptStates:
        """Return the keys for one pass. `read` computes the prompt, and is called only for the first."""
        if self._attached is None:
            states = read(self._fork)
            length = len(self._fork.prompt)
            layers = {layer: own.map(lambda tensor: tensor[:, :, :length]) for layer, own in states.layers.items()}
            self._attached = states._replace(layers=layers)
            self._detached = {layer: own.map(_as_leaf) for layer, own in layers.items()}
        attached = self._attached
        if not is_last:
            return attached._replace(layers=self._detached)

        for layer, own in attached.layers.items():
            _add_gradient(own.keys, self._detached[layer].keys.grad)
            _add_gradient(own.values, self._detached[layer].values.grad)
        self._attached = None  # the parts outlive their passes, and must not keep the memory
        self._detached = {}
        return attached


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
