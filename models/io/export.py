"""A tuned model as a plain transformers model, with its adapter merged in."""

import shutil
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file

from forktune.data.rendering.options import RenderOptions
from forktune.data.rendering.renderer import Renderer
from forktune.data.rendering.template import with_variables
from forktune.data.rendering.transcription import language_code
from forktune.models.files.locate import ModelLocation
from forktune.models.io import classifier_form, original_files, quantization
from forktune.models.io.loading import load_merged
from forktune.models.io.processors import build_renderer, load_processor
from forktune.models.io.saving import add_stop_token


class Exported(NamedTuple):
    rewritten: list[str]  # which of the config, the tokenizer and the processor are not the original's own files
    is_classifier: bool


def ready_to_generate(
    location: ModelLocation, options: RenderOptions, quantize: str | None, trained_in: torch.dtype
) -> tuple[Any, Renderer]:
    """Return the model in float32 with its adapter merged, and with the stop tokens and the template of its turns."""
    quantization.check(location.config(), location.base, quantize)
    renderer = build_renderer(location, load_processor(location, {}), options)
    model = load_merged(location, quantize, trained_in)
    add_stop_token(model, renderer.end_of_turn)
    if options.template_kwargs:  # so that transformers, a server and a later stage all write prompts as the run did
        renderer.processor.chat_template = with_variables(renderer.template_source, options.template_kwargs)
    if renderer.options.transcribes == "any language":
        _keep_language_and_task(model.generation_config, renderer.tokenizer)
    return model, renderer


def export(
    model: Any, renderer: Renderer, location: ModelLocation, original: ModelLocation | None, folder: Path
) -> Exported:
    """`original` is the published model that the run goes back to, if it can still be found."""
    classifier_head = {}
    if location.reward_head is not None:
        head = load_file(location.reward_head)["weight"]
        classifier_head = classifier_form.head_weights(model, head.to(model.dtype))
    if classifier_head:
        classifier_form.end_at_the_answer(model, renderer)

    model.save_pretrained(folder, state_dict=model.state_dict() | classifier_head)
    renderer.processor.save_pretrained(folder)
    if location.reward_head is not None:
        shutil.copy(location.reward_head, folder)
    rewritten = ["config", "tokenizer"] if original is None else original_files.restore(original, folder)
    return Exported(rewritten, is_classifier=bool(classifier_head))


def _keep_language_and_task(generation_config: Any, tokenizer: Any) -> None:
    """Have Whisper's `generate` begin as the run's prompts did. Without a language, it detects each clip's."""
    generation_config.forced_decoder_ids = None
    generation_config.language = tokenizer.language and language_code(tokenizer.language)
    generation_config.task = tokenizer.task or "transcribe"
