"""What `sample` does. It keeps each finished batch in a hidden folder beside its file, and so can resume."""

import contextlib
import dataclasses
import datetime
import itertools
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from forktune.data.cache import file_digest
from forktune.data.cache.dependencies import Digests
from forktune.data.errors import InputError
from forktune.data.example import Example
from forktune.data.formats import writing
from forktune.data.loader import in_order
from forktune.data.log import log
from forktune.data.rendering.options import RenderOptions
from forktune.data.rows import Rows
from forktune.data.storage import atomic_new, digest, remove
from forktune.engine.commands.keeping import Keep, Played, SampledAnswer, SampleFilter
from forktune.engine.config import SampleConfig, plugin_files
from forktune.engine.config.schema import EPISODE_LIMITS, SERVER_SETTINGS
from forktune.engine.distributed.process_group import ProcessGroup
from forktune.engine.distributed.run_models import Models
from forktune.engine.inputs.splits import prompts_to_sample
from forktune.engine.interruptions import explaining_a_full_disk
from forktune.engine.loading import components
from forktune.engine.loading.model_plan import plan_model
from forktune.engine.loading.models import Uses, load_models
from forktune.engine.loading.user_code import load_user_code
from forktune.engine.rewards import Rewards, build_rewards
from forktune.engine.rewards.base import RewardInput
from forktune.engine.rewards.combined import total_rewards
from forktune.engine.rollouts.environments import Harness
from forktune.engine.rollouts.source import RolloutSource, Sampling, prompts_per_batch
from forktune.engine.rollouts.trajectory import Group, Prompt, Trajectory
from forktune.engine.store.folder import RunFolder
from forktune.engine.store.opened_model import open_model
from forktune.engine.store.pins import Pins

_ANSWERS = "answers.jsonl"
_IDENTITY = "identity.json"
_CODE = "code"  # it may change, since a reward that failed has to be fixed

Records = Iterator[dict[str, Any]]  # one for each prompt


@explaining_a_full_disk()
def sample_to_file(
    config: SampleConfig, out: Path, keep: Keep, include_cut: bool = False, greedy: bool = False
) -> None:
    processes = ProcessGroup(config.train.shard)
    work = RunFolder(out.with_name(f".{out.name}.partial"))
    held_out_file = out.with_name(f"{out.stem}-held-out.jsonl")
    for path in (out, held_out_file) if config.data.eval and not work.path.exists() else (out,):
        if path.exists():
            raise InputError(f"{path} exists already. Name a new file.")

    with work.locked() if processes.is_main else contextlib.nullcontext():
        user_code = load_user_code(config)
        pins = Pins(work.read(_IDENTITY) if any(work.records(_ANSWERS)) else None)
        with pins.applied():
            location, renderer = open_model(config.model, _render_options(config, work), config.data.max_length)
        rows, held_out = prompts_to_sample(config, renderer)
        user_code.check_columns(config.rewards, rows)
        user_code.check_episodes(renderer, rows)
        if keep != "all" and not (config.rewards or user_code.environment_gives_rewards):
            raise InputError(f"--keep {keep} needs rewards to rank the answers by. Set rewards, or use --keep all.")
        log.info("\n".join(line for report in rows.reports for line in report.lines()))
        with pins.applied(location):
            plan = plan_model(config.model, location, config.train.shard, rewards=config.rewards)
            models = load_models(plan, renderer, rows.representative(), config.train, processes, Uses(samples=True))
            context = components.reward_context(models, config.model, config.rollout)
            rewards = build_rewards(
                config.rewards, context, user_code.reward_functions, (), user_code.environment_gives_rewards
            )
        of_models = components.dependencies_of(models, rewards).content | pins.content

        sampling = Sampling.of(config.rollout, config.seed)
        sampling = dataclasses.replace(sampling, temperature=None) if greedy else sampling
        identity = _identity(config, rows, of_models, renderer.options.date) | {"--greedy": "yes" if greedy else None}
        done = _resume(work, identity, processes, lambda: _scored_again(config, rewards, rows, work))
        try:
            _sample_the_rest(config, models, sampling, rewards, user_code.harness, rows, work, done)
        except BaseException as error:
            error.add_note("The finished batches are kept, and the same command goes on from them.")
            raise
        if processes.is_main:
            keeper = SampleFilter(keep, config.rewards, renderer, include_cut, rewards.labels[len(config.rewards) :])
            with atomic_new(out) as draft:
                notes = _write_answers(rows, work, draft, keeper)
                if held_out is not None:  # only now, so that a refusal leaves no file in the next try's way
                    _write_held_out(held_out, held_out_file)
            log.info("\n".join([f"Wrote {keeper.rows_written} row(s) for {len(rows)} prompts to {out}.", *notes]))
        processes.barrier()
    if processes.is_main:
        remove(work.path)


