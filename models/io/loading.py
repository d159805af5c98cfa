"""Loading a model's weights: whole, quantised, or with its adapter merged in."""

from typing import Any

import torch
from safetensors import SafetensorError
from transformers.pytorch_utils import Conv1D

from forktune.data.errors import InputError, first_line
from forktune.models.adapters import stored
from forktune.models.adapters.adapter_set import Adapters
from forktune.models.adapters.stored import START
from forktune.models.files.locate import ModelLocation, model_class
from forktune.models.io import quantization
from forktune.models.patches.flags import make_quantized_layers_exact, silence_8bit_casts


def missing_package(location: ModelLocation, error: ImportError) -> InputError:
    cause = str(error).strip().partition(". ")[0].rstrip(".")  # transformers goes on with advice of its own
    return InputError(
        f"{location.base} needs a package that is not installed ({cause}). The `vision` extra has torchvision, "
        "timm and num2words, and the `mistral` extra has mistral-common; docs/models.md says which a family needs."
    )


def skeleton(location: ModelLocation) -> Any:
    """Return the base model's modules and shapes, without weights."""
    config = location.config()
    try:
        with torch.device("meta"):
            return model_class(config).from_config(config, trust_remote_code=location.trust_remote_code)
    except ImportError as error:
        raise missing_package(location, error) from None


def load_base(location: ModelLocation, dtype: torch.dtype | str) -> Any:
    """Load ordinary weights onto the CPU, whatever their format. In their stored dtype they stay mapped from disk."""
    model = _load(location, dtype=dtype)
    if quantization.stored_method(location.config()) == "bitsandbytes":
        model = model.dequantize(None if dtype == "auto" else dtype).eval().requires_grad_(False)
    return model


def load_frozen(location: ModelLocation, dtype: torch.dtype | str, quantize: str | None, device: torch.device) -> Any:
    """Load a language model that will not train whole. With bitsandbytes' layers, it goes straight to `device`."""
    if quantization.stored_method(location.config()) == "bitsandbytes":
        model = _load(location, dtype=dtype, device_map={"": device})
    elif quantize:
        adapters = Adapters(skeleton(location))
        if location.adapter is not None:
            adapters.load(stored.read(location.adapter), START)
        settings = quantization.bitsandbytes_config(adapters, quantize, dtype)
        model = _load(location, dtype=dtype, quantization_config=settings, device_map={"": device})
    else:
        return load_base(location, dtype)
    make_quantized_layers_exact(model)
    silence_8bit_casts()
    return model


def _load(location: ModelLocation, **options: Any) -> Any:
    return load_strict(model_class(location.config()), location, "a language model", **options)


def load_strict(kind: Any, location: ModelLocation, what: str, **options: Any) -> Any:
    """Load with an Auto class, frozen, refusing files whose gaps transformers would fill with random numbers."""
    config = location.config()
    quantization.check(config, location.base)
    quantization.ask_for_dequantizing(config)
    # On a GPU, transformers would download kernels for inference from the Hub, which may have no backward pass.
    options |= location.options | {"use_kernels": False}
    try:
        model, info = kind.from_pretrained(location.base, config=config, output_loading_info=True, **options)
    except ImportError as error:
        raise missing_package(location, error) from None
    except (OSError, ValueError, SafetensorError) as error:
        raise InputError(f"{location.base} does not load as {what}: {first_line(error)}") from None
    location.check_base()
    missing = sorted(info["missing_keys"])
    if missing:
        raise InputError(f"{location.base} is not {what}: it lacks {len(missing)} weight(s), such as {missing[0]}.")
    # It stays in eval mode even while training. That turns off every kind of dropout, and leaves the config alone.
    return model.eval().requires_grad_(False)


def load_merged(location: ModelLocation, quantize: str | None = None, dtype: torch.dtype = torch.float32) -> Any:
    """Load in float32, with the model's adapter, if it has one, added into the weights.

    An adapter that trained on a base that was quantised from `dtype` has learned to fit those weights, and gets them.
    """
    model = load_base(location, torch.float32)
    if quantize and quantization.stored_method(location.config()) is None:
        quantized = load_frozen(location, dtype, quantize, torch.device("cpu"))
        for path, weight in quantization.expanded_weights(quantized):
            layer = model.get_submodule(path)
            layer.weight.data = (weight.T if isinstance(layer, Conv1D) else weight).float().contiguous()
    if location.adapter is None:
        return model
    adapters = Adapters(model)
    adapters.load(stored.read(location.adapter), START)
    adapters.activate([START])
    return adapters.merged().eval()
