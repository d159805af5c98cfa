"""Loading a model's tokenizer or processor, with the user's settings and chat template."""

import dataclasses
from pathlib import Path
from typing import Any

import transformers

from forktune.data.errors import InputError, first_line, nearest
from forktune.data.rendering.backend import tokenizer_of
from forktune.data.rendering.options import RenderOptions
from forktune.data.rendering.renderer import Renderer
from forktune.data.rendering.template import with_tools
from forktune.models import families
from forktune.models.adapters import stored
from forktune.models.families import stop_ids
from forktune.models.files.locate import ModelLocation
from forktune.models.io import tekken
from forktune.models.io.loading import missing_package, skeleton

_PIXEL_BOUNDS = {"shortest_edge": "min_pixels", "longest_edge": "max_pixels"}


def load_processor(location: ModelLocation, settings: dict[str, Any], chat_template: str | None = None) -> Any:
    """Return a multimodal model's processor or a text model's tokenizer. An adapter's own comes before its base's."""
    config = location.config()
    if families.is_unsupported(config):  # transformers would load the decoder alone, without a word
        raise InputError(
            f"{location.base} is an encoder-decoder model ({config.model_type}), and of those only Whisper can be "
            "trained. Choose that, or a decoder-only model."
        )
    has_own = any((location.folder / name).exists() for name in ("tokenizer_config.json", "tekken.json"))
    source = location.folder if has_own else location.base
    try:
        processor = _load(location, source, {})
        if settings:
            _check_settings(processor, settings)
            processor = _load_with_settings(location, source, processor, settings)
    except InputError:
        raise
    except ImportError as error:
        raise missing_package(location, error) from None
    except (OSError, ValueError) as error:
        raise InputError(f"{location.base} has no usable tokenizer or processor: {first_line(error)}") from None
    if chat_template is not None:
        set_chat_template(processor, chat_template)
    return processor


def set_chat_template(processor: Any, text_or_file: str) -> None:
    if isinstance(processor, tekken.VoxtralChat):
        raise InputError("model.chat_template: Voxtral's processor would not use it afterwards. Remove it.")
    if isinstance(processor, transformers.WhisperProcessor):
        raise InputError("model.chat_template: Whisper takes no chat. Remove it.")
    processor.chat_template = _template_text(text_or_file, processor)
    tokenizer_of(processor).chat_template = processor.chat_template


def _load(location: ModelLocation, source: str | Path, settings: dict[str, Any]) -> Any:
    config = location.config()
    loader = transformers.AutoProcessor if families.takes_media(config) else transformers.AutoTokenizer
    options = location.options | settings
    tekken_file = tekken.only_tokenizer_file(source, location.revision)
    if tekken_file is None:
        processor = loader.from_pretrained(source, **options)
        # Given both kinds of tokenizer, transformers prefers Mistral's where mistral-common happens to be installed.
        if type(tokenizer_of(processor)).__name__ == "MistralCommonBackend":
            processor = loader.from_pretrained(source, **options, mistral_format=False)
        return processor

    tokenizer = tekken.tokenizer(tekken_file)
    if not families.takes_media(config):
        for name, value in settings.items():
            setattr(tokenizer, name, value)
        return tokenizer
    processor = loader.from_pretrained(source, **options)
    if config.model_type == "voxtral":
        return tekken.VoxtralChat(processor, tokenizer)
    processor.tokenizer = tokenizer
    processor.chat_template = processor.chat_template or tokenizer.chat_template
    return processor


def build_renderer(
    location: ModelLocation, processor: Any, options: RenderOptions, max_length: int | None = None
) -> Renderer:
    """Add what the model's own files say to the run's `options`. Without `max_length`, it is the model's context."""
    options = dataclasses.replace(options, embedding_rows=_embedding_rows(location))
    return _renderer(location.config(), location.generation_config(), processor, options, max_length)


