"""Loading a checkpoint's weights: whole, quantised, or with its adapter merged in."""

import importlib.util
from typing import Any

import peft
import torch
import transformers
from safetensors import SafetensorError

from forktune.data.errors import InputError, first_line
from forktune.models import families
from forktune.models.io.locate import Checkpoint, model_class


def skeleton(checkpoint: Checkpoint) -> Any:
    """Return the model's modules and shapes, without weights."""
    config = checkpoint.config()
    with torch.device("meta"):
        return model_class(config).from_config(config, trust_remote_code=checkpoint.trust_remote_code)


def load_base(
    checkpoint: Checkpoint, dtype: torch.dtype | str, quantize: str | None = None, device: torch.device | None = None
) -> Any:
    """Load onto the CPU, or quantised onto `device`. Weights in their stored dtype stay mapped from their files."""
    options: dict[str, Any] = {"dtype": dtype}
    if quantize:
        options |= {"quantization_config": _quantization(checkpoint, quantize, dtype), "device_map": {"": device}}
    model = load_whole(model_class(checkpoint.config()), checkpoint, "a language model", **options)
    _keep_4bit_layers_differentiable(model)
    return model


def _keep_4bit_layers_differentiable(model: Any) -> None:
    """On a CPU with AVX-512 BF16, bitsandbytes repacks a layer in eval mode for a kernel that has no backward pass.

    Our models train in eval mode, so the gradient would stop at every such layer.
    """
    for layer in model.modules():
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            layer.support_avx512bf16_for_cpu = False


def load_whole(kind: Any, checkpoint: Checkpoint, what: str, **options: Any) -> Any:
    """Load with an Auto class, frozen, refusing a checkpoint whose gaps transformers would fill with random numbers."""
    try:
        model, info = kind.from_pretrained(checkpoint.base, output_loading_info=True, **checkpoint.options, **options)
    except (OSError, ValueError, SafetensorError) as error:
        raise InputError(f"{checkpoint.base} does not load as {what}: {first_line(error)}") from None
    if missing := sorted(info["missing_keys"]):
        raise InputError(f"{checkpoint.base} is not {what}: it lacks {len(missing)} weight(s), such as {missing[0]}.")
    # It stays in eval mode even while training. That turns off every kind of dropout, and leaves the config alone.
    return model.eval().requires_grad_(False)


def load_merged(checkpoint: Checkpoint) -> Any:
    """Load in float32, with the checkpoint's adapter, if it has one, added into the weights."""
    model = load_base(checkpoint, torch.float32)
    if checkpoint.adapter is None:
        return model
    return peft.PeftModel.from_pretrained(model, str(checkpoint.adapter), torch_device="cpu").merge_and_unload().eval()


def _quantization(checkpoint: Checkpoint, quantize: str, dtype: torch.dtype | str) -> Any:
    if importlib.util.find_spec("bitsandbytes") is None:
        raise InputError("model.quantize needs bitsandbytes: pip install bitsandbytes.")
    model = skeleton(checkpoint)
    kept = {model.get_output_embeddings(), *families.towers(model), *families.projectors(model)}
    return transformers.BitsAndBytesConfig(
        load_in_8bit=quantize == "8bit",
        load_in_4bit=quantize == "4bit",
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype=dtype,
        llm_int8_skip_modules=[name for name, module in model.named_modules() if module in kept],
    )
