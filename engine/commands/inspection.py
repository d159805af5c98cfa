"""What `check` does: it shows a run's data and memory, and refuses what `train` would, without loading weights."""

import itertools
import math
import os

import numpy as np
import torch
from rich.text import Text

from forktune.data.errors import InputError
from forktune.data.example import Example, text_message
from forktune.data.fork import Answer
from forktune.data.log import log, printable, terminal
from forktune.data.rendering.renderer import Renderer
from forktune.data.row import Row
from forktune.data.rows import Rows
from forktune.engine.config import Config
from forktune.engine.config.reward_schema import ENVIRONMENT_LABEL
from forktune.engine.console import print_table
from forktune.engine.distributed.micro_batches import WEIGHTS_ADVICE
from forktune.engine.distributed.process_group import ProcessGroup
from forktune.engine.evaluation.expected import metric_names
from forktune.engine.inputs import choosing_rows
from forktune.engine.inputs.reading import reading_for
from forktune.engine.inputs.splits import Inputs, listed
from forktune.engine.loading import memory, model_plan
from forktune.engine.loading.model_plan import ModelPlan
from forktune.engine.loading.user_code import UserCode
from forktune.engine.metrics.definitions import as_choice
from forktune.engine.rewards import build_rewards, clip, iou
from forktune.engine.rewards.base import RewardContext
from forktune.engine.rollouts.environments import EnvironmentKind, Harness
from forktune.engine.rollouts.episode import EpisodeRules
from forktune.engine.rollouts.rehearsal import rehearse
from forktune.engine.rollouts.teacher_view import TeacherView
from forktune.engine.rollouts.trajectory import Group
from forktune.engine.store.best_step import BestStep
from forktune.engine.store.folder import RunFolder
from forktune.engine.store.pins import Pins
from forktune.engine.store.saved_step import find_model
from forktune.engine.trainer import resume, schedule
from forktune.engine.trainer.start import Start, check_ranks
from forktune.models import families
from forktune.models.build import dry_build
from forktune.models.io import quantization
from forktune.models.io.processors import build_renderer
from forktune.models.options import Runtime, Trainable

_PERCENTILES = (50, 90, 99, 100)
_SHOWN_SKIPS = 5
_LONGEST_SHOWN_RUN = 3
_NO_LIMIT = 2**40  # tokens
_BROKEN_ADVICE = "It must take whatever the model writes, and may answer nonsense with a message or a low reward."
_LARGEST_GPU_BYTES = 288 * 2**30


def inspect_run(config: Config, devices: int | None, turns: list[str] | None = None) -> None:
    start = Start(config)
    folder, processes = start.folder, start.processes
    check_can_write(folder)
    if devices is not None or config.train.sequence_parallel > 1:
        devices = devices or config.train.sequence_parallel
        check_ranks(config.train, devices)
    user_code = start.check_and_load_code()
    if turns and user_code.harness is None:
        raise InputError("--turn: this config plays no episodes, as it has neither tools nor an environment.")
    check_models_exist(config)
    inputs, _ = start.read_inputs(user_code)

    for rows in inputs.sources:
        _show_source(rows)
    for line in inputs.epoch_description(config):
        _say(line)
    _show_lengths(config, _uncut(config, inputs), families.context_length(inputs.location.config()))
    if inputs.held_out is not None:
        _say(f"{len(inputs.held_out)} rows are held out.")
    if user_code.harness is None:
        shown = _row_to_show(inputs.train)
        _show_example(config, shown, inputs.renderer)
    else:
        shown = _show_episodes(user_code.harness, inputs.train, inputs.renderer, turns)
    with Pins.of(folder).applied():
        plan = start.plan(inputs, user_code)
    if plan.teacher is not None:
        _show_teacher(plan.teacher.view, shown)
    _say("", *model_plan.description(plan, float(config.train.learning_rate)))
    _show_memory(config, plan, inputs, devices, processes)
    check_can_start(config, folder, processes, inputs, user_code)


def _say(*lines: str) -> None:
    print(printable("\n".join(lines)))


