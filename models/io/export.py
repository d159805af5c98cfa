"""A tuned model as a plain transformers model, with its adapter merged in."""

import shutil
from pathlib import Path

import torch

from forktune.data.rendering.options import RenderOptions
from forktune.models.io.loading import load_merged
from forktune.models.io.locate import ModelLocation
from forktune.models.io.processors import build_renderer, load_processor
from forktune.models.sampling.interface import stop_ids


def export(location: ModelLocation, folder: Path, dtype: str, options: RenderOptions) -> None:
    model = load_merged(location)
    processor = load_processor(location, {})
    # A template that was given for training may end turns with a token at which the base model does not stop.
    end_of_turn = build_renderer(location, processor, options).end_of_turn
    if end_of_turn not in stop_ids(model):
        model.generation_config.eos_token_id = sorted(stop_ids(model, end_of_turn))
    model.to(getattr(torch, dtype)).save_pretrained(folder)
    processor.save_pretrained(folder)
    if location.reward_head is not None:
        shutil.copy(location.reward_head, folder)
