"""A mixture of experts' balance loss, as in Switch Transformers (Fedus et al., 2022).

It is taken over each set of tokens alone, so that it does not depend on how a batch is split.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from forktune.models.device import to_device


def routing_sums(config: Any, router_logits: Sequence[Tensor], token_sets: Sequence[Tensor]) -> Tensor:
    """Return each expert's load and probability, as means over the layers and sums over a set: [sets, 2, experts]."""
    per_layer = [logits.float().softmax(-1).flatten(0, -2) for logits in router_logits]
    probabilities = torch.stack(per_layer)  # [layers, tokens, experts]
    picked = probabilities.topk(config.get_text_config().num_experts_per_tok).indices
    load = torch.zeros_like(probabilities).scatter_(-1, picked, 1.0)
    by_token = torch.stack([load.mean(0), probabilities.mean(0)], dim=1)  # [tokens, 2, experts]
    return torch.stack([by_token[tokens].sum(0) for tokens in token_sets])


def losses(sums: Tensor, token_sets: Sequence[Tensor]) -> Tensor:
    """From `routing_sums` to a loss for each set."""
    sizes = to_device(torch.tensor([len(tokens) for tokens in token_sets]), sums.device)
    mean_load, mean_probability = (sums / sizes[:, None, None]).unbind(1)
    return sums.shape[-1] * (mean_load * mean_probability).sum(-1)
