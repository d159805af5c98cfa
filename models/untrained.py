"""Parts of a model that have never trained, and that no adapter elsewhere in it can make up for."""

from typing import Any

import torch
from torch import Tensor

from forktune.models import families
from forktune.models.families import is_within

_CHUNK_ROWS = 8192
_ALIKE = 0.1  # of the median distance from the token's row to the others
_PROJECTOR_MARK = "untrained_projector"  # a key of config.json, so it goes wherever the weights go


def never_learned(head_weight: Tensor, token: int) -> bool:
    """Say whether another row of the head, [V, H], is nearly the same as this token's.

    Training pushes the rows of all the tokens that it never sees the same way, so they end up alike. Nothing below the
    head can then tell them apart.
    """
    row = head_weight[token].float()
    distances = torch.cat([(chunk.float() - row).norm(dim=1) for chunk in head_weight.split(_CHUNK_ROWS)])  # [V]
    return int((distances <= _ALIKE * distances.median()).sum()) > 1


def mark_projector(config: Any) -> None:
    """Random weights look like any others, so whoever makes them has to say so."""
    setattr(config, _PROJECTOR_MARK, True)


def unmark_projector(config: Any) -> None:
    vars(config).pop(_PROJECTOR_MARK, None)


def has_marked_projector(config: Any) -> bool:
    return bool(getattr(config, _PROJECTOR_MARK, False))


def holds_projector(model: Any, paths: list[str]) -> bool:
    """Say whether any of these modules or weights is part of the model's projector."""
    projectors = families.projectors(model)
    own_paths = [path for path, module in model.named_modules() if module in projectors]
    return any(is_within(path, own_paths) for path in paths)