def renderer_for_loaded(model: Any, processor: Any, options: RenderOptions) -> Renderer:
    if not hasattr(processor, "apply_chat_template"):
        raise InputError(f"Give the model's processor or tokenizer, not a {type(processor).__name__}.")
    rows = len(model.get_input_embeddings().weight)
    options = dataclasses.replace(options, embedding_rows=rows)
    return _renderer(model.config, model.generation_config, processor, options, None)


def _renderer(config: Any, generation: Any, processor: Any, options: RenderOptions, max_length: int | None) -> Renderer:
    speech: Any = "any language" if getattr(generation, "is_multilingual", True) else "English"
    options = dataclasses.replace(
        options,
        stop_ids=tuple(sorted(stop_ids(generation))),
        transcribes=speech if families.transcribes(config) else None,
        bidirectional_prompt=families.prompt_attends_both_ways(config),
        processor_needs_image=families.processor_needs_image(config),
        missing_media=families.missing_media(config),
        frames_are_images=families.frames_are_images(config),
        max_audio_samples=families.max_audio_samples(config, processor),
    )
    return Renderer(processor, max_length or families.context_length(config), options)


def _embedding_rows(location: ModelLocation) -> int:
    if location.adapter is None:
        return location.config().get_text_config().vocab_size
    model = skeleton(location)
    stored.resize_vocabulary(model, stored.read(location.adapter))
    return len(model.get_input_embeddings().weight)


def _check_settings(processor: Any, settings: dict[str, Any]) -> None:
    """transformers would ignore a setting that neither the processor nor any of its parts has."""
    part_names = processor.get_attributes() if hasattr(processor, "get_attributes") else []
    parts = [processor, *(getattr(processor, name) for name in part_names)]
    known = {name for part in parts for name in dir(part) if not name.startswith("_")}
    known |= {name for part in parts for name in _keywords(part)}
    for key in settings:
        if key not in known:
            fix = "Set data.max_pixels, which suits every model." if key == "max_pixels" else nearest(key, known)
            raise InputError(f"model.processor.{key} is not a setting of this processor. {fix:.200}")


def _keywords(part: Any) -> set[str]:
    """Return what an image or video processor's constructor takes. Not all of that becomes an attribute."""
    return set(getattr(getattr(part, "valid_kwargs", None), "__annotations__", ()))


def _load_with_settings(location: ModelLocation, source: str | Path, as_stored: Any, settings: dict[str, Any]) -> Any:
    """Qwen-VL's `size` is given as `min_pixels` and `max_pixels`, since a checkpoint's values of those beat it."""
    size_keys = {"size", *_PIXEL_BOUNDS.values()}
    if "max_pixels" not in _keywords(getattr(as_stored, "image_processor", None)) or size_keys.isdisjoint(settings):
        return _load(location, source, settings)
    settings = dict(settings)
    size: dict[str, int] = settings.pop("size", {})
    if not isinstance(size, dict) or not set(size) <= {*_PIXEL_BOUNDS, *_PIXEL_BOUNDS.values()}:
        raise InputError("model.processor.size takes shortest_edge and longest_edge here, each a number of pixels.")
    processor = _load(location, source, {_PIXEL_BOUNDS.get(key, key): value for key, value in size.items()} | settings)
    for key in size_keys:  # the tokenizer would save these too, and pass them on in each call, against later settings
        processor.tokenizer.init_kwargs.pop(key, None)
    return processor


def _template_text(text_or_file: str, processor: Any) -> str:
    if text_or_file == "with_tools":
        own = processor.chat_template or tokenizer_of(processor).chat_template
        if not own:
            raise InputError("model.chat_template: with_tools adds to the model's own, and it has none. Give a file.")
        return with_tools(own["default"] if isinstance(own, dict) else own)
    if "{{" in text_or_file or "{%" in text_or_file:
        return text_or_file
    if not Path(text_or_file).is_file():
        raise InputError(f"model.chat_template is neither Jinja text nor a file: {text_or_file:.80}")
    return Path(text_or_file).read_text(encoding="utf-8-sig")


def vocabulary_of(location: ModelLocation) -> dict[str, int]:
    processor = load_processor(location, {})
    return tokenizer_of(processor).get_vocab()
