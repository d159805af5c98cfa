"""Tokens that a model never saw. Training pushes all their rows of the head the same way, so they end up alike."""

import torch
from torch import Tensor

_CHUNK_ROWS = 8192
_ALIKE = 0.1  # of the median distance from the token's row to the others


def lookalikes(head_weight: Tensor, token: int) -> int:
    """Return how many other rows of the head, [V, H], are nearly the same as this token's."""
    row = head_weight[token].float()
    distances = torch.cat([(chunk.float() - row).norm(dim=1) for chunk in head_weight.split(_CHUNK_ROWS)])  # [V]
    return int((distances <= _ALIKE * distances.median()).sum()) - 1