def _render_options(config: SampleConfig, work: RunFolder) -> RenderOptions:
    began = work.read(_IDENTITY).get("date", datetime.date.today().isoformat())  # a template may print it
    return RenderOptions(config.model.chat_template_kwargs, datetime.date.fromisoformat(began))


def _identity(config: SampleConfig, rows: Rows, of_models: Digests, date: datetime.date) -> Digests:
    rewards = [reward.model_dump(exclude=set(reward.movable_keys)) for reward in config.rewards]
    plays_episodes = bool(config.tools or config.environment)
    idle = {"compile", "mask_truncated", "refill", "lag", "tool_timeout", *SERVER_SETTINGS}
    idle.update(() if plays_episodes else EPISODE_LIMITS)
    rollout = config.rollout.model_dump(exclude=idle)  # those change no finished sample
    settings = {"seed": config.seed, "rollout": rollout, "rewards": rewards, "data.max_length": config.data.max_length}
    settings |= {"prompts": rows.content, _CODE: [file_digest(path) for path in plugin_files(config).values()]}
    if plays_episodes:  # their environments have closed, so they cannot be scored again
        settings["code of the episodes or their rewards"] = config.tools, config.environment, settings[_CODE]
    return {name: digest(value) for name, value in settings.items()} | of_models | {"date": date.isoformat()}


def _resume(
    work: RunFolder, identity: dict[str, Any], processes: ProcessGroup, scored_again: Callable[[], Records]
) -> int:
    """Return the number of prompts that have their answers already."""
    done = sum(1 for _ in work.records(_ANSWERS))
    stored = work.read(_IDENTITY)
    changed = [name for name in identity if name != _CODE and stored.get(name) != identity[name]]
    if done and changed:
        raise InputError(
            f"{work.path} holds answers that were sampled before a change of the {changed[0]}. Undo the change to go "
            "on from them, or remove that folder, or name another file."
        )
    processes.barrier()  # every rank has read the folder before one changes it
    if processes.is_main:
        is_stale = done and stored[_CODE] != identity[_CODE]
        # Either way, this drops a line that a kill cut short.
        work.write_records(_ANSWERS, scored_again() if is_stale else work.records(_ANSWERS))
        work.write(_IDENTITY, identity)
    if done:
        log.info(f"Going on after {done} prompts.")
    return done


def _scored_again(config: SampleConfig, rewards: Rewards, rows: Rows, work: RunFolder) -> Records:
    """Yield the finished prompts with new scores from the user's own rewards. The others' scores still hold."""
    log.info("The rewards' code has changed, so it scores the answers so far again.")
    changed = rewards.only([index for index, reward in enumerate(config.rewards) if reward.type == "python"])
    for row, record in zip(rows, work.records(_ANSWERS), strict=False):
        answers = record["answers"]
        new = changed.score([RewardInput(row, [one["answer"] for one in answers], record["ids"])])
        for answer, scores in zip(answers, new.tolist(), strict=True):
            answer["rewards"] |= {
                label: None if math.isnan(score) else score for label, score in zip(changed.labels, scores, strict=True)
            }
        table = [[math.nan if score is None else score for score in one["rewards"].values()] for one in answers]
        for answer, total in zip(
            answers, total_rewards(torch.tensor([table]), rewards.scales)[0].tolist(), strict=True
        ):
            answer["score"] = total
        yield record