def _show_source(rows: Rows) -> None:
    report = rows.report
    columns = ", ".join(name if name == role else f"{name} (as {role})" for name, role in report.columns.items())
    _say(*report.lines(), f"  format: {'; '.join(report.formats)}", f"  columns used: {columns}")
    for skip in itertools.islice(rows.skipped(), _SHOWN_SKIPS):
        _say(f"  skipped {skip['place']}: {skip['detail']}")


def _uncut(config: Config, inputs: Inputs) -> Rows:
    """Return the training rows at their own lengths. Training never needs those, so they are read again only here."""
    reports = inputs.train.reports
    if not any(report.needed_length or any("cut at" in note for note in report.notes) for report in reports):
        return inputs.train
    renderer = build_renderer(inputs.location, inputs.renderer.processor, inputs.renderer.options, _NO_LIMIT)
    reading = reading_for(config, renderer)
    reading.skips_bad_rows = True  # a row may be malformed only in a part that was cut
    return reading.rows(listed(config.data, "train"), "train")


def _show_lengths(config: Config, rows: Rows, context: int) -> None:
    index = rows.index
    longest = index["longest_tokens"] + memory.most_sampled_tokens(config, rows, _NO_LIMIT, config.has_episodes)
    parts = {"prompt": index["prompt_tokens"]}
    if config.spec.rows in ("completion", "labelled"):
        parts["completion"] = index["chosen_tokens"]
    elif config.spec.rows == "pair":
        parts |= {"chosen": index["chosen_tokens"], "rejected": index["rejected_tokens"]}
    parts["prompt + longest answer"] = longest
    table = [[name, *np.percentile(part, _PERCENTILES, method="higher")] for name, part in parts.items()]
    print_table(("tokens, uncut", "median", "90%", "99%", "longest"), table)

    if config.has_episodes:
        _say("An episode's tools and observations add to these, so leave room for them in data.max_length.")
        return
    rounded_up = 64 * math.ceil(np.percentile(longest, 99, method="higher") / 64)
    suggestion = min(rounded_up, int(longest.max()), context)
    _say(
        f"Suggested data.max_length: {suggestion}, which holds {np.mean(longest <= suggestion):.1%} of the rows whole."
    )
    if config.spec.rows == "pair":
        longer = np.mean(parts["chosen"] > parts["rejected"])
        shorter = np.mean(parts["chosen"] < parts["rejected"])
        _say(f"The chosen answer is the longer in {longer:.0%} of pairs, the shorter in {shorter:.0%}.")


def _row_to_show(rows: Rows) -> Row:
    """Return the first row with several scored turns, where there is one."""
    has_several = rows.index["scored_turns"] > 1
    return rows[int(has_several.argmax())] if has_several.any() else rows.representative()


def _show_example(config: Config, row: Row, renderer: Renderer) -> None:
    _say("", f"{row.place}, with its scored tokens in ⟦ ⟧:")
    names = _candidate_names(row.example)
    for fork in row.forks:
        _say(_written(fork.prompt, renderer))
        for answer, shared in zip(fork.answers, fork.shared_starts, strict=True):
            label = f"{names[answer.candidate]}, {answer.scored_count} tokens: "
            if shared.length:
                label += f"(after {shared.length} tokens as above) "
            terminal().print(Text.assemble(label, *_spans(answer, shared.length, renderer)), soft_wrap=True)
    if config.spec.samples_responses:
        _say(f"⟦up to {min(config.rollout.max_new_tokens, renderer.room_after(row))} sampled tokens⟧")


def _show_teacher(view: TeacherView, row: Row) -> None:
    fork = view.of_given(row).fork if row.example.candidates else view.prompt(row).fork
    ids = fork.prompt + (fork.answers[-1].ids if fork.answers else [])
    _say("", f"For {row.place}, the teacher reads:", _written(ids, view.renderer))
    if unshared := len(view.vocabulary.only_students):
        _say(f"{unshared} of the student's tokens are not the teacher's, so are never sampled or part of the loss.")


