"""A finished run, opened again: its config, and its starting and tuned models ready to score."""

import gc
from typing import Literal

from forktune.data.errors import InputError
from forktune.engine.config import Config
from forktune.engine.runs.folder import RunFolder
from forktune.engine.training.distributed import Cluster
from forktune.engine.training.inputs import open_model
from forktune.engine.training.model_set import Session
from forktune.models.io import locate

Stage = Literal["start", "tuned"]


class FinishedRun:
    def __init__(self, folder: RunFolder, config: Config) -> None:
        self.folder, self.config = folder, config
        self.cluster = Cluster(config.train.shard)
        # The saved processor has the run's template and settings, so both models get the same ids.
        saved = config.model.model_copy(
            update={"name": str(folder.final), "revision": None, "chat_template": None, "processor": {}}
        )
        self.checkpoint, self.encoder = open_model(saved, config.data.max_length)

    def session(self, stage: Stage) -> Session:
        """Load one of the two models. Either way, its reference is the one that the run trained against."""
        gc.collect()  # a model that was loaded before holds on to itself through its hooks
        model = self.config.model
        if stage == "tuned":
            model = model.model_copy(update={"reference": model.reference or model.name})
            config = self.config.model_copy(update={"model": model})
            return Session(config, self.cluster, self.checkpoint, self.encoder, trains=False)
        start = locate.find(model.name, model.revision, model.trust_remote_code)
        session = Session(self.config, self.cluster, start, self.encoder, trains=False)
        if start.fingerprint() != self.folder.read("run.json")["content"]["starting model"]:
            raise InputError(
                f"{model.name} is not the model that {self.folder.path} started from: its files differ. "
                "Give the original with model.name=PATH."
            )
        return session
