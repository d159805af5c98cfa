"""A checkpoint as a plain transformers model, with its adapter merged in."""

import shutil
from pathlib import Path

import torch

from forktune.data.encoding import Encoder
from forktune.models import families
from forktune.models.io.loading import load_merged
from forktune.models.io.locate import Checkpoint, load_processor
from forktune.models.loaded_model import reward_head_file
from forktune.models.sampling.decoding import stop_ids


def export(checkpoint: Checkpoint, folder: Path, dtype: str) -> None:
    model, processor = load_merged(checkpoint), load_processor(checkpoint, {})
    # A template that was given for training may end turns with a token at which the base model does not stop.
    end_of_turn = Encoder(processor, families.context_length(model.config)).end_of_turn
    if end_of_turn not in stop_ids(model):
        model.generation_config.eos_token_id = sorted(stop_ids(model, end_of_turn))
    model.to(getattr(torch, dtype)).save_pretrained(folder)
    processor.save_pretrained(folder)
    if head := reward_head_file(checkpoint):
        shutil.copy(head, folder)
