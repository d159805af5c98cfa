"""From the sources that a config names to prepared rows, and from those to the training and the held-out rows."""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from forktune.data.cache import file_digest
from forktune.data.errors import BadRow, InputError
from forktune.data.example import Need
from forktune.data.formats import templated
from forktune.data.formats.options import DOCUMENT_TOKENS, ReadOptions
from forktune.data.prepared import prepare
from forktune.data.rendering.renderer import Renderer
from forktune.data.row_file import RowFile
from forktune.data.rows import Rows
from forktune.data.sources import mapping, opening
from forktune.data.sources.folders import Use
from forktune.engine.config import Config, RewardSettings, plugins, schema

AnySource = schema.DataSource | schema.Templates | opening.Source
# Those of `data` that a source may have for itself.
_OWN_SETTINGS = ("columns", "prefer_by", "media_root", "prompt", "system", "ignore", "group_by", "max_pixels")
_SETTINGS_THAT_MUST_MATCH = ("prefer_by", "media_root", "max_pixels", "group_by")  # as each of `columns` must


def read_options(
    data: schema.Data, renderer: Renderer, need: Need, rewards: Sequence[RewardSettings] = (), **more: Any
) -> ReadOptions:
    return ReadOptions(
        need,
        **{name: getattr(data, name) for name in (*_OWN_SETTINGS, "train_on", "pairs")},
        video=data.video.sampling,
        placeholders=renderer.placeholders,
        transcribes=renderer.transcribes,
        template=templated.facts_of(renderer),
        reward_columns=columns_of(rewards),
        **more,
    )


def reading_for(
    config: Config, renderer: Renderer, more_rewards: bool = False, has_environment: bool = False
) -> "Reading":
    """`more_rewards` says that a reward which is not in the config may read the rows' columns."""
    spec = config.spec
    options = read_options(
        config.data,
        renderer,
        spec.rows,
        config.rewards,
        use_corrupted=spec.corrupts_media,
        takes_media_pairs=spec.takes_media_pairs,
        keep_columns=bool(config.rewards) or more_rewards or config.teacher is not None,
        teacher_columns=config.teacher and config.teacher.columns,
        has_teacher_prompt=config.teacher is not None and config.teacher.prompt is not None,
        has_environment=has_environment or config.environment is not None,
        last_turn_only=spec.head == "reward",
    )
    uses_documents: list[Use] = ["train", "eval"] if config.method == "sft" else ["eval"]
    return Reading(config.data, renderer, options, () if spec.head == "reward" else uses_documents)