def _show_episodes(harness: Harness, rows: Rows, renderer: Renderer, turns: list[str] | None) -> Row:
    """Play one in each kind of environment. Return the last one's row, as its reset left it."""
    messages = [text_message("assistant", turn) for turn in turns] if turns else None
    first_rows: dict[EnvironmentKind, Row] = {}
    for row in rows:
        first_rows.setdefault(harness.kind_for(row), row)
    for row in first_rows.values():
        played = rehearse(EpisodeRules(harness, renderer), row, messages)
        if played.failure is not None:
            raise InputError(f"{row.place}: the environment failed: {played.failure}. {_BROKEN_ADVICE}")
        _say("", f"{row.place}, played with {'your' if turns else 'made-up'} turns. Its trained tokens are in ⟦ ⟧:")
        fork = Group([played]).fork
        _say(_written(fork.prompt, renderer))
        for answer, shared in zip(fork.answers, fork.shared_starts, strict=True):
            label = "" if answer is fork.answers[0] else f"(with history rewritten after {shared.length} tokens) "
            terminal().print(Text.assemble(label, *_spans(answer, shared.length, renderer)), soft_wrap=True)
        assert played.episode is not None
        _say(*(f"A made-up call gave: {error}" for error in played.episode.tool_errors))
        if harness.gives_rewards:
            reward = played.rewards_by([ENVIRONMENT_LABEL])[ENVIRONMENT_LABEL]
            _say(f"The environment's reward for it is {reward}.")
        if len(played.turns) == 1 and not turns:
            _say(
                "It ended after one turn, so no observation was checked. To go further, give each turn as --turn TEXT."
            )
    return played.prompt.row


def _candidate_names(example: Example) -> list[str]:
    if example.labels is not None:
        return ["good" if is_good else "bad" for is_good in example.labels]
    if example.ranked_pairs is not None:
        wins = [sum(better == candidate for better, _ in example.pairs) for candidate in range(len(example.candidates))]
        return [f"better than {count}" for count in wins]
    return ["chosen", "rejected"] if example.pairs else ["text" if example.is_document else "completion"]


def _spans(answer: Answer, start: int, renderer: Renderer) -> list[Text]:
    """Return the answer's tokens from `start` on, as runs of context and of scored tokens."""
    flags = answer.loss_mask or [True] * len(answer)
    spans = []
    for is_scored, positions in itertools.groupby(range(start, len(answer)), key=lambda position: flags[position]):
        text = _written([answer.ids[position] for position in positions], renderer)
        spans.append(Text(f"⟦{text}⟧", style="reverse") if is_scored else Text(text))
    return spans


def _written(ids: list[int], renderer: Renderer) -> str:
    """Decode, with a long run of one token, as media placeholders make, shortened to a count."""
    pieces = []
    pending: list[int] = []
    for token, run in itertools.groupby(ids):
        count = len(list(run))
        if count > _LONGEST_SHOWN_RUN:
            pieces.append(f"{renderer.text([*pending, token], special=True)}×{count}")
            pending = []
        else:
            pending += [token] * count
    return printable("".join(pieces) + renderer.text(pending, special=True))


