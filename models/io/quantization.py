"""Weights that are stored in few bits, and those that `model.quantize` puts in few."""

import importlib.util
from collections.abc import Iterator
from typing import Any

import torch
import transformers

from forktune.data.errors import InputError
from forktune.models import families
from forktune.models.adapters.adapter_set import Adapters

# Formats for inference, whose layers have no backward pass. transformers can expand them as it loads.
_DEQUANTIZED = ("fp8", "mxfp4", "compressed-tensors")
_PACKAGES = {"bitsandbytes": "bitsandbytes", "compressed-tensors": "compressed_tensors"}


def stored_method(config: Any) -> str | None:
    """Return the way in which a checkpoint was quantised, if it was."""
    settings = _stored_settings(config)
    if not settings:
        return None
    is_bitsandbytes = settings.get("load_in_4bit") or settings.get("load_in_8bit")  # old ones name no method
    return "bitsandbytes" if is_bitsandbytes else str(settings.get("quant_method"))


def stored_bits(config: Any) -> str | None:
    """Return `model.quantize`'s name for the form in which a bitsandbytes checkpoint stays."""
    settings = _stored_settings(config) or {}
    return next((bits for bits in ("4bit", "8bit") if settings.get(f"load_in_{bits}")), None)


def _stored_settings(config: Any) -> dict[str, Any] | None:
    return getattr(config, "quantization_config", None) or getattr(
        config.get_text_config(), "quantization_config", None
    )


def check(config: Any, name: str, quantize: str | None = None, shards_frozen_weights: bool = False) -> None:
    method = stored_method(config)
    if method not in (None, "bitsandbytes", *_DEQUANTIZED):
        raise InputError(f"{name} is quantised by {method}, which cannot be trained. Use its unquantised original.")
    if quantize and method in _DEQUANTIZED:
        raise InputError(f"model.quantize: {name} is stored in {method}. Remove this, or use its unquantised original.")
    if shards_frozen_weights and method == "bitsandbytes":
        raise InputError(f"{name} is quantised, and cannot be sharded. Set train.shard=false, or use its original.")
    package = _PACKAGES.get("bitsandbytes" if quantize else str(method))
    if package and importlib.util.find_spec(package) is None:
        needer = "model.quantize" if quantize else name
        raise InputError(f"{needer} needs a package: pip install {package.replace('_', '-')}.")


def ask_for_dequantizing(config: Any) -> None:
    """On a GPU that can compute in such a format, transformers would otherwise keep it."""
    settings = _stored_settings(config)
    if settings and stored_method(config) in _DEQUANTIZED:
        settings["dequantize"] = True


def bitsandbytes_config(adapters: Adapters, quantize: str, dtype: torch.dtype | str) -> Any:
    """`adapters` are the model's own, on a model without weights. Only its language model's layers are quantised."""
    model = adapters.model
    unquantized = {model.get_output_embeddings(), *families.towers(model), *families.projectors(model)}
    skipped = [path for path, module in model.named_modules() if module in unquantized]
    skipped += adapters.start.modules_to_save if adapters.start else []
    return transformers.BitsAndBytesConfig(
        load_in_8bit=quantize == "8bit",
        load_in_4bit=quantize == "4bit",
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype=dtype,
        llm_int8_skip_modules=skipped,
    )


def expanded_weights(model: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the path of each of bitsandbytes' layers, and the matrix that its bits stand for, [out, in]."""
    from bitsandbytes.nn import Linear4bit, Linear8bitLt  # it is an extra
    from transformers.integrations.bitsandbytes import dequantize_bnb_weight

    for path, layer in model.named_modules():
        if isinstance(layer, Linear4bit | Linear8bitLt):
            yield path, dequantize_bnb_weight(layer.weight, getattr(layer, "state", None))
