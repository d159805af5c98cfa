"""Training a few rows of the embeddings and of the head, as an update that starts at 0.

peft's own layer for this copies the whole matrix in each call, and so for each chunk of the head.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn

PARAMETER = "token_rows"  # the update's name in each of the two layers, [tokens, H]


def attach(model: Any, token_ids: tuple[int, ...], device: torch.device) -> None:
    embeddings = model.get_input_embeddings()
    head = model.get_output_embeddings()
    shape = (len(token_ids), embeddings.weight.shape[1])
    update = nn.Parameter(torch.zeros(shape, device=embeddings.weight.device))
    embeddings.register_parameter(PARAMETER, update)
    if head.weight is not embeddings.weight:
        update = nn.Parameter(torch.zeros(len(token_ids), head.weight.shape[1], device=head.weight.device))
    head.register_parameter(PARAMETER, update)

    ids = torch.tensor(token_ids, device=device)
    embeddings.register_forward_hook(functools.partial(_add_to_embeddings, ids))
    head.register_forward_hook(functools.partial(_add_to_logits, ids))


def updates(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for name, parameter in model.named_parameters() if name.endswith(PARAMETER)]


def _add_to_embeddings(ids: Tensor, layer: Any, arguments: tuple[Tensor], output: Tensor) -> Tensor:
    update = getattr(layer, PARAMETER)
    one_hot = (arguments[0][..., None] == ids).to(update.dtype)  # [rows, T, tokens]
    scale = getattr(getattr(layer, "base_layer", layer), "embed_scale", 1)  # Gemma scales inside this layer
    return output + (one_hot @ update * scale).to(output.dtype)


def _add_to_logits(ids: Tensor, layer: Any, arguments: tuple[Tensor], logits: Tensor) -> Tensor:
    change = nn.functional.linear(arguments[0], getattr(layer, PARAMETER))  # [..., tokens]
    return logits.index_add(-1, ids, change.to(logits.dtype))
