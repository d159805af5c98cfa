"""Alignment losses as pure functions of tensors. This package imports torch and nothing else."""

from forktune.losses.distillation import forward_kl, jsd, reverse_kl
from forktune.losses.multimodal import mdpo
from forktune.losses.multiobjective import modpo
from forktune.losses.outputs import DivergenceLoss, MediaPreferenceLoss, PolicyLoss, PreferenceLoss, UnpairedLoss
from forktune.losses.pairwise import (
    apo_down,
    apo_zero,
    discopop,
    dpo,
    exo_pair,
    hinge,
    ipo,
    nca_pair,
    robust,
    sppo_hard,
)
from forktune.losses.policy import cispo, clipped, gspo
from forktune.losses.ppo import clipped_value_loss, gae, group_advantages, kl_penalty, shaped_rewards, whiten
from forktune.losses.reference_free import orpo, simpo
from forktune.losses.registry import get, names, register
from forktune.losses.unpaired import kto

__all__ = [
    "DivergenceLoss",
    "MediaPreferenceLoss",
    "PolicyLoss",
    "PreferenceLoss",
    "UnpairedLoss",
    "apo_down",
    "apo_zero",
    "cispo",
    "clipped",
    "clipped_value_loss",
    "discopop",
    "dpo",
    "exo_pair",
    "forward_kl",
    "gae",
    "get",
    "group_advantages",
    "gspo",
    "hinge",
    "ipo",
    "jsd",
    "kl_penalty",
    "kto",
    "mdpo",
    "modpo",
    "names",
    "nca_pair",
    "orpo",
    "register",
    "reverse_kl",
    "robust",
    "shaped_rewards",
    "simpo",
    "sppo_hard",
    "whiten",
]
