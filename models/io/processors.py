"""Loading a model's tokenizer or processor, with the user's settings and chat template."""

import dataclasses
from pathlib import Path
from typing import Any

import transformers

from forktune.data.errors import InputError, first_line, nearest
from forktune.data.rendering.options import RenderOptions
from forktune.data.rendering.renderer import Renderer
from forktune.models import families
from forktune.models.io.locate import ModelLocation, is_multimodal


def load_processor(location: ModelLocation, settings: dict[str, Any], chat_template: str | None = None) -> Any:
    """Return a multimodal model's processor or a text model's tokenizer. An adapter's own comes before its base's."""
    loader = transformers.AutoProcessor if is_multimodal(location.config()) else transformers.AutoTokenizer
    source = location.folder if (location.folder / "tokenizer_config.json").exists() else location.base
    try:
        processor = loader.from_pretrained(source, **location.options)
        if settings:
            _check_settings(processor, settings)
            processor = loader.from_pretrained(source, **location.options, **settings)
    except ImportError as error:
        hint = "Qwen-VL's needs torchvision: pip install torchvision."
        raise InputError(f"The processor of {location.base} needs a package: {first_line(error)} {hint}") from None
    except OSError as error:
        raise InputError(f"{location.base} has no usable tokenizer or processor: {first_line(error)}") from None
    if chat_template is not None:
        processor.chat_template = _template_text(chat_template)
        getattr(processor, "tokenizer", processor).chat_template = processor.chat_template
    return processor


def build_renderer(
    location: ModelLocation, processor: Any, options: RenderOptions, max_length: int | None = None
) -> Renderer:
    """Add what the model's own files say to the run's `options`. Without `max_length`, it is the model's context."""
    config = location.config()
    options = dataclasses.replace(
        options, stop_ids=location.stop_ids(), bidirectional_prompt=families.prompt_attends_both_ways(config)
    )
    return Renderer(processor, max_length or families.context_length(config), options)


def _check_settings(processor: Any, settings: dict[str, Any]) -> None:
    """transformers would ignore a setting that neither the processor nor any of its parts has."""
    part_names = processor.get_attributes() if hasattr(processor, "get_attributes") else []
    parts = [processor, *(getattr(processor, name) for name in part_names)]
    known = {name for part in parts for name in dir(part) if not name.startswith("_")}
    for key in settings:
        if key not in known:
            raise InputError(f"model.processor.{key} is not a setting of this processor. {nearest(key, known):.200}")


def _template_text(text_or_file: str) -> str:
    if "{{" in text_or_file or "{%" in text_or_file:
        return text_or_file
    if not Path(text_or_file).is_file():
        raise InputError(f"model.chat_template is neither Jinja text nor a file: {text_or_file:.80}")
    return Path(text_or_file).read_text(encoding="utf-8-sig")
