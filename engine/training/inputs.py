"""A run's processor and rows: everything that can be checked before any weights load."""

import contextlib
import dataclasses
import re
import time
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from forktune.data.errors import InputError, NoRanking, NoUsableRow, nearest
from forktune.data.formats.columns import lookup
from forktune.data.formats.options import ReadOptions
from forktune.data.log import log
from forktune.data.prepared import prepare
from forktune.data.rendering.options import RenderOptions
from forktune.data.rendering.renderer import Renderer
from forktune.data.row_file import RowFile
from forktune.data.rows import Rows
from forktune.data.sources import opening
from forktune.engine.config import Config, schema
from forktune.engine.config.reward_schema import RewardSettings
from forktune.engine.runs.saved_step import find_model
from forktune.engine.training import label_balance
from forktune.models import families
from forktune.models.io.locate import ModelLocation
from forktune.models.io.processors import build_renderer, load_processor

AnySource = schema.Location | schema.Templates | opening.Source
_OWN_SETTINGS = ("columns", "prefer_by", "media_root")  # those of `data` that a source may have for itself


@dataclass(frozen=True)
class Inputs:
    location: ModelLocation
    renderer: Renderer
    train: Rows
    held_out: Rows | None
    seconds: float  # spent reading and tokenising

    @property
    def held_out_but_trained(self) -> int:
        """The held-out rows whose prompt is also trained on."""
        if self.held_out is None:
            return 0
        return int(np.isin(self.held_out.index["prompt_hash"], self.train.index["prompt_hash"]).sum())

    @property
    def sources(self) -> list[Rows]:
        """One set of rows for each source that was read. Of a source that is split, they are those that train."""
        of_training = list(self.train.by_source().values())
        if self.held_out is None or self.held_out.reports == self.train.reports:
            return of_training
        return of_training + list(self.held_out.by_source().values())

    def description(self, config: Config) -> list[str]:
        """Say what became of each source's rows."""
        return [line for rows in self.sources for line in rows.report.lines()] + self.epoch_description(config)

    def epoch_description(self, config: Config) -> list[str]:
        lines = []
        if len(self.train.files) > 1:
            shares = [f"{len(rows)} of {rows.name}" for rows in self.train.by_source().values()]
            lines.append(f"An epoch has {len(self.train)} rows: {', '.join(shares)}.")
        if config.spec.fits_responses_to_context:
            room = self.renderer.max_length - self.train.index["prompt_tokens"]
            cramped = room[room < config.rollout.max_new_tokens]
            if len(cramped):
                lines.append(
                    f"{len(cramped)} prompt(s) leave fewer than rollout.max_new_tokens={config.rollout.max_new_tokens} "
                    f"of {self.renderer.max_length} tokens, so their responses are cut sooner: after {cramped.min()} "
                    "at the least."
                )
        return lines + label_balance.lines(self.train, config)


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


def load_inputs(
    config: Config,
    train_data: Any = None,
    eval_data: Any = None,
    more_rewards: bool = False,
    options: RenderOptions | None = None,
) -> Inputs:
    """`train_data`, `eval_data` and `more_rewards` stand for what a Python caller passed to `run`.

    `options` are those of a run that is resumed. A new run takes them from its config, and today's date.
    """
    options = options or RenderOptions(config.model.chat_template_kwargs)
    location, renderer = open_model(config.model, options, config.data.max_length)
    started = time.perf_counter()
    data = config.data
    sources: list[AnySource] = (
        _listed(data, "train") if train_data is None else [opening.from_rows(train_data, "train_data")]
    )
    is_split = eval_data is None and isinstance(data.eval, float)
    train = _read_rows(config if is_split else _without_eval_rewards(config), renderer, sources, more_rewards)
    held_out = None
    if eval_data is not None:
        held_out = _read_held_out(config, renderer, [opening.from_rows(eval_data, "eval_data")], more_rewards)
    elif isinstance(data.eval, float):
        train, held_out = _split(config, train, data.eval)
    elif data.eval is not None:
        held_out = _read_held_out(config, renderer, _listed(data, "eval"), more_rewards)
    train = _repeated(train, sources)
    _check_media_are_present(config, train)
    for rows in filter(None, (train, held_out)):
        if config.rollout.server is not None and rows.index["has_media"].any():
            raise InputError(f"rollout.server takes only text, but {rows.name} has pictures or clips. Remove it.")
    return Inputs(location, renderer, train, held_out, time.perf_counter() - started)


