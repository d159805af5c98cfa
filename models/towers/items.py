"""Running a tower on one image or audio clip at a time, and joining the outputs as if it had seen the batch."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPooling

# A tower's keyword arguments, with its pixels or audio features first.
Arguments = dict[str, Any]
# A tower's output, flattened: "last_hidden_state", "hidden_states.11", ... Layers that were not asked for are None.
Output = dict[str, Tensor | None]
# One item's arguments, and a function that puts its output back in the batch's shape.
_Call = tuple[Arguments, Callable[[Tensor], Tensor]]


def differ(arguments: Arguments) -> bool:
    """Say whether a batch has two items that are not the same."""
    first, *others = _main_inputs(arguments)
    return not all(torch.equal(first, other) for other in others)


def by_item(tower: Any, arguments: Arguments, run: Callable[[Arguments], Output]) -> Any:
    """Return a new output object, since models write the projector's result into the one that they get."""
    items = [(run(call), restore_shape) for call, restore_shape in _calls(tower, arguments)]
    item_axis = 1 if tower.config.model_type == "pixtral" else 0  # it has all images' patches in one row
    joined = BaseModelOutputWithPooling()
    first_output, _ = items[0]
    for key in first_output:
        parts = [restore_shape(part) for output, restore_shape in items if (part := output[key]) is not None]
        value = torch.cat(parts, item_axis) if parts else None
        name, _, layer = key.partition(".")
        if layer:
            joined[name] = (*joined.get(name, ()), value)
        else:
            joined[name] = value
    return joined


def flattened(output: Any) -> Output:
    flat: Output = {}
    for name, value in output.items():
        if isinstance(value, Tensor):
            flat[name] = value
        else:
            flat |= {f"{name}.{layer}": part for layer, part in enumerate(value)}
    return flat


def _main_inputs(arguments: Arguments) -> tuple[Tensor, ...]:
    """Return each item's pixels or audio features."""
    batch = next(iter(arguments.values()))
    if arguments.get("grid_thw") is not None:  # Qwen-VL: [all images' patches, features]
        return batch.split(arguments["grid_thw"].prod(-1).tolist())
    if arguments.get("feature_lens") is not None:  # Qwen-Omni: [mel bins, all clips' frames]
        return batch.split(arguments["feature_lens"].tolist(), dim=1)
    return batch.split(1)


def _calls(tower: Any, arguments: Arguments) -> Iterator[_Call]:
    main = next(iter(arguments))
    inputs = _main_inputs(arguments)
    for item, own_input in enumerate(inputs):
        call = {
            name: value[item : item + 1] if isinstance(value, Tensor) and len(value) == len(inputs) else value
            for name, value in arguments.items()
        }
        call[main] = own_input
        # A mask that hides nothing is left out in some batches; leave it out in all, so the call is the same.
        mask = call.get("attention_mask")
        if isinstance(mask, Tensor) and mask.dtype == torch.bool and mask.ndim == 4 and mask.all():
            call["attention_mask"] = None

        # Some pad each image to the batch's largest. Cropped, its call does not depend on its neighbours.
        if tower.config.model_type == "idefics2_vision":
            yield _without_idefics2_padding(call, tower.config.patch_size)
            continue
        if call.get("image_sizes") is not None:
            height, width = call["image_sizes"][0].tolist()
            call[main] = own_input[..., :height, :width]
        yield call, lambda output: output


def _without_idefics2_padding(call: Arguments, patch: int) -> _Call:
    mask = call["patch_attention_mask"]  # [1, rows, columns]
    rows = int(mask[0, :, 0].sum())
    columns = int(mask[0, 0].sum())
    pixels = call["pixel_values"][..., : rows * patch, : columns * patch]

    def padded(output: Tensor) -> Tensor:  # [1, rows × columns, H]; the connector masks the zeros
        grid = output.unflatten(1, (rows, columns))
        return nn.functional.pad(grid, (0, 0, 0, mask.shape[2] - columns, 0, mask.shape[1] - rows)).flatten(1, 2)

    return {**call, "pixel_values": pixels, "patch_attention_mask": mask[:, :rows, :columns].contiguous()}, padded
