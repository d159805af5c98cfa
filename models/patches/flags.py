"""Attributes and switches of other libraries that we set directly."""

from collections.abc import Iterable
from typing import Any

import torch


def set_active_adapters(lora_layers: Iterable[Any], names: list[str]) -> None:
    """peft's own `set_adapter` also changes requires_grad, which DDP and FSDP fix when they wrap the model."""
    for layer in lora_layers:
        layer._active_adapter = names


def keep_4bit_layers_differentiable(model: Any) -> None:
    """On a CPU with AVX-512 BF16, bitsandbytes repacks a layer in eval mode for a kernel that has no backward pass.

    Our models train in eval mode, so the gradient would stop at every such layer.
    """
    for layer in model.modules():
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            layer.support_avx512bf16_for_cpu = False


def disable_cudnn_attention() -> None:
    """It builds a plan for each new shape, and nearly every packed row and decoding step has one."""
    torch.backends.cuda.enable_cudnn_sdp(False)