def _show_memory(config: Config, plan: ModelPlan, inputs: Inputs, devices: int | None, processes: ProcessGroup) -> None:
    on_gpu = devices is not None or torch.cuda.is_available()
    half = config.model.dtype_or("bfloat16" if on_gpu else "float32") != "float32"
    longest = memory.longest_fork(config, inputs.train, inputs.renderer.max_length, config.has_episodes)
    row = inputs.train.representative()
    rows = memory.RowSizes(longest, row.tokens, inputs.renderer.prompt_fork(row).media)
    needs = memory.estimate(plan, config.train, devices or 1, 2 if half else 4, rows)
    # No pass is larger than a step, in which a row has its samples, or each side of a pair a copy of the prompt.
    copies = config.rollout.samples_per_prompt if config.spec.samples_responses else 2
    in_a_step = config.train.batch_size * longest * copies
    budget = needs.ranks_per_row * memory.token_budget(config.train, needs, free_bytes=0, on_gpu=on_gpu)
    tokens = max(longest, min(in_a_step, budget))
    parts = {
        "weights": needs.weights,
        "gradients and optimizer": needs.training + needs.casts,
        "reference" + (" and teacher" if plan.local_teacher else ""): needs.reference,
        "reward models": needs.rewards,
        f"activations for {tokens} tokens": needs.per_token * tokens,
        "working space": memory.WORKING_BYTES,
    }
    where = f"each of {devices or 1} GPU(s)" if on_gpu else "the CPU"
    parts["total"] = sum(parts.values())
    print_table(
        (f"estimated memory on {where}", "GiB"), [(name, f"{size / 2**30:.1f}") for name, size in parts.items()]
    )
    if devices is not None:  # they may be on another machine
        room, room_is = _LARGEST_GPU_BYTES, "that the largest GPUs have"
    else:
        room, room_is = memory.least_free_bytes(processes), "that is free"
        memory.compare(needs, longest, room, processes)  # as `train` does
        if needs.held > room:
            return
    if parts["total"] > room:
        advice = WEIGHTS_ADVICE
        if needs.fixed < room:
            advice = memory.LONG_ROW_ADVICE
        if needs.fixed + longest * needs.per_token < room:
            advice = "Lower train.micro_batch_tokens, which does not change the result."
        log.warning(f"The estimate is more than the {room / 2**30:.1f} GiB {room_is}. {advice}")


def check_can_write(folder: RunFolder) -> None:
    existing = next(path for path in (folder.path, *folder.path.absolute().parents) if path.exists())
    if not existing.is_dir():
        raise InputError(f"output_dir: {existing} is a file. Name a folder.")
    if not os.access(existing, os.W_OK):
        raise InputError(f"output_dir: you may not write to {existing}. Name another folder.")


def check_models_exist(config: Config) -> None:
    names = [config.model.reference, *(name for reward in config.all_rewards.values() for name in reward.models())]
    for name in filter(None, names):
        location = find_model(name, trust_remote_code=config.model.trust_remote_code)
        quantization.check(location.config(), name)
        if location.adapter is not None:
            dry_build(location, Trainable())


def check_can_start(
    config: Config, folder: RunFolder, processes: ProcessGroup, inputs: Inputs, user_code: UserCode
) -> None:
    steps = schedule.total_steps(config.train, len(inputs.train))
    schedule.warn_of_doubts(config.train, steps)
    _check_rewards(config, processes, inputs, user_code)
    if not folder.has_progress:
        _check_keep_best(config, folder, inputs, user_code)
        return
    resume.checkpoint_to_resume(folder, config, processes, steps)
    folder.check_started_from(inputs.location)


def _check_keep_best(config: Config, folder: RunFolder, inputs: Inputs, user_code: UserCode) -> None:
    choosing, reporting = choosing_rows.split(folder, config, inputs.held_out)
    if choosing is not None and reporting is not None:
        of_choice = map(as_choice, metric_names(config, user_code.loss, choosing, user_code.harness))
        BestStep(config).check_is_measured(
            [*metric_names(config, user_code.loss, reporting, user_code.harness), *of_choice]
        )


def _check_rewards(config: Config, processes: ProcessGroup, inputs: Inputs, user_code: UserCode) -> None:
    """Build those that have no model. None is called, since a call may cost money."""
    runtime = Runtime(processes.device, torch.float32)
    context = RewardContext(
        inputs.renderer,
        runtime,
        config.model.trust_remote_code,
        {},
        config.rollout.max_new_tokens,
        config.model.response_template,
    )
    for key, reward in config.all_rewards.items():
        rows = itertools.chain(inputs.train if key.startswith("rewards") else (), inputs.held_out_prompts or ())
        if reward.type == "clip":
            classes = None if reward.images is None else clip.images_by_class(reward.images, count=1)
            for row in rows:
                clip.images_for(row, reward, classes)
        elif reward.type == "iou":
            for row in rows:
                iou.Iou(reward, context).wanted(row)
        elif not reward.models():
            build_rewards([reward], context, user_code.reward_functions)
