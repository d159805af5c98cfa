"""A run's saved step, opened again: its config, and its starting and tuned models ready to score."""

import gc
from typing import Literal

from forktune.data.errors import InputError
from forktune.data.log import log
from forktune.data.rows import Rows
from forktune.engine.config import Config
from forktune.engine.distributed.process_group import Cluster
from forktune.engine.loading.models import ModelSet, load_models
from forktune.engine.loading.user_code import UserCode
from forktune.engine.store.folder import STARTING_MODEL
from forktune.engine.store.opened_model import open_model
from forktune.engine.store.pins import Pins
from forktune.engine.store.saved_step import SavedStep, find_model
from forktune.models.options import Optimizations

Stage = Literal["start", "tuned"]


class FinishedRun:
    def __init__(self, saved: SavedStep, config: Config) -> None:
        self.folder = saved.folder
        self.config = config
        self.cluster = Cluster(config.train.shard)
        # The saved processor has the run's template and settings, so both models get the same ids.
        as_saved = config.updated("model", name=str(saved.model), revision=None, chat_template=None, processor={})
        options = saved.folder.render_options(config)
        self.tuned_location, self.renderer = open_model(as_saved.model, options, config.data.max_length)

    def load(self, stage: Stage, rows: Rows, user_code: UserCode | None = None) -> ModelSet:
        """Load one of the two models, to work on `rows`.

        With `user_code`, it comes with all the run's rewards, and with the reference that the run trained against.
        """
        gc.collect()  # a model that was loaded before holds on to itself through its patches
        config = self.config
        model = config.model
        pins = Pins.of(self.folder)
        if stage == "tuned":
            location = self.tuned_location
            config = config.updated("model", reference=model.reference or model.name)
        else:
            with pins.applied():
                location = find_model(model.name, model.revision, model.trust_remote_code)
        models = load_models(
            config,
            self.cluster,
            location,
            self.renderer,
            rows.representative(),
            user_code or UserCode(),
            "generate" if user_code is None else "evaluate",
            Optimizations(),
            pins=pins,
        )
        if stage == "start" and not location.has_fingerprint(self.folder.content()[STARTING_MODEL]):
            raise InputError(
                f"{model.name} is not the model that {self.folder.path} started from: its files differ. "
                "Give the original with model.name=PATH."
            )
        if stage == "start":
            changed = models.dependencies.changed_since(self.folder.content())
            if changed:
                log.warning(f"Not as they were in the run, so its own figures may differ: {', '.join(changed)}.")
        return models