class Reading:
    """One command's reading of its data. Some methods only forward, for `forktune.migration` to override."""

    def __init__(
        self, data: schema.Data, renderer: Renderer, options: ReadOptions, uses_documents: Collection[Use] = ()
    ) -> None:
        self.data = data
        self.uses_documents = () if renderer.transcribes else uses_documents
        self.renderer = renderer
        self.options = options
        self.skips_bad_rows = data.on_bad_row == "skip"
        self._plugins = plugins.Plugins()
        self._mapped: dict[tuple[str, str], opening.Source] = {}

    def rows(
        self, sources: list[AnySource], use: Use | None, eval_rewards: Sequence[RewardSettings] = (), **changes: Any
    ) -> Rows:
        """Prepare each source, with any `changes` to the options, and join their rows."""
        if eval_rewards:
            changes |= {"keep_columns": True, "eval_reward_columns": tuple(columns_of(eval_rewards))}
        if use in self.uses_documents:
            changes |= {"document_tokens": self.data.max_length or DOCUMENT_TOKENS}
        shared_options = dataclasses.replace(self.options, **changes)
        settings = [f"columns.{role}" for role in shared_options.columns]
        settings += [name for name in _SETTINGS_THAT_MUST_MATCH if getattr(shared_options, name)]
        settings += ["video"] if self.data.video != schema.Video() else []
        # For each of those, the complaint of each source that takes it. That is empty where the setting matched a row.
        unmet: dict[str, list[str]] = {setting: [] for setting in settings}
        files: list[RowFile] = []
        for source in sources:
            own: dict[str, Any] = {}
            if isinstance(source, schema.DataSource):
                own = {key: value for key, value in source if key in _OWN_SETTINGS and value is not None}
                own |= {"video": source.video.sampling} if source.video else {}
            opened = self.open(source, use)
            measures_forgetting = opened.is_text and use == "eval"  # `data` says how to read the other rows
            own = ({"columns": {}, "prompt": None} if measures_forgetting else {}) | own
            shared = [setting for setting in settings if setting.partition(".")[0] not in own]
            options = dataclasses.replace(shared_options, **own)
            function = getattr(source, "map", None) or (None if measures_forgetting else self.data.map)
            if function is not None:
                opened = self._map(opened, function, options)
            try:
                file = self.prepare(opened, options, shared)
            except InputError as error:
                if hidden := " and ".join(key for key in own if f"data.{key}" in str(error)):
                    error.args = (f"{error}\nThis source has its own {hidden}, so set that on it, and not under data.",)
                raise
            files.append(file)
            for setting in shared:
                unmet[setting].append(file.report.unmet.get(setting, ""))
        rows = Rows.of(*files)
        if use == "eval" and not rows.with_prompts:  # the settings are for the training rows
            return rows
        for setting, messages in unmet.items():
            if all(messages) and self.must_match(setting, use):
                of_no_source = f"data.{setting} has no effect, as each source has its own. Remove it."
                raise InputError(next(iter(messages), of_no_source))
        return rows

    def must_match(self, setting: str, use: Use | None) -> bool:
        """Held-out rows need not have the training rows' media or groups."""
        return use == "train" or setting.startswith(("columns", "prefer_by"))

    def open(self, source: AnySource, use: Use | None) -> opening.Source:
        if isinstance(source, schema.Templates):
            return opening.from_templates(source.templates, source.classes)
        if isinstance(source, schema.DataSource):
            whole = opening.open_source(source.path, source.name, source.split, use)
            return whole if source.limit is None else whole.first(source.limit)
        return source

    def prepare(self, source: opening.Source, options: ReadOptions, may_be_unmet: Collection[str]) -> RowFile:
        (file,) = prepare(source, options, self.renderer, self.skips_bad_rows, may_be_unmet).files
        return file

    def split(self, rows: Rows, fraction: float, seed: int, trained: np.ndarray) -> tuple[Rows, Rows]:
        return rows.split(fraction, seed, trained)

    def without_trained(self, held_out: Rows, trained: np.ndarray) -> Rows:
        untrained = held_out.where(~held_out.are_among(trained))
        if not len(untrained):
            raise InputError(
                f"Every row of {held_out.name} has a prompt or a media file that is trained on, by this run or by "
                "the one that it starts from, so none is held out. Give other rows, or a fraction such as "
                "data.eval=0.05."
            )
        return untrained

    def content(self, rows: Rows) -> str:
        """Return the digest of the rows that a run stores."""
        return rows.content

    def held_out_by_the_run(
        self, rows: Rows, fraction: float, seed: int, trained: np.ndarray, stored: Any
    ) -> Rows | None:
        """Return the fraction whose digest a run has `stored`, or None if these rows no longer give it."""
        _, held_out = self.split(rows, fraction, seed, trained)
        return held_out if self.content(held_out) == stored else None

    def changed_data_advice(self) -> str:
        return ""

    def _map(self, source: opening.Source, text: str, options: ReadOptions) -> opening.Source:
        if (source.digest, text) not in self._mapped:
            name = plugins.FunctionName.parse(text)
            function = _blamed_on_its_row(self._plugins.function(name), text)
            code = file_digest(name.path)
            self._mapped[source.digest, text] = mapping.mapped(source, function, code, options.known_columns)
        return self._mapped[source.digest, text]


def _blamed_on_its_row(function: Callable[[Any], Any], name: str) -> Callable[[Any], Any]:
    def call(row: Any) -> Any:
        try:
            return function(row)
        except (Exception, SystemExit) as error:  # the user's code may raise anything
            raise BadRow(f"{plugins.failure(f'{name} raised', error)}.") from None

    return call


def columns_of(rewards: Sequence[RewardSettings]) -> dict[str, bool]:
    return {name: is_number for reward in rewards for name, is_number in reward.columns().items()}
