"""Attributes and switches of other libraries that we set directly."""

import logging
from collections.abc import Iterable
from typing import Any

import torch


def set_active_adapters(lora_layers: Iterable[Any], names: list[str]) -> None:
    """peft's own `set_adapter` also changes requires_grad, which DDP and FSDP fix when they wrap the model."""
    for layer in lora_layers:
        layer._active_adapter = names


def make_quantized_layers_exact(model: Any) -> None:
    """Switch off the two habits of bitsandbytes that are meant for inference."""
    for layer in model.modules():
        # On a CPU with AVX-512 BF16, it repacks a 4-bit layer in eval mode for a kernel that has no backward pass.
        # Our models train in eval mode, so the gradient would stop at every such layer.
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            layer.support_avx512bf16_for_cpu = False
        # An 8-bit layer treats a column apart if any token of the pass has an outlier in it. A row's scores would then
        # depend on the other rows, and the policy would differ from its own reference.
        if type(layer).__name__ == "Linear8bitLt":
            layer.state.threshold = 0.0


def silence_8bit_casts() -> None:
    """bitsandbytes logs its cast to float16 at every call of every 8-bit layer."""
    logging.getLogger("bitsandbytes.autograd._functions").addFilter(_is_not_of_a_cast)


def _is_not_of_a_cast(record: logging.LogRecord) -> bool:
    return "inputs will be cast" not in str(record.msg)


def disable_cudnn_attention() -> None:
    """It builds a plan for each new shape, and nearly every packed row and decoding step has one."""
    torch.backends.cuda.enable_cudnn_sdp(False)
