"""What `sweep` does: one run for each combination of some keys' values, and a comparison after each."""

import collections
import contextlib
import gc
import itertools
import json
import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from forktune.data.errors import InputError
from forktune.data.log import is_main_process, log
from forktune.data.storage import digest
from forktune.engine import run
from forktune.engine.config import Config, check_complete, check_trainable
from forktune.engine.config.loading import parse_value
from forktune.engine.config.plugins import Plugins
from forktune.engine.errors import AlreadyFinished
from forktune.engine.store import consent
from forktune.engine.store.folder import RunFolder
from forktune.engine.store.own_settings import for_folder, read_config
from forktune.engine.trainer.schedule import refuse_absurd_rate

_FORMAT = 1
_NAME_CHARACTERS = 60
_MOST_RUNS = 1000


class Point(NamedTuple):
    values: list[Any]  # one for each key
    config: Config


def plan_sweep(source: str, overrides: Sequence[str], grid: dict[str, list[str]]) -> tuple[RunFolder, list[Point]]:
    """Return the sweep's folder, and each run's values and config. All are checked before the first run starts."""
    keys = list(grid)
    if (count := math.prod(map(len, grid.values()))) > _MOST_RUNS:
        raise InputError(f"These values make {count:,} runs, over the limit of {_MOST_RUNS:,}. Give fewer.")
    combinations = [dict(zip(keys, texts, strict=True)) for texts in itertools.product(*grid.values())]
    values = [[parse_value(key, text) for key, text in one.items()] for one in combinations]
    givens = [read_config(source).overridden([*overrides, *map("=".join, one.items())]) for one in combinations]
    configs = [given.checked() for given in givens]
    if "output_dir" in keys or len({config.model_dump_json() for config in configs}) < len(configs):
        raise InputError(
            f"--over {', '.join(keys)}: two of these values give the same run. Vary another key, or drop one."
        )
    root = RunFolder(str(configs[0].output_dir))
    name_counts = collections.Counter(_folder_name(keys, value) for value in values)
    points = []
    for value, given, config in zip(values, givens, configs, strict=True):
        check_complete(config)
        check_trainable(config)
        if config.loss.name is not None and ":" not in config.loss.name:  # the user's own file runs only once
            from forktune.engine.methods.loss_binding import bind_loss  # it needs torch

            bind_loss(config.loss.name, config, Plugins())
        if config.spec.has_margins and config.data.eval is None:
            raise InputError(
                "A modpo sweep judges its objectives on held-out rows. Set data.eval, for example to 0.05."
            )
        name = _folder_name(keys, value)
        if name_counts[name] > 1:
            name = f"{name}-{digest(_one_or_all(value))[:6]}"
        folder = RunFolder(root.path / name)
        points.append(Point(value, for_folder(given, folder).model_copy(update={"output_dir": str(folder.path)})))
        refuse_absurd_rate(points[-1].config.train, folder)

    if root.read("sweep.json").get("key", _one_or_all(keys)) != _one_or_all(keys) or root.is_run:
        raise InputError(f"{root.path} holds a run, or a sweep over another key. Choose another output_dir.")
    is_sweep = {"format", "key", "runs"} <= root.read("sweep.json").keys()
    for name in ("sweep.json", "comparison.json", "report.html"):
        if (root.path / name).exists() and not is_sweep:
            raise InputError(
                f"{root.path} is not a sweep, and its {name} would be overwritten. Choose another output_dir."
            )
    return root, points


def _check_same_code(points: list[Point]) -> None:
    """Refuse runs whose rewards or loss have been edited since, as their metrics would not compare with new ones."""
    folders = [(RunFolder(str(config.output_dir)), config) for _, config in points]
    changed = {
        str(folder.path): files
        for folder, config in folders
        if folder.has_progress and (files := consent.changed_files(folder, config))
    }
    if changed:
        names = ", ".join(dict.fromkeys(file for files in changed.values() for file in files))
        raise _two_versions(f"{names} has changed since it trained {', '.join(changed)}")


def _check_same_reward_models(finished: list[Point]) -> None:
    """Compare the last run with the others. A model's digest is known only once a run has loaded it."""
    *earlier, (_, last) = finished
    of_last = RunFolder(str(last.output_dir)).record.content
    for _, config in earlier:
        if config.all_rewards != last.all_rewards:  # the sweep is over a reward
            continue
        for name, content in RunFolder(str(config.output_dir)).record.content.items():
            if name.startswith(("reward ", "evaluation's ")) and of_last.get(name, content) != content:
                raise _two_versions(f"The {name} changed between {config.output_dir} and {last.output_dir}")


def _two_versions(difference: str) -> InputError:
    return InputError(
        f"{difference}, so the sweep would compare two versions of it. Choose another output_dir, or move the runs of "
        "the version that you do not want out of this one, to have them trained again."
    )


def _one_or_all(items: list[Any]) -> Any:
    """sweep.json has lists only for a sweep over several keys."""
    return items[0] if len(items) == 1 else items


def _folder_name(keys: list[str], values: list[Any]) -> str:
    spelled = [re.sub(r"[^\w.-]+", "_", json.dumps(value)).strip("_") for value in values]
    longest = _NAME_CHARACTERS // len(keys)
    return ",".join(f"{key.split('.')[-1]}={text[-longest:]}" for key, text in zip(keys, spelled, strict=True))


def run_sweep(root: RunFolder, keys: list[str], points: list[Point], max_new_tokens: int) -> None:
    # These import torch and matplotlib, which a mistake that `plan_sweep` finds should not wait for.
    from forktune.engine.commands.pareto import mark_non_dominated, objectives_of
    from forktune.engine.reports.sweep import print_sweep, write_sweep_report
    from forktune.engine.trainer import trackers

    runs: list[dict[str, Any]] = []
    values = [_one_or_all(point.values) for point in points]
    sweep = {"format": _FORMAT, "key": _one_or_all(keys), "values": values, "runs": runs}
    with root.locked() if is_main_process() else contextlib.nullcontext():
        for number, (value, (own_values, config)) in enumerate(zip(values, points, strict=True), 1):
            _check_same_code(points)  # before each, since a sweep is long enough for a file to be edited
            settings = (f"{key}={json.dumps(one)}" for key, one in zip(keys, own_values, strict=True))
            log.info(f"Run {number} of {len(points)}: {' '.join(settings)}")
            with contextlib.suppress(AlreadyFinished), trackers.in_project(root.path.resolve().name):
                run(config)
            _check_same_reward_models(points[:number])
            gc.collect()  # the model refers to itself through its patches, and the next needs its memory
            folder = RunFolder(str(config.output_dir))
            runs.append({"value": value, "folder": folder.path.name, **_results(folder, config)})
            objectives = objectives_of(folder, config, max_new_tokens)
            if objectives:
                runs[-1]["objectives"] = objectives
                mark_non_dominated(runs)
            if is_main_process():
                root.write("sweep.json", sweep)
                write_sweep_report(root)
    if is_main_process():
        print_sweep(root)
    log.info(f"Done. Open {root.path / 'report.html'} to compare the runs.")


def _results(folder: RunFolder, config: Config) -> dict[str, Any]:
    summary = folder.summary
    changes = summary.get("eval_changes", {})
    verdicts = {key: change["verdict"] for key, change in changes.items() if key.startswith("eval/generated/")}
    return {"eval": summary["eval_after"]} | ({"verdicts": verdicts} if config.eval_rewards else {})
