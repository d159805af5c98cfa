"""What `sweep` does: one run for each value of a key, and a comparison after each."""

import collections
import contextlib
import gc
import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from forktune.data.errors import InputError
from forktune.data.log import is_main_process, log
from forktune.data.storage import digest
from forktune.engine import console, run
from forktune.engine.config import Config, check_complete, check_trainable, yaml_text
from forktune.engine.config.loading import Given
from forktune.engine.config.plugins import Plugins
from forktune.engine.errors import AlreadyFinished
from forktune.engine.store import consent
from forktune.engine.store.folder import RunFolder
from forktune.engine.store.own_settings import for_folder
from forktune.engine.trainer.schedule import refuse_absurd_rate

_FORMAT = 1
_NAME_CHARACTERS = 60


class Point(NamedTuple):
    value: Any
    config: Config


def plan_sweep(source: str, overrides: Sequence[str], key: str, texts: list[str]) -> tuple[RunFolder, list[Point]]:
    """Return the sweep's folder, and each value with its config. All are checked before the first run starts."""
    values = [yaml_text.parse(text, f"--over {key}")[0] for text in texts]
    givens = [Given.read(source).overridden([*overrides, f"{key}={text}"]) for text in texts]
    configs = [given.checked() for given in givens]
    if key == "output_dir" or len({config.model_dump_json() for config in configs}) < len(configs):
        raise InputError(f"--over {key}: two of these values give the same run. Vary another key, or drop one.")
    root = RunFolder(str(configs[0].output_dir))
    name_counts = collections.Counter(_folder_name(key, value) for value in values)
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
        name = _folder_name(key, value)
        if name_counts[name] > 1:
            name = f"{name}-{digest(value)[:6]}"
        folder = RunFolder(root.path / name)
        points.append(Point(value, for_folder(given, folder).model_copy(update={"output_dir": str(folder.path)})))
        refuse_absurd_rate(points[-1].config.train, folder)

    if root.read("sweep.json").get("key", key) != key or root.is_run:
        raise InputError(f"{root.path} holds a run, or a sweep over another key. Choose another output_dir.")
    is_sweep = {"format", "key", "runs"} <= root.read("sweep.json").keys()
    for name in ("sweep.json", "report.html"):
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


def _folder_name(key: str, value: Any) -> str:
    spelled = re.sub(r"[^\w.-]+", "_", json.dumps(value)).strip("_")
    return f"{key.split('.')[-1]}={spelled[-_NAME_CHARACTERS:]}"


def run_sweep(root: RunFolder, key: str, points: list[Point], max_new_tokens: int) -> None:
    # These import torch and matplotlib, which a mistake that `plan_sweep` finds should not wait for.
    from forktune.engine.commands.pareto import mark_non_dominated, objectives_of
    from forktune.engine.reports.sweep import comparison_table, write_sweep_report

    runs: list[dict[str, Any]] = []
    sweep = {"format": _FORMAT, "key": key, "values": [point.value for point in points], "runs": runs}
    with root.locked() if is_main_process() else contextlib.nullcontext():
        for number, (value, config) in enumerate(points, 1):
            _check_same_code(points)  # before each, since a sweep is long enough for a file to be edited
            log.info(f"Run {number} of {len(points)}: {key}={json.dumps(value)}")
            with contextlib.suppress(AlreadyFinished):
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
    console.print_table(*comparison_table(root, sweep))
    log.info(f"Done. Open {root.path / 'report.html'} to compare the runs.")


def _results(folder: RunFolder, config: Config) -> dict[str, Any]:
    summary = folder.summary
    changes = summary.get("eval_changes", {})
    verdicts = {key: change["verdict"] for key, change in changes.items() if key.startswith("eval/generated/")}
    return {"eval": summary["eval_after"]} | ({"verdicts": verdicts} if config.eval_rewards else {})
