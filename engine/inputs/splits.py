"""A run's processor and rows: everything that can be checked before any weights load."""

import contextlib
import dataclasses
import time
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from forktune.data.column_names import lookup
from forktune.data.errors import InputError, NoRanking, NoUsableRow
from forktune.data.log import log
from forktune.data.rendering.renderer import Renderer
from forktune.data.row import Row
from forktune.data.rows import Rows
from forktune.data.sources import opening
from forktune.data.storage import digest
from forktune.engine.config import Config, SampleConfig, schema
from forktune.engine.inputs import label_balance, trained_rows
from forktune.engine.inputs.reading import AnySource, Reading, columns_of, read_options, reading_for
from forktune.engine.store import provenance
from forktune.engine.store.folder import HELD_OUT_DATA, RunFolder
from forktune.engine.store.opened_model import open_model
from forktune.engine.store.pins import Pins
from forktune.migration import records
from forktune.migration import rows as migrated
from forktune.models.files.locate import ModelLocation


@dataclass(frozen=True)
class Inputs:
    location: ModelLocation
    reading: Reading
    rendering: dict[str, Any]  # as run.json holds it
    train: Rows
    held_out: Rows | None
    trained: np.ndarray  # the keys of the training rows, and of those of the runs before
    seconds: float  # spent reading and tokenising

    @property
    def renderer(self) -> Renderer:
        return self.reading.renderer

    @property
    def held_out_prompts(self) -> Rows | None:
        """The held-out rows that are no documents."""
        return (self.held_out and self.held_out.with_prompts) or None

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
        if self.held_out is not None and self.held_out.reports != self.train.reports:
            lines += left_out_lines(self.held_out)
        if config.spec.samples_responses:
            room = self.renderer.max_length - self.train.index["prompt_tokens"]
            cramped = room[room < config.rollout.max_new_tokens]
            if len(cramped):
                lines.append(
                    f"{len(cramped)} prompt(s) leave fewer than rollout.max_new_tokens={config.rollout.max_new_tokens} "
                    f"of {self.renderer.max_length} tokens, so their responses are cut sooner: after {cramped.min()} "
                    "at the least."
                )
        return lines + (label_balance.lines(self.train, config.loss) if config.spec.rows == "labelled" else [])


def left_out_lines(held_out: Rows) -> list[str]:
    count = sum(len(file.index) for file in held_out.files) - len(held_out)
    line = f"{count} row(s) of {held_out.name} are left out of the metrics, as their prompt or media is trained on."
    return [line] if count else []


def load_inputs(
    config: Config,
    train_data: Any = None,
    eval_data: Any = None,
    more_rewards: bool = False,
    resumed: RunFolder | None = None,
    has_environment: bool = False,
) -> Inputs:
    """A Python caller may have passed the rows, more rewards and an environment to `run`."""
    rendering = records.rendering_to_resume(resumed.record.rendering) if resumed else None
    rendering = rendering or provenance.new_rendering()
    options = provenance.render_options(rendering, config.model.chat_template_kwargs)
    with Pins.of(resumed).applied():
        location, renderer = open_model(config.model, options, config.data.max_length)
    reading = reading_for(config, renderer, more_rewards, has_environment)
    if resumed:
        reading = migrated.reading_to_resume(resumed, reading)

    started = time.perf_counter()
    data = config.data
    sources = listed(data, "train", train_data)
    is_split = eval_data is None and isinstance(data.eval, float)
    train = reading.rows(sources, "train", config.eval_rewards if is_split else ())
    held_out = None
    trained = _trained_before(config, resumed)
    if eval_data is None and isinstance(data.eval, float):
        train, held_out = reading.split(train, data.eval, config.seed, trained)
        check_columns_of_eval_rewards(config, held_out)
    trained = np.union1d(trained, train.keys().hashes)
    if held_out is None and (eval_data is not None or data.eval is not None):
        held_out = reading.without_trained(_read_held_out(config, reading, listed(data, "eval", eval_data)), trained)

    if config.eval_rewards and held_out is not None and not held_out.with_prompts:
        raise InputError(f"eval_rewards: the held-out rows of {held_out.name} are documents, with no prompt to answer.")
    if data.prompt is not None and not any(rows and rows.with_prompts for rows in (train, held_out)):
        raise InputError(
            f"data.prompt has no effect, as the rows of {train.name} are documents. Remove it, or make their text the "
            "answer with data.columns.completion=text."
        )
    train = _repeated(train, sources)
    return Inputs(location, reading, rendering, train, held_out, trained, time.perf_counter() - started)


def _trained_before(config: Config, resumed: RunFolder | None) -> np.ndarray:
    """A run that goes on has its own record, which stays the same whatever has become of the run before it."""
    if resumed is not None and (resumed.path / trained_rows.FILE).exists():
        return trained_rows.of_run(resumed)
    return trained_rows.of_model(config.model.name)


def rows_to_evaluate(
    folder: RunFolder, config: Config, renderer: Renderer, include_trained: bool = False
) -> tuple[Rows, int]:
    """Return the rows of `data.eval` for a stored run's model, and how many of them it was trained on."""
    data = config.data
    if data.eval is None or (isinstance(data.eval, float) and data.train is None):
        raise InputError("The run's config names no held-out data. Give some with data.eval=FILE.")
    reading = migrated.reading_to_evaluate(folder, reading_for(config, renderer))
    trained = trained_rows.of_run(folder)
    if isinstance(data.eval, float):
        if include_trained:
            raise InputError("--include-trained needs the rows to score. Give them with data.eval=FILE.")
        rows = _held_out_fraction(folder, config, reading, data.eval, trained)
        check_columns_of_eval_rewards(config, rows)
        return rows, 0

    sources = listed(data, "eval")
    rows = _single_answers(config, reading, sources) or _read_held_out(config, reading, sources)
    if include_trained:
        return rows, int(rows.are_among(trained).sum())
    try:
        return reading.without_trained(rows, trained), 0
    except InputError:
        raise InputError(
            f"Every row of {rows.name} has a prompt or a media file that the run was trained on, so none is held "
            "out. Give other rows, or add --include-trained to score these without a verdict."
        ) from None


