"""Time training and measure its peak memory, beside TRL where it is installed, and on CUDA where there is one."""

import argparse
import dataclasses
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

from benchmarks import reporting
from benchmarks.throughput.ours import VARIANTS
from benchmarks.throughput.presets import PRESETS, model_for, teacher_for
from benchmarks.throughput.work import matmul_flops, usual_dtype
from benchmarks.throughput.workloads import MAIN, MORE, Workload

_ROWS_ON_CUDA = 8  # times as many: a CPU's few steps would be over before a GPU is busy


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.throughput", description=__doc__)
    parser.add_argument(
        "--workloads",
        nargs="+",
        choices=[*MAIN, *MORE],
        default=list(MAIN),
        metavar="NAME",
        help=", ".join([*MAIN, *MORE]),
    )
    parser.add_argument("--preset", choices=PRESETS, default="1b" if torch.cuda.is_available() else "small")
    parser.add_argument(
        "--dtype",
        choices=["float32", "bfloat16"],
        default=usual_dtype(),
        help="default: bfloat16 only on CUDA",
    )
    parser.add_argument("--runs", type=int, default=3, help="alternating runs to take the median of (default: 3)")
    parser.add_argument("--against", nargs="*", choices=["trl", *VARIANTS], help="in place of each workload's baseline")
    parser.add_argument("--trl", metavar="FOLDER", help="where TRL is, if not in this environment")
    parser.add_argument("--trl-ppo", metavar="FOLDER", help="where TRL 0.11 is, for the ppo workload")
    parser.add_argument("--trl-options", metavar="JSON", type=json.loads, default={}, help="more settings for TRL")
    parser.add_argument("--out", type=Path, default=Path("runs/throughput"), help="default: runs/throughput")
    parser.add_argument(
        "--rankings", metavar="FILE", help="qa-feedback's dev_feedback.json, for the rankings workloads"
    )
    given = parser.parse_args()
    if given.rankings is None and any((MAIN | MORE)[name].ranked for name in given.workloads):
        parser.error("the rankings workloads need --rankings FILE")
    return given


def _python(arguments: list[str], peer_folder: str | None) -> subprocess.CompletedProcess[str]:
    paths = filter(None, [peer_folder, os.environ.get("PYTHONPATH")])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    return subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True, check=False)


def _has_trl(workload: Workload, folder: str | None) -> bool:
    version = _python(["-c", "from importlib.metadata import version; print(version('trl'))"], folder).stdout
    return bool(version) and version.startswith("0.11.") == (workload.method == "ppo")


def _trial(spec: dict[str, Any], folder: Path, peer_folder: str | None) -> dict[str, Any]:
    path = folder / "spec.json"
    path.write_text(json.dumps(spec), encoding="utf-8")
    done = _python(["-m", "benchmarks.throughput.trial", str(path)], peer_folder)
    if done.returncode:
        sys.exit(f"The {spec['variant']} run failed with status {done.returncode}:\n{done.stderr[-3000:]}")
    return json.loads(path.with_suffix(".result").read_text(encoding="utf-8"))


def _measure(name: str, workload: Workload, given: argparse.Namespace) -> dict[str, list[dict[str, Any]]]:
    """Return each variant's trials."""
    peer_folder = given.trl_ppo if workload.method == "ppo" else given.trl
    baselines = list(filter(None, [workload.against])) if given.against is None else given.against
    if "trl" in baselines and not _has_trl(workload, peer_folder):
        print(f"{name}: the right TRL is not installed, so the baseline is our padded layout with full logits.")
        baselines = ["padded-full-logits" if baseline == "trl" else baseline for baseline in baselines]
    trials: dict[str, list[dict[str, Any]]] = {variant: [] for variant in ("forktune", *baselines)}
    with tempfile.TemporaryDirectory() as folder:
        model = model_for(given.preset, workload.model, Path(folder, "model"))
        if workload.method == "distill":
            workload = dataclasses.replace(workload, teacher=teacher_for(given.preset, Path(folder, "teacher")))
        spec = {"workload": vars(workload), "model": model, "trl_options": given.trl_options}
        for _ in range(given.runs):
            for variant, own in trials.items():
                own.append(_trial(spec | {"variant": variant}, Path(folder), peer_folder if variant == "trl" else None))
                print(f"{name}, {variant}: {own[-1]['seconds']:.1f} s, {own[-1]['peak_mb']} MiB", flush=True)
    return trials


def _table_rows(name: str, workload: Workload, trials: dict[str, list[Any]], rate: float) -> list[dict[str, Any]]:
    def median(variant: str, key: str) -> float:
        return statistics.median(trial[key] for trial in trials[variant])

    def cost(variant: str) -> float:
        """Long responses end at different lengths on each side, so their time is taken for each sampled token."""
        if workload.method == "dapo":
            return statistics.median(trial["seconds"] / trial["sampled_tokens"] for trial in trials[variant])
        return median(variant, "seconds")

    seconds, memory = median("forktune", "seconds"), median("forktune", "peak_mb")
    ours = {"workload": name, "seconds": seconds, "start": median("forktune", "start_seconds")}
    ours |= {"peak MiB": round(memory), "rows/s": workload.rows / seconds}
    ours["tokens/s"] = round(median("forktune", "tokens") / seconds)
    ours["of matmul rate"] = f"{median('forktune', 'flops') / seconds / rate:.0%}"
    if workload.method == "dapo":
        ours["sampled tokens/s"] = 1 / cost("forktune")
    baselines = [
        {
            "baseline": f"TRL {own[0]['trl']}" if variant == "trl" else variant,
            "its seconds": median(variant, "seconds"),
            "its start": median(variant, "start_seconds"),
            "its MiB": round(median(variant, "peak_mb")),
            "speed-up": cost(variant) / cost("forktune"),
            "memory ratio": memory / median(variant, "peak_mb"),
        }
        for variant, own in trials.items()
        if variant != "forktune"
    ]
    return [ours | baseline for baseline in baselines or [{}]]


def main() -> None:
    given = _arguments()
    rate = matmul_flops(given.dtype, given.preset)
    setting = reporting.setting()
    parts = [setting["hardware"], given.preset, *(f"{n} {setting['versions'][n]}" for n in ("torch", "transformers"))]
    if given.dtype != usual_dtype():
        parts.append(given.dtype)
    stem = re.sub(r"[^a-z0-9.]+", "-", " ".join(parts).lower())
    results, table = {}, []
    for name in given.workloads:
        workload = dataclasses.replace((MAIN | MORE)[name], rankings_file=given.rankings, dtype=given.dtype)
        if torch.cuda.is_available():
            workload = dataclasses.replace(workload, rows=workload.rows * _ROWS_ON_CUDA)
        trials = _measure(name, workload, given)
        results[name] = {"workload": vars(workload), "trials": trials}
        table += _table_rows(name, workload, trials, rate)
        result = {"matmul_gflops": round(rate / 1e9), "trl_options": given.trl_options, "workloads": results}
        reporting.write_json(given.out / f"{stem}.json", result)
        (given.out / f"{stem}.md").write_text(reporting.markdown_table(table), encoding="utf-8")
    print(f"\n{setting['hardware']}: {rate / 1e9:.0f} GFLOP/s\n\n{reporting.markdown_table(table)}")
    print(f"Wrote {given.out / stem}.json and .md")


if __name__ == "__main__":
    main()
