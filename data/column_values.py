"""A row's columns to JSON and back, so that a reward gets bytes, images and arrays as the data had them."""

import base64
import io
from collections.abc import Mapping
from typing import Any

from PIL import Image

_TAG = "__forktune_value__"


def to_json(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: to_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json(item) for item in value]
    if isinstance(value, bytes | bytearray):
        return _tagged("bytes", value)
    if isinstance(value, Image.Image):
        value.save(buffer := io.BytesIO(), "TIFF")  # it holds every mode exactly, and has no compressor to vary
        return _tagged("image", buffer.getvalue())
    if not hasattr(value, "tolist"):
        return value
    import numpy as np  # only now, since the config imports this module

    is_tensor = hasattr(value, "numpy")
    if is_tensor and "bfloat16" in str(value.dtype):  # numpy has no such type
        value = value.float()
    array = value.numpy(force=True) if is_tensor else value
    if not isinstance(array, np.ndarray) or array.dtype.hasobject:  # a scalar, or a list in all but name
        return to_json(array.tolist())
    np.save(buffer := io.BytesIO(), array)
    return _tagged("tensor" if is_tensor else "array", buffer.getvalue())


def _tagged(kind: str, content: bytes | bytearray) -> dict[str, str]:
    return {_TAG: kind, "base64": base64.b64encode(content).decode()}


def from_json(value: Any) -> Any:
    if isinstance(value, list):
        return [from_json(item) for item in value]
    if not isinstance(value, dict):
        return value
    if _TAG not in value:
        return {key: from_json(item) for key, item in value.items()}
    content = base64.b64decode(value["base64"])
    if value[_TAG] == "bytes":
        return content
    if value[_TAG] == "image":
        return Image.open(io.BytesIO(content)).copy()
    import numpy as np
    import torch

    array = np.load(io.BytesIO(content))
    return torch.from_numpy(array) if value[_TAG] == "tensor" else array