def _held_out_fraction(
    folder: RunFolder, config: Config, reading: Reading, fraction: float, trained: np.ndarray
) -> Rows:
    # The digest has the rows' other columns only if some reward was to read them.
    as_trained = folder.config().eval_rewards
    sources = listed(config.data, "train")
    rows = reading.rows(sources, "train", as_trained)
    held_out = reading.held_out_by_the_run(rows, fraction, config.seed, trained, folder.record.content[HELD_OUT_DATA])
    if held_out is None:
        raise InputError(
            "These data, seed and settings do not give the rows that the run held out, so it may have trained on them. "
            "Undo the change, or give other data with data.eval=FILE."
        )
    if as_trained == config.eval_rewards:
        return held_out
    return Rows(reading.rows(sources, "train", config.eval_rewards).files, held_out.index)


def _single_answers(config: Config, reading: Reading, sources: list[AnySource]) -> Rows | None:
    """A reward model can also score rows of one answer. Return None for any others."""
    if config.spec.head != "reward" or _can_read(config, reading, sources):
        return None
    try:
        rows = reading.rows(sources, "eval", config.eval_rewards, need="answers", prefer_by=None)
    except InputError:
        return None
    if not rows.have_answers or rows.have_pairs:
        return None
    check_columns_of_eval_rewards(config, rows)
    return rows


def _can_read(config: Config, reading: Reading, sources: list[AnySource]) -> bool:
    with contextlib.suppress(InputError):
        reading.rows(sources, "eval", config.eval_rewards)
        return True
    return False


def prompts_to_sample(config: SampleConfig, renderer: Renderer) -> tuple[Rows, Rows | None]:
    """Return those of `data.train` with all that their rows hold, and any fraction of them that is held out."""
    sources = listed(config.data, "train")
    options = read_options(config.data, renderer, "prompt", config.rewards, keep_columns=True, use_corrupted=True)
    options = dataclasses.replace(options, has_environment=config.environment is not None)
    rows = Reading(config.data, renderer, options).rows(sources, "train")
    held_out = None
    if isinstance(config.data.eval, float):
        rows, held_out = rows.split(config.data.eval, config.seed, trained_rows.of_model(config.model.name))
    return _repeated(rows, sources), held_out


def _repeated(rows: Rows, sources: list[AnySource]) -> Rows:
    return rows.repeated([source.repeat if isinstance(source, schema.DataSource) else 1 for source in sources])


def _read_held_out(config: Config, reading: Reading, sources: list[AnySource]) -> Rows:
    """`eval_rewards` need only prompts, so with them the rows may lack the answers that the method's metrics need."""
    try:
        rows = reading.rows(sources, "eval", config.eval_rewards)
    except (NoUsableRow, NoRanking) as error:
        if not config.eval_rewards or config.spec.samples_responses:
            raise
        if len(sources) > 1 and any(_can_read(config, reading, [source]) for source in sources):
            raise InputError(
                f"{error}\nAnother source of data.eval has answers, so all must. Leave this one out, and score it "
                "afterwards with `forktune evaluate`."
            ) from None
        as_prompts: dict[str, Any] = {"need": "prompt", "prefer_by": None, "reward_columns": {}}
        rows = reading.rows(sources, "eval", config.eval_rewards, **as_prompts)
        log.info(f"{rows.name} has no answers that {config.method} can score, so only eval_rewards measure it.")
    check_columns_of_eval_rewards(config, rows)
    return rows


def check_columns_of_eval_rewards(config: Config, held_out: Rows) -> None:
    """This is not done in reading, where it would change which rows are usable, and so which are held out."""
    names = columns_of(config.eval_rewards)
    for row in held_out.with_prompts if names else ():
        for name in names:
            value = lookup(row.example.columns, name)
            if value is None or (isinstance(value, str) and not value):
                present = ", ".join(f'"{column}"' for column in row.example.columns)
                raise InputError(f'{row.place}: eval_rewards need a value in the column "{name}"; it has {present}.')


def check_media_are_present(config: Config, train: Rows) -> None:
    if config.spec.corrupts_media:
        what = config.method
    elif config.model.train_encoder or config.model.train_projector:
        what = "training the encoder or projector"
    else:
        return
    if not train.index["has_media"].any():
        raise InputError(f"No row of {train.name} has an image, audio clip or video, which {what} needs.")


def listed(data: schema.Data, split: Literal["train", "eval"], rows: Any = None) -> list[AnySource]:
    """`rows` are those that a Python caller gave in place of the config's sources."""
    return list(data.sources(split).values()) if rows is None else [opening.from_rows(rows, f"{split}_data")]


def question_of(config: Config, renderer: Renderer, row: Row, prompt_hash: int) -> tuple[Row, str]:
    """Return the row as it is asked, and the "prompt_id" of its records."""
    asked = renderer.last_question(row) if config.eval_rewards else row
    return asked, f"{prompt_hash:x}" if asked is row else digest(asked.prompt_ids, asked.example.media_digests)
