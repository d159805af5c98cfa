"""The size at which a model sees an image, which is what a model that answers in pixels counts in."""

from typing import Any

from PIL import Image


def seen_size(image_processor: Any, image: Image.Image) -> tuple[int, int]:
    """Return the width and the height. Where the model gets tiles of several scales, they are the image's own."""
    is_tiled_by_rows = hasattr(image_processor, "max_image_size")  # Idefics3 and SmolVLM
    options = {"return_row_col_info": True} if is_tiled_by_rows else {}
    processed = image_processor(images=[image], return_tensors="pt", **options)
    if "image_grid_thw" in processed:  # Qwen-VL: patches in time, height and width
        _, rows, columns = processed["image_grid_thw"][0].tolist()
        return columns * image_processor.patch_size, rows * image_processor.patch_size
    pixels = processed["pixel_values"]
    height, width = pixels.shape[-2:]
    if is_tiled_by_rows:
        return width * max(1, int(processed["cols"][0][0])), height * max(1, int(processed["rows"][0][0]))
    is_one_view = pixels.ndim >= 4 and pixels.shape[:-3].numel() == 1
    return (width, height) if is_one_view else image.size
