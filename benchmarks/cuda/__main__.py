"""Check a GPU's results against the CPU's, then measure DPO and rollouts at 1B and 8B. It needs no network.

Each part has a process of its own, so that one's failure does not end the others. Results are written as they come.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil
import torch

from benchmarks import reporting
from benchmarks.cuda import agreement, kernels
from benchmarks.cuda.speed import WORKLOADS

_SIZES = ("tiny", "1b", "8b")
_MOST_SECONDS_A_PART = 180  # so that one that hangs leaves time for the others


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.cuda", description=__doc__)
    parser.add_argument("--sizes", nargs="+", choices=_SIZES, default=["1b", "8b"], help="default: 1b 8b")
    parser.add_argument("--minutes", type=float, default=9, help="what is not done by then is left out (default: 9)")
    parser.add_argument("--out", type=Path, default=Path("runs/cuda"), help="default: runs/cuda")
    given = parser.parse_args()
    if set(given.sizes) != {"tiny"} and not torch.cuda.is_available():
        parser.error("torch finds no GPU. To try the command on a CPU, give --sizes tiny.")
    return given


def run_part(arguments: list[str], names: list[str], seconds: float, on_cpu: bool = False) -> dict[str, dict[str, Any]]:
    """Run `part.py`, and return its result or an error for each of `names`."""
    if seconds <= 0:
        return {name: {"error": "There was no time left."} for name in names}
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"HF_HUB_OFFLINE": "1", "FORKTUNE_CACHE": f"{folder}/cache"}
        environment |= {"NVIDIA_TF32_OVERRIDE": "0"} | ({"CUDA_VISIBLE_DEVICES": ""} if on_cpu else {})
        command = [sys.executable, "-m", "benchmarks.cuda.part", folder, *arguments]
        try:
            done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=seconds)
            error = f"Its process ended with status {done.returncode}:\n{done.stderr[-2000:]}"
        except subprocess.TimeoutExpired:
            error = f"It was stopped after {seconds:.0f} seconds."
        files = {name: Path(folder, f"{name}.json") for name in names}
        return {
            name: json.loads(file.read_text(encoding="utf-8")) if file.exists() else {"error": error}
            for name, file in files.items()
        }


def main() -> None:
    given = _arguments()
    deadline = psutil.Process().create_time() + 60 * given.minutes  # the imports count too
    results: dict[str, list[dict[str, Any]]] = {"agreement": [], "speed": []}

    def seconds_for_a_part() -> float:
        return min(_MOST_SECONDS_A_PART, deadline - time.time())

    def record(table: str, rows: list[dict[str, Any]]) -> None:
        results[table] += rows
        reporting.write_json(given.out / "results.json", results)
        (given.out / "results.md").write_text(_page(results), encoding="utf-8")
        for row in rows:
            print(json.dumps(row), flush=True)

    with ThreadPoolExecutor() as pool:
        seconds = seconds_for_a_part()
        on_cpu = pool.submit(run_part, ["agreement", "float32"], agreement.names(["float32"]), seconds, on_cpu=True)
        on_device = run_part(
            ["agreement", *agreement.DTYPES], kernels.NAMES + agreement.names(agreement.DTYPES), seconds
        )
    record("agreement", [{"run": name} | on_device.pop(name) for name in kernels.NAMES])
    record("agreement", agreement.compared(on_device, on_cpu.result()))
    for kind, workloads in WORKLOADS.items():  # text at every size comes first, in case the time runs out
        for size in given.sizes:
            measured = run_part(["speed", size, kind], list(workloads), seconds_for_a_part())
            record("speed", [{"size": size, "workload": name} | result for name, result in measured.items()])

    print(f"\n{_page(results)}\nWrote results.json and results.md in {given.out}.")
    failures = sum("error" in row for rows in results.values() for row in rows)
    if failures:
        sys.exit(f"{failures} part(s) failed. results.json has the errors.")


def _page(results: dict[str, list[dict[str, Any]]]) -> str:
    def with_short_error(row: dict[str, Any]) -> dict[str, Any]:
        return row | ({"error": row["error"].strip().splitlines()[-1][:200]} if "error" in row else {})

    tables = [reporting.markdown_table([with_short_error(row) for row in rows]) for rows in results.values() if rows]
    return "\n".join([f"{reporting.hardware()}\n", *tables])


if __name__ == "__main__":
    main()
