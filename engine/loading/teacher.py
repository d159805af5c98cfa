"""A teacher without its weights: where it is, how it reads a row, and whether it can read them all."""

from typing import NamedTuple

from forktune.data import progress
from forktune.data.errors import BadRow, InputError
from forktune.data.rendering.renderer import Renderer
from forktune.data.rows import Rows
from forktune.engine.config import Config
from forktune.engine.rollouts.teacher_view import TeacherView, too_long
from forktune.engine.store import provenance
from forktune.engine.store.saved_step import find_model
from forktune.models.files.locate import ModelLocation
from forktune.models.io import quantization
from forktune.models.io.processors import build_renderer, load_processor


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
        quantization.check(location.config(), location.base, quantize, config.train.shard)

    if location == start:
        renderer = build_renderer(location, student.processor, student.options)
    else:
        # With tools in the student's template only by `with_tools`, the teacher must read calls in that form too.
        processor = load_processor(location, {}, "with_tools" if model.chat_template == "with_tools" else None)
        if not getattr(processor, "chat_template", None) and model.chat_template is not None:
            processor = load_processor(location, {}, model.chat_template)
        if location.adapter is None and location.base == start.base:
            processor = student.processor
        renderer = build_renderer(location, processor, provenance.options_for_reward(location.folder, student.options))
    return TeacherPlan(location, TeacherView(settings, student, renderer, settings.name or model.name), quantize)


def check_rows(teacher: TeacherPlan, config: Config, start: ModelLocation, *sources: Rows | None) -> None:
    """Refuse now a row that would stop the run later, and rows on which there is nothing to teach or to measure."""
    is_the_student = config.method == "distill" and teacher.location == start and teacher.is_local
    for rows in filter(None, sources):
        if not _reads_more(teacher.view, config, rows) and is_the_student:
            raise InputError(
                f"teacher: it is the starting model and reads just what the student does in {rows.name}, so it has "
                'nothing to teach. Set teacher.name to another model, or give it a hint, as in teacher.prompt="{prompt}'
                ' It is {answer}."'
            )


def _reads_more(view: TeacherView, config: Config, rows: Rows) -> bool:
    """Say whether the teacher reads any row otherwise than the student. Of those with media, only one is decoded."""
    sampled = config.spec.samples_responses
    knows_more = has_decoded = False
    with progress.task("Checking the teacher's prompts"):
        for row in rows:
            try:
                example = view.example(row.example)
            except BadRow as problem:
                raise InputError(f"{row.place}: the teacher cannot read this row: {problem}") from None
            knows_more |= example.messages != row.example.messages or bool(row.example.teacher_media)
            if example.media and has_decoded:
                continue
            has_decoded |= bool(example.media)
            if not sampled:
                view.of_given(row)
                continue
            room = min(config.rollout.max_new_tokens, view.student.room_after(row))
            tokens = len(view.prompt(row).fork.prompt) + room
            if tokens > view.renderer.max_length:
                raise InputError(too_long(row, tokens, view.renderer))
    return knows_more