def held_out_rows(config: Config, renderer: Renderer) -> Rows:
    """Return the rows that a run with this config holds out, reading its training data only if they are among it."""
    data = config.data
    if data.eval is None or (isinstance(data.eval, float) and data.train is None):
        raise InputError("The run's config names no held-out data. Give some with data.eval=FILE.")
    if isinstance(data.eval, float):
        _, held_out = _split(config, _read_rows(config, renderer, _listed(data, "train")), data.eval)
        return held_out
    sources = _listed(data, "eval")
    single_answers = _single_answers(config, renderer, sources) if config.spec.head == "reward" else None
    if single_answers is None:
        return _read_held_out(config, renderer, sources)
    _check_columns_of_eval_rewards(config, single_answers)
    return single_answers


def _single_answers(config: Config, renderer: Renderer, sources: list[AnySource]) -> Rows | None:
    """A reward model can also score rows of one answer. Return None for any others."""
    if _can_read(config, renderer, sources):
        return None
    with contextlib.suppress(InputError):
        rows = _read_rows(config.updated("data", prefer_by=None), renderer, sources, need="answers")
        if rows.have_answers and not rows.have_pairs:
            return rows
    return None


def _can_read(config: Config, renderer: Renderer, sources: list[AnySource]) -> bool:
    with contextlib.suppress(InputError):
        _read_rows(config, renderer, sources)
        return True
    return False


def prompts_to_sample(config: Config, renderer: Renderer) -> tuple[Rows, Rows | None]:
    """Return those of `data.train` with all that their rows hold, and any fraction of them that is held out."""
    sources = _listed(config.data, "train")
    rows = _read_rows(config, renderer, sources, keep_columns=True, use_corrupted=True)
    held_out = None
    if isinstance(config.data.eval, float):
        rows, held_out = rows.split(config.data.eval, config.seed)
    return _repeated(rows, sources), held_out


def _repeated(rows: Rows, sources: list[AnySource]) -> Rows:
    return rows.repeated([source.repeat if isinstance(source, schema.Location) else 1 for source in sources])


def _without_eval_rewards(config: Config) -> Config:
    return config.model_copy(update={"eval_rewards": []})


def _split(config: Config, rows: Rows, fraction: float) -> tuple[Rows, Rows]:
    train, held_out = rows.split(fraction, config.seed)
    _check_columns_of_eval_rewards(config, held_out)
    return train, held_out


def _read_held_out(config: Config, renderer: Renderer, sources: list[AnySource], more_rewards: bool = False) -> Rows:
    """`eval_rewards` need only prompts, so with them the rows may lack the answers that the method's figures need."""
    try:
        rows = _read_rows(config, renderer, sources, more_rewards)
    except (NoUsableRow, NoRanking) as error:
        if not config.eval_rewards or config.spec.samples_responses:
            raise
        if len(sources) > 1 and any(_can_read(config, renderer, [source]) for source in sources):
            raise InputError(
                f"{error}\nAnother source of data.eval has answers, so all must. Leave this one out, and score it "
                "afterwards with `forktune evaluate`."
            ) from None
        for_prompts = config.model_copy(update={"rewards": []}).updated("data", prefer_by=None)
        rows = _read_rows(for_prompts, renderer, sources, need="prompt")
        log.info(f"{rows.name} has no answers that {config.method} can score, so only eval_rewards measure it.")
    _check_columns_of_eval_rewards(config, rows)
    return rows


