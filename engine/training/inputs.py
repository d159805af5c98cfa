"""A run's processor and rows: everything that can be checked before any weights load."""

import time
from dataclasses import dataclass
from typing import Any

import numpy as np

from forktune.data.encoding import Encoder
from forktune.data.errors import InputError
from forktune.data.example import Need
from forktune.data.formats.reader import ReadOptions
from forktune.data.prepared import Rows, prepare
from forktune.data.sources import opening
from forktune.engine.config import Config, schema
from forktune.models import families
from forktune.models.io import locate
from forktune.models.io.locate import Checkpoint


@dataclass(frozen=True)
class Inputs:
    checkpoint: Checkpoint
    encoder: Encoder
    train: Rows
    held_out: Rows | None
    seconds: float  # spent reading and tokenising

    @property
    def held_out_but_trained(self) -> int:
        if self.held_out is None:
            return 0
        return int(np.isin(self.held_out.index["prompt_hash"], self.train.index["prompt_hash"]).sum())

    @property
    def sources(self) -> list[Rows]:
        """One set of rows for each source that was read."""
        separate = self.held_out is not None and self.held_out.folder != self.train.folder
        return [self.train, self.held_out] if self.held_out is not None and separate else [self.train]


def open_model(model: schema.Model, max_length: int | None = None) -> tuple[Checkpoint, Encoder]:
    checkpoint = locate.find(model.name, model.revision, model.trust_remote_code)
    context = families.context_length(checkpoint.config())
    if max_length is not None and max_length > context:
        raise InputError(f"data.max_length is {max_length}, but {model.name} has a context of {context}. Lower it.")
    processor = locate.load_processor(checkpoint, model.processor, model.chat_template)
    encoder = Encoder(processor, max_length or context)
    if (model.train_encoder or model.train_projector) and not encoder.placeholders:
        raise InputError(f"{model.name} takes text only. Remove model.train_encoder and model.train_projector.")
    return checkpoint, encoder


def load_inputs(config: Config, train_data: Any = None, eval_data: Any = None, more_rewards: bool = False) -> Inputs:
    checkpoint, encoder = open_model(config.model, config.data.max_length)
    started, data = time.perf_counter(), config.data
    source = data.train if train_data is None else opening.from_rows(train_data, "train_data")
    train = read_rows(config, encoder, source, more_rewards)
    held_out = None
    if eval_data is not None:
        held_out = read_rows(config, encoder, opening.from_rows(eval_data, "eval_data"), more_rewards)
    elif isinstance(data.eval, float):
        train, held_out = train.split(data.eval, config.seed)
    elif data.eval is not None:
        held_out = read_rows(config, encoder, data.eval, more_rewards)
    wants_media = config.method == "mdpo" or config.model.train_encoder or config.model.train_projector
    if wants_media and not train.index["has_media"].any():
        what = "mdpo" if config.method == "mdpo" else "training the encoder or projector"
        raise InputError(f"No row of {train.report.source} has a picture or clip, which {what} needs.")
    return Inputs(checkpoint, encoder, train, held_out, time.perf_counter() - started)


def held_out_rows(config: Config, encoder: Encoder) -> Rows:
    """Return the rows that a run with this config holds out, reading its training data only if they are among it."""
    data = config.data
    if data.eval is None or (isinstance(data.eval, float) and data.train is None):
        raise InputError("The run's config names no held-out data. Give some with data.eval=FILE.")
    if isinstance(data.eval, float):
        return read_rows(config, encoder, data.train).split(data.eval, config.seed)[1]
    return read_rows(config, encoder, data.eval)


def _opened(source: Any) -> opening.Source:
    if isinstance(source, schema.Templates):
        return opening.from_templates(source.templates, source.classes)
    if isinstance(source, schema.Location):
        return opening.open_source(source.path, source.name, source.split)
    return opening.open_source(source) if isinstance(source, str) else source


def read_rows(config: Config, encoder: Encoder, source: Any, more_rewards: bool = False) -> Rows:
    """Prepare a `Source`, or any value that `data.train` accepts, for the config's method."""
    need: Need = "prompt" if config.samples_responses else "completion" if config.method == "sft" else "pair"
    options = ReadOptions(
        need,
        columns={str(role): column for role, column in config.data.columns.items()},
        prefer_by=config.data.prefer_by,
        media_root=config.data.media_root,
        placeholders=encoder.placeholders,
        use_corrupted=config.method == "mdpo",
        keep_columns=bool(config.rewards) or more_rewards,
        reward_columns=_reward_columns(config),
    )
    reserve = config.rollout.max_new_tokens if config.samples_responses else 1
    return prepare(_opened(source), options, encoder, reserve, skip_bad=config.data.on_bad_row == "skip")


def _reward_columns(config: Config) -> dict[str, bool]:
    columns: dict[str, bool] = {}
    for reward in config.rewards:
        if reward.type == "column":
            columns |= {reward.chosen: True, reward.rejected: True}
        elif reward.type == "match":
            columns[reward.column] = False
        elif reward.type == "clip" and reward.images is not None:
            columns[reward.class_column] = False
    return columns
