"""One run for each value of a config key, then sweep.json and a report that compare them. It resumes."""

import collections
import contextlib
import gc
import json
import re
import sys
from collections.abc import Sequence
from typing import Any

from forktune.data.errors import InputError
from forktune.data.storage import digest
from forktune.engine import console, run
from forktune.engine.commands import arguments as command
from forktune.engine.config import Config, check_complete, load_config, yaml_text
from forktune.engine.errors import AlreadyFinished
from forktune.engine.runs.folder import RunFolder

_FORMAT = 1


def _points(
    source: str, overrides: Sequence[str], key: str, texts: list[str]
) -> tuple[RunFolder, list[tuple[Any, Config]]]:
    """Return the sweep's folder, and each value with its config. All are checked before the first run starts."""
    values = [yaml_text.parse(text, f"--over {key}")[0] for text in texts]
    configs = [load_config(source, [*overrides, f"{key}={text}"]) for text in texts]
    if key == "output_dir" or len({config.model_dump_json() for config in configs}) < len(configs):
        raise InputError(f"--over {key}: two of these values give the same run. Vary another key, or drop one.")
    root = RunFolder(str(configs[0].output_dir))
    names = [key.rpartition(".")[2] + "=" + re.sub(r"[^\w.-]+", "_", json.dumps(v)).strip("_")[-60:] for v in values]
    counts, points = collections.Counter(names), []
    for name, value, config in zip(names, values, configs, strict=True):
        check_complete(config)
        if config.method == "modpo" and config.data.eval is None:
            raise InputError(
                "A modpo sweep judges its objectives on held-out rows. Set data.eval, for example to 0.05."
            )
        folder = root.path / (name if counts[name] == 1 else f"{name}-{digest(value)[:6]}")
        points.append((value, config.model_copy(update={"output_dir": str(folder)})))
    return root, points


def main(arguments: command.Arguments = None) -> None:
    parser = command.parser("sweep", __doc__, takes="config")
    parser.add_argument(
        "--over",
        required=True,
        action="append",
        nargs="+",
        metavar=("KEY", "VALUE"),
        help="a dotted key and its values",
    )
    parser.add_argument(
        "--max-new-tokens", metavar="N", type=command.positive(int), default=128, help="of modpo's judged samples"
    )
    given = parser.parse_args(arguments)
    key, *texts = given.over[0]
    if len(given.over) > 1 or not texts or any(re.match(r"[\w.]+=", text) for text in given.over[0]):
        raise InputError("Write one --over KEY VALUE VALUE ..., with any key=value overrides before it.")
    root, points = _points(given.config, given.overrides, key, texts)
    if root.read("sweep.json").get("key", key) != key or (root.path / "run.json").exists():
        raise InputError(f"{root.path} holds a run, or a sweep over another key. Choose another output_dir.")
    if (root.path / "report.html").exists() and not root.read("sweep.json"):
        raise InputError(
            f"{root.path} is not a sweep, and its report.html would be overwritten. Choose another output_dir."
        )
    from forktune.engine.commands.pareto import judge, mark_non_dominated
    from forktune.engine.report.sweep import comparison_table, write_sweep_report

    runs: list[dict[str, Any]] = []
    sweep = {"format": _FORMAT, "key": key, "values": [value for value, _ in points], "runs": runs}
    with root.locked() if console.is_main_process() else contextlib.nullcontext():
        for number, (value, config) in enumerate(points, 1):
            console.log.info(f"Run {number} of {len(points)}: {key}={json.dumps(value)}")
            with contextlib.suppress(AlreadyFinished):
                run(config)
            gc.collect()  # the model refers to itself through its hooks, and the next needs its memory
            folder = RunFolder(str(config.output_dir))
            runs.append({"value": value, "folder": folder.path.name, "eval": folder.read("summary.json")["eval_after"]})
            if config.method == "modpo":
                runs[-1]["objectives"] = judge(folder, config, given.max_new_tokens)
                mark_non_dominated(runs)
            if console.is_main_process():
                root.write("sweep.json", sweep)
                write_sweep_report(root)
    console.print_table(*comparison_table(root, sweep))
    console.log.info(f"Done. Open {root.path / 'report.html'} to compare the runs.")


if __name__ == "__main__":
    sys.exit(command.exit_status(main))
