"""A teacher without its weights: where it is, how it reads a row, and whether it can read them all."""

from typing import Any, NamedTuple

from forktune.data import progress
from forktune.data.errors import BadRow, InputError
from forktune.data.rendering.renderer import Renderer
from forktune.data.row import Row
from forktune.data.rows import Rows
from forktune.engine.config import Config
from forktune.engine.rollouts.teacher_view import TeacherView, too_long
from forktune.engine.store import provenance
from forktune.engine.store.saved_step import find_model
from forktune.models import families
from forktune.models.files.locate import ModelLocation
from forktune.models.io import quantization
from forktune.models.io.processors import build_renderer, load_processor, set_chat_template


class TeacherPlan(NamedTuple):
    location: ModelLocation
    view: TeacherView
    quantize: str | None

    @property
    def is_local(self) -> bool:
        return self.view.settings.server is None


def plan_teacher(config: Config, start: ModelLocation, student: Renderer) -> TeacherPlan | None:
    """`start` is the run's starting model."""
    settings, model = config.teacher, config.model
    if settings is None:
        return None
    location = start
    if settings.name is not None:
        revisions = {start.base: start.revision, model.name: model.revision}
        location = find_model(settings.name, revisions.get(settings.name), model.trust_remote_code)
    if location.reward_head is not None:
        raise InputError(f"teacher.name: {settings.name} is a reward model, which writes nothing. Name a chat model.")
    quantize = settings.quantize or model.quantize
    if settings.server is None:
        quantization.check(location.config(), location.base, quantize, bool(config.train.shard))

    options = student.options if location == start else provenance.options_for_reward(location.folder, student.options)
    has_students_processor = location == start or (location.adapter is None and location.base == start.base)
    processor = student.processor if has_students_processor else _own_processor(location, student, model.chat_template)
    renderer = build_renderer(location, processor, options)
    return TeacherPlan(location, TeacherView(settings, student, renderer, settings.name or model.name), quantize)


def _own_processor(location: ModelLocation, student: Renderer, students_template: str | None) -> Any:
    """With tools in the student's template only by `with_tools`, the teacher must read calls in that form too."""
    is_whisper = student.transcribes and families.transcribes(location.config())
    task = {name: getattr(student.tokenizer, name) for name in ("language", "task")} if is_whisper else {}
    processor = load_processor(location, task)
    if students_template == "with_tools" or (students_template and not getattr(processor, "chat_template", None)):
        set_chat_template(processor, students_template)
    return processor


def check_rows(teacher: TeacherPlan, config: Config, start: ModelLocation, *sources: Rows | None) -> None:
    """Refuse now a row that would stop the run later, and rows on which there is nothing to teach or to measure."""
    is_the_student = config.method == "distill" and teacher.location == start and teacher.is_local
    for rows in filter(None, sources):
        _check_can_read(teacher.view, config, rows)
        if is_the_student and not any(_reads_more(teacher.view, row) for row in rows):
            raise InputError(
                f"teacher: it is the starting model and reads just what the student does in {rows.name}, so it has "
                'nothing to teach. Set teacher.name to another model, or give it a hint, as in teacher.prompt="{prompt}'
                ' It is {answer}."'
            )


def _reads_more(view: TeacherView, row: Row) -> bool:
    return bool(row.example.teacher_media) or view.example(row.example).messages != row.example.messages


def _check_can_read(view: TeacherView, config: Config, rows: Rows) -> None:
    """Of the rows whose media it reads, only one is decoded."""
    has_decoded = False
    with progress.task("Checking the teacher's prompts"):
        for row in rows:
            try:
                has_media = bool(view.example(row.example).media)
            except BadRow as problem:
                raise InputError(f"{row.place}: the teacher cannot read this row: {problem}") from None
            if not (has_media and has_decoded):
                _check_fits(view, config, row)
            has_decoded |= has_media


def _check_fits(view: TeacherView, config: Config, row: Row) -> None:
    if not config.spec.samples_responses:
        view.of_given(row)
        return
    tokens = len(view.prompt(row).fork.prompt) + min(config.rollout.max_new_tokens, view.student.room_after(row))
    if tokens > view.renderer.max_length:
        raise InputError(too_long(row, tokens, view.renderer))
