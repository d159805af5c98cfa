"""Opening the model that a `model` section names, or that a run goes back to. Only the last function loads weights."""

import contextlib
import re
from collections.abc import Mapping
from typing import Any

import torch

from forktune.data.errors import InputError, nearest
from forktune.data.rendering.options import RenderOptions
from forktune.data.rendering.renderer import Renderer
from forktune.engine.config import schema
from forktune.engine.store import provenance
from forktune.engine.store.folder import RunFolder
from forktune.engine.store.inherited import settings_of
from forktune.engine.store.pins import Pins
from forktune.engine.store.saved_step import find_model, step_at
from forktune.migration import records as migrated
from forktune.models import families
from forktune.models.device import default_device
from forktune.models.files import locate
from forktune.models.files.locate import ModelLocation
from forktune.models.io.export import ready_to_generate
from forktune.models.io.processors import build_renderer, load_processor


def open_model(
    model: schema.Model, options: RenderOptions, max_length: int | None = None
) -> tuple[ModelLocation, Renderer]:
    location = find_model(model.name, model.revision, model.trust_remote_code)
    context = families.context_length(location.config())
    if max_length is not None and max_length > context:
        raise InputError(f"data.max_length is {max_length}, but {model.name} has a context of {context}. Lower it.")
    processor = load_processor(location, model.processor, model.chat_template)
    renderer = build_renderer(location, processor, options, max_length)
    _check_template_kwargs(model, renderer)
    if (model.train_encoder or model.train_projector) and not renderer.placeholders:
        raise InputError(f"{model.name} takes text only. Remove model.train_encoder and model.train_projector.")
    return location, renderer


def _check_template_kwargs(model: schema.Model, renderer: Renderer) -> None:
    """Jinja ignores a variable that the template never names, and so would hide a typing mistake."""
    words = set(re.findall(r"\w+", str(renderer.template_source or "")))
    for key in model.chat_template_kwargs:
        if key not in words:
            close = nearest(key, words)
            fix = close if close.startswith("Did you mean") else "Remove it."
            raise InputError(f"model.chat_template_kwargs.{key}: the model's chat template does not read this. {fix}")


def open_start(folder: RunFolder, trust_remote_code: bool, name: str | None = None) -> tuple[ModelLocation, Renderer]:
    """Open the model that a run began with, or its copy at `name`. The run may be somebody else's, and has no say in
    `trust_remote_code`."""
    config, origin = folder.config(), folder.record.origin
    model = schema.Model(
        **config.model.model_dump(include={"revision", "processor", "chat_template_kwargs"}),
        name=name or origin["start"],
        chat_template=origin["chat_template"],
        trust_remote_code=trust_remote_code,
    )
    with Pins.of(folder).applied():
        return open_model(model, folder.render_options(config), config.data.max_length)


def original_model(tuned: ModelLocation, revision: str | None, commits: Mapping[str, str]) -> ModelLocation | None:
    """Follow a tuned model back through earlier runs. Return None where one's starting model can no longer be found.

    `revision` is that of the model with which the last run started, and `commits` are that run's.
    """
    location = tuned
    visited = set()
    while location not in visited:
        visited.add(location)
        if location.adapter is not None:
            location = location.without_adapter()
        elif start := provenance.read(location.folder).get("start"):
            with contextlib.suppress(InputError):
                asked_for = revision if location == tuned else None
                found = locate.find(start, asked_for, location.trust_remote_code, commits)
                found.config()
                location = found
    return None if provenance.read(location.folder) else location


def trained_dtype(folder: RunFolder) -> str:
    """Return what the run's `model.dtype` came to."""
    return folder.record.dtype or migrated.dtype(folder)


def load_for_generating(name: str, dtype: Any, device: Any, trust_remote_code: bool) -> tuple[Any, Any]:
    location = find_model(name, trust_remote_code=trust_remote_code)
    if location.reward_head is not None:
        raise InputError(f"{name} is a reward model, which writes nothing. `forktune export` makes it a classifier.")
    settings = settings_of(name)
    saved = step_at(name)
    trained_in = torch.float32 if saved is None else getattr(torch, trained_dtype(saved.folder))
    options = RenderOptions(settings.get("chat_template_kwargs") or {})
    model, renderer = ready_to_generate(location, options, settings.get("quantize"), trained_in)
    dtype = None if dtype == "auto" else getattr(torch, dtype) if isinstance(dtype, str) else dtype
    return model.to(device or default_device(), dtype), renderer.processor