def _sample_the_rest(
    config: SampleConfig,
    models: Models,
    sampling: Sampling,
    rewards: Rewards,
    harness: Harness | None,
    rows: Rows,
    work: RunFolder,
    done: int,
) -> None:
    size = prompts_per_batch(rows, models.processes, config.rollout.samples_per_prompt, episodes=harness is not None)
    with contextlib.closing(components.build_sampler(config.rollout, models, work.path)) as sampler:
        source = RolloutSource(in_order(rows, size, start=done), models, sampler, sampling, rewards, harness)
        for groups in models.each_batch(source, "sampling prompts", len(rows), done):
            if models.processes.is_main:
                work.append(_ANSWERS, (_record(group, rewards.labels) for group in groups))


def _record(group: Group, labels: list[str]) -> dict[str, Any]:
    answers = [_answer(one, labels) for one in group]
    if group[0].episode is None:
        return {"answers": answers, "ids": [one.turns[0].ids for one in group]}
    # Only episodes that began alike can be compared.
    by_prompt: dict[Prompt, list[SampledAnswer]] = {}
    for trajectory, answer in zip(group, answers, strict=True):
        by_prompt.setdefault(trajectory.prompt, []).append(answer)
    return {"openings": [_opening(prompt.row.example) | {"answers": own} for prompt, own in by_prompt.items()]}


def _opening(example: Example) -> dict[str, Any]:
    return {"prompt": writing.as_chat(example.prompt, example.media), "tools": example.tools}


def _answer(sampled: Trajectory, labels: list[str]) -> SampledAnswer:
    answer = SampledAnswer(
        answer=sampled.text,
        score=sampled.total_reward,
        rewards=sampled.rewards_by(labels),
        finished=not sampled.is_truncated,
    )
    if (episode := sampled.episode) is not None:
        chat = writing.as_chat(episode.messages, episode.files)
        while chat and chat[-1]["role"] != "assistant":  # the model never saw what came after its last turn
            chat.pop()
        answer["episode"] = Played(chat=chat, has_failed=bool(episode.failure), is_well_formed=episode.is_well_formed)
    return answer


def _roles(rows: Rows) -> list[dict[str, str]]:
    """Return, for each row, what its source's columns were used for."""
    return [rows.reports[source].columns for source in rows.index["source"]]


def _write_held_out(rows: Rows, path: Path) -> None:
    with atomic_new(path) as draft, draft.open("w", encoding="utf-8") as file:
        examples = (row.example for row in rows)
        file.writelines(map(writing.to_line, map(writing.as_row, examples, _roles(rows))))
    log.info(f"The {len(rows)} held-out rows were not sampled. They are in {path}, for data.eval.")


def _rows_for(example: Example, roles: dict[str, str], record: dict[str, Any], keeper: SampleFilter) -> Records:
    for opening in record.get("openings", [record]):
        for answers in keeper.columns_for(opening["answers"]):
            if "prompt" not in opening:
                yield writing.as_row(example, roles, answers)
                continue
            # An episode has its own prompt and tools, and each of its media is in its part.
            bare = dataclasses.replace(example, tools=opening["tools"], media={}, corrupted={}, was_chat=True)
            yield writing.as_row(bare, roles, answers) | {"prompt": opening["prompt"]}


def _write_answers(rows: Rows, work: RunFolder, draft: Path, keeper: SampleFilter) -> list[str]:
    """Return the lines that say what was left out or renamed."""
    renamed: set[str] = set()
    with draft.open("w", encoding="utf-8") as file:
        for row, roles, record in zip(rows, _roles(rows), work.records(_ANSWERS), strict=True):
            for written in _rows_for(row.example, roles, record, keeper):
                new_names = itertools.filterfalse(row.example.columns.__contains__, written)
                renamed.update(name for name in new_names if name.startswith(writing.RENAMED_PREFIX))
                file.write(writing.to_line(written))
    notes = keeper.summary()
    if not keeper.rows_written:
        way_on = (
            f"No row is left. The answers are kept in {work.path}, for another --keep. To sample with other settings, "
            "such as a higher rollout.max_new_tokens, remove that folder."
        )
        raise InputError("\n".join([*notes, way_on]))
    if renamed:
        notes.append(f"  These columns have a new name, so as not to be misread: {', '.join(sorted(renamed))}")
    return notes
