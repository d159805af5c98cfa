"""A run's saved step, opened again with its starting and tuned models. A plain model counts as a tuned one."""

import gc
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from forktune.data.errors import InputError
from forktune.data.rendering.options import RenderOptions
from forktune.data.row import Row
from forktune.data.rows import Rows
from forktune.engine.config import Config, RewardSettings, schema
from forktune.engine.distributed.process_group import ProcessGroup
from forktune.engine.distributed.run_models import Models
from forktune.engine.loading import components
from forktune.engine.loading.model_plan import find_reference, plan_model
from forktune.engine.loading.models import Uses, load_models
from forktune.engine.loading.teacher import check_rows, plan_teacher
from forktune.engine.loading.user_code import UserCode
from forktune.engine.rewards import Rewards
from forktune.engine.store.opened_model import open_model
from forktune.engine.store.pins import Pins
from forktune.engine.store.saved_step import SavedStep, find_model
from forktune.models.sampling.interface import Sampler

Stage = Literal["start", "tuned"]


class ModelOrRun:
    def __init__(self, saved: SavedStep | None, config: Config, max_length: int | None) -> None:
        self.folder = saved and saved.folder
        self.config = config
        self.processes = ProcessGroup(config.train.shard, config.train.sequence_parallel)
        self._pins = Pins.of(self.folder)
        if saved is None:
            options = RenderOptions(config.model.chat_template_kwargs)
            self._tuned, self.renderer = open_model(config.model, options, max_length)
            if self._tuned.reward_head is not None and config.spec.head != "reward":
                raise InputError(f"{config.model.name} is a reward model. Download it, and name its folder.")
            return
        # The saved processor has the run's template and settings, so both models get the same ids.
        # Only Whisper's language may be new, where the run's came from its rows.
        language = {key: value for key, value in config.model.processor.items() if key == "language"}
        is_new_template = config.model.chat_template != saved.folder.config().model.chat_template  # as `chat` allows
        tuned = schema.Model(
            name=str(saved.model),
            processor=language,
            chat_template=config.model.chat_template if is_new_template else None,
            trust_remote_code=config.model.trust_remote_code,
        )
        self._tuned, self.renderer = open_model(tuned, saved.folder.render_options(config), max_length)

    def load(
        self,
        stage: Stage,
        rows: Rows | Row,
        with_reference: bool = False,
        rewards: Sequence[RewardSettings] = (),
        with_teacher: bool = False,
    ) -> Models:
        """Load one of the two models to work on `rows`, perhaps with the reference that the run trained against."""
        gc.collect()  # a model that was loaded before holds on to itself through its patches
        model, train, spec = self.config.model, self.config.train, self.config.spec
        with self._pins.applied():
            location = self._tuned
            reference_name: str | None = model.reference or model.name
            if stage == "start":
                location = find_model(model.name, model.revision, model.trust_remote_code)
                reference_name = model.reference
            self._pins.commits |= location.commits
            reference = find_reference(model, location, self.renderer, reference_name) if with_reference else None
            teacher = None
            if with_teacher and self.config.teacher is not None:
                start = find_model(model.name, model.revision, model.trust_remote_code)
                teacher = plan_teacher(self.config, start, self.renderer)
                assert teacher is not None and isinstance(rows, Rows)
                check_rows(teacher, self.config, start, rows.with_prompts)
            plan = plan_model(
                model, location, train.shard, head=spec.head, reference=reference, rewards=rewards, teacher=teacher
            )
            began_in = None if self.folder is None else self.folder.record.dtype
            uses = Uses(spec.head != "reward", spec.samples_responses, began_in=began_in)
            probe = rows.representative() if isinstance(rows, Rows) else rows
            models = load_models(plan, self.renderer, probe, train, self.processes, uses)
        if stage == "start" and self.folder is not None:
            self.folder.check_started_from(location)
        return models

    def rewards(self, models: Models, user_code: UserCode) -> tuple[Rewards, Rewards]:
        with self._pins.applied():
            return components.load_rewards(self.config, models, user_code)

    def sampler(self, models: Models) -> Sampler:
        return components.build_sampler(
            self.config.rollout, models, Path() if self.folder is None else self.folder.path
        )