def _check_columns_of_eval_rewards(config: Config, held_out: Rows) -> None:
    """This is not done in reading, where it would change which rows are usable, and so which are held out."""
    names = _columns_of(config.eval_rewards)
    for row in held_out if names else ():
        for name in names:
            value = lookup(row.example.columns, name)
            if value is None or (isinstance(value, str) and not value):
                present = ", ".join(f'"{column}"' for column in row.example.columns)
                raise InputError(f'{row.place}: eval_rewards need a value in the column "{name}"; it has {present}.')


def _columns_of(rewards: list[RewardSettings]) -> dict[str, bool]:
    return {name: is_number for reward in rewards for name, is_number in reward.columns().items()}


def _check_media_are_present(config: Config, train: Rows) -> None:
    if config.spec.corrupts_media:
        what = config.method
    elif config.model.train_encoder or config.model.train_projector:
        what = "training the encoder or projector"
    else:
        return
    if not train.index["has_media"].any():
        raise InputError(f"No row of {train.name} has a picture or clip, which {what} needs.")


def _listed(data: schema.Data, split: Literal["train", "eval"]) -> list[AnySource]:
    return list(data.sources(split).values())


def _read_rows(
    config: Config, renderer: Renderer, sources: list[AnySource], more_rewards: bool = False, **changes: Any
) -> Rows:
    """Prepare each source for the config's method, with any `changes` to its `ReadOptions`, and join their rows."""
    shared_options = dataclasses.replace(_read_options(config, renderer, more_rewards), **changes)
    needs_room = config.spec.samples_responses and not config.spec.fits_responses_to_context
    reserve = config.rollout.max_new_tokens if needs_room else 1
    files: list[RowFile] = []
    settings = [f"columns.{role}" for role in config.data.columns] + (["prefer_by"] if config.data.prefer_by else [])
    # For each of those, the complaint of each source that takes it. That is empty where the setting matched a row.
    unmet: dict[str, list[str]] = {setting: [] for setting in settings}
    for source in sources:
        own = {}
        if isinstance(source, schema.Location):
            own = {key: value for key, value in source if key in _OWN_SETTINGS and value is not None}
        shared = [setting for setting in settings if setting.partition(".")[0] not in own]
        options = dataclasses.replace(shared_options, **own)
        skip_bad = config.data.on_bad_row == "skip"
        rows = prepare(_opened(source), options, renderer, reserve, skip_bad, may_be_unmet=shared)
        files += rows.files
        for setting in shared:
            unmet[setting].append(rows.report.unmet.get(setting, ""))
    for setting, messages in unmet.items():
        if all(messages):
            raise InputError(
                next(iter(messages), f"data.{setting} has no effect, as each source has its own. Remove it.")
            )
    return Rows.of(*files)


def _read_options(config: Config, renderer: Renderer, more_rewards: bool) -> ReadOptions:
    return ReadOptions(
        config.spec.rows,
        columns={str(role): column for role, column in config.data.columns.items()},
        prefer_by=config.data.prefer_by,
        media_root=config.data.media_root,
        placeholders=renderer.placeholders,
        use_corrupted=config.spec.corrupts_media,
        keep_columns=bool(config.all_rewards) or more_rewards,
        reward_columns=_columns_of(config.rewards),
        held_out_columns=tuple(_columns_of(config.eval_rewards)),
        train_on=config.data.train_on,
        pairs=config.data.pairs,
        last_turn_only=config.spec.head == "reward",
        first_release=getattr(renderer.options.writer, "ignores_template", False),
    )


def _opened(source: AnySource) -> opening.Source:
    if isinstance(source, schema.Templates):
        return opening.from_templates(source.templates, source.classes)
    if isinstance(source, schema.Location):
        whole = opening.open_source(source.path, source.name, source.split)
        return whole if source.limit is None else whole.first(source.limit)
    return source
