"""Loading a model's weights: whole, quantised, or with its adapter merged in."""

import importlib.util
from typing import Any

import peft
import torch
import transformers
from safetensors import SafetensorError

from forktune.data.errors import InputError, first_line
from forktune.models import families
from forktune.models.io.locate import ModelLocation, model_class
from forktune.models.patches.flags import keep_4bit_layers_differentiable


def skeleton(location: ModelLocation) -> Any:
    """Return the model's modules and shapes, without weights."""
    config = location.config()
    with torch.device("meta"):
        return model_class(config).from_config(config, trust_remote_code=location.trust_remote_code)


def load_base(
    location: ModelLocation, dtype: torch.dtype | str, quantize: str | None = None, device: torch.device | None = None
) -> Any:
    """Load onto the CPU, or quantised onto `device`. Weights in their stored dtype stay mapped from their files."""
    options: dict[str, Any] = {"dtype": dtype}
    if quantize:
        options |= {"quantization_config": _quantization(location, quantize, dtype), "device_map": {"": device}}
    model = load_whole(model_class(location.config()), location, "a language model", **options)
    keep_4bit_layers_differentiable(model)
    return model


def load_whole(kind: Any, location: ModelLocation, what: str, **options: Any) -> Any:
    """Load with an Auto class, frozen, refusing files whose gaps transformers would fill with random numbers."""
    try:
        model, info = kind.from_pretrained(location.base, output_loading_info=True, **location.options, **options)
    except (OSError, ValueError, SafetensorError) as error:
        raise InputError(f"{location.base} does not load as {what}: {first_line(error)}") from None
    missing = sorted(info["missing_keys"])
    if missing:
        raise InputError(f"{location.base} is not {what}: it lacks {len(missing)} weight(s), such as {missing[0]}.")
    # It stays in eval mode even while training. That turns off every kind of dropout, and leaves the config alone.
    return model.eval().requires_grad_(False)


def load_merged(location: ModelLocation) -> Any:
    """Load in float32, with the model's adapter, if it has one, added into the weights."""
    model = load_base(location, torch.float32)
    if location.adapter is None:
        return model
    with_adapter = peft.PeftModel.from_pretrained(model, str(location.adapter), torch_device="cpu")
    return with_adapter.merge_and_unload().eval()


def _quantization(location: ModelLocation, quantize: str, dtype: torch.dtype | str) -> Any:
    if importlib.util.find_spec("bitsandbytes") is None:
        raise InputError("model.quantize needs bitsandbytes: pip install bitsandbytes.")
    model = skeleton(location)
    unquantized = {model.get_output_embeddings(), *families.towers(model), *families.projectors(model)}
    return transformers.BitsAndBytesConfig(
        load_in_8bit=quantize == "8bit",
        load_in_4bit=quantize == "4bit",
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype=dtype,
        llm_int8_skip_modules=[name for name, module in model.named_modules() if module in unquantized],
    )
