"""Check a GPU's results against the CPU's, then measure DPO and rollouts at 1B and 8B. It needs no network.

Each part has a process of its own, so that one's failure does not end the others. Results are written as they come.
"""

import argparse
import contextlib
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
_MAX_SECONDS_A_PART = 180  # so that one that hangs leaves time for the others

Results = dict[str, dict[str, Any]]


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.cuda", description=__doc__)
    parser.add_argument("--sizes", nargs="+", choices=_SIZES, default=["1b", "8b"], help="default: 1b 8b")
    parser.add_argument("--minutes", type=float, default=9, help="what is not done by then is left out (default: 9)")
    parser.add_argument("--out", type=Path, default=Path("runs/cuda"), help="default: runs/cuda")
    given = parser.parse_args()
    if set(given.sizes) != {"tiny"} and not torch.cuda.is_available():
        parser.error("torch finds no GPU. To try the command on a CPU, give --sizes tiny.")
    return given


def run_part(out: Path, arguments: list[str], names: list[str], seconds: float, on_cpu: bool = False) -> Results:
    """Run `part.py`, again after each job that ends its process, and return a result or an error for each name."""
    deadline = time.time() + seconds
    folder = out / "parts" / "-".join(arguments)
    folder.mkdir(parents=True, exist_ok=True)
    files = {name: folder / f"{name}.json" for name in names}
    for file in files.values():
        file.unlink(missing_ok=True)  # an earlier command's
    log_file = folder / "log.txt"

    def left() -> int:
        return sum(not file.exists() for file in files.values())

    error = "There was no time left."
    with tempfile.TemporaryDirectory() as scratch, log_file.open("wb") as output:
        environment = os.environ | {"HF_HUB_OFFLINE": "1", "FORKTUNE_CACHE": f"{scratch}/cache"}
        environment |= {"NVIDIA_TF32_OVERRIDE": "0"} | ({"CUDA_VISIBLE_DEVICES": ""} if on_cpu else {})
        command = [sys.executable, "-m", "benchmarks.cuda.part", str(folder), scratch, *arguments]
        while (left_before := left()) and (seconds := deadline - time.time()) > 0:
            with contextlib.suppress(subprocess.TimeoutExpired):
                done = subprocess.run(command, env=environment, stdout=output, stderr=output, timeout=seconds)
                if left() == left_before:
                    error = f"Its process ended with status {done.returncode}. See {log_file}."
                    break
    return {
        name: json.loads(file.read_text(encoding="utf-8")) if file.exists() else {"error": error}
        for name, file in files.items()
    }


def main() -> None:
    given = _arguments()
    deadline = psutil.Process().create_time() + 60 * given.minutes  # the imports count too
    results: dict[str, list[dict[str, Any]]] = {"agreement": [], "speed": []}

    def seconds_for_a_part() -> float:
        return min(_MAX_SECONDS_A_PART, deadline - time.time())

    def record(table: str, rows: list[dict[str, Any]]) -> None:
        results[table] += rows
        reporting.write_json(given.out / "results.json", results)
        (given.out / "results.md").write_text(_page(results), encoding="utf-8")
        for row in rows:
            print(json.dumps(row), flush=True)

    record("agreement", [])  # a folder that cannot be written shows now
    with ThreadPoolExecutor() as pool:
        seconds = seconds_for_a_part()
        cpu_names = agreement.names(["float32"])
        on_cpu = pool.submit(run_part, given.out, ["agreement", "float32"], cpu_names, seconds, on_cpu=True)
        names = kernels.NAMES + agreement.names(agreement.DTYPES)
        on_device = run_part(given.out, ["agreement", *agreement.DTYPES], names, seconds)
    record("agreement", [{"run": name} | on_device.pop(name) for name in kernels.NAMES])
    record("agreement", agreement.compared(on_device, on_cpu.result()))
    # In case the time runs out, text at every size comes first, and the largest models with towers last.
    parts = [(size, kind) for size in given.sizes for kind in WORKLOADS if (size, kind) != ("8b", "hybrid")]
    for size, kind in sorted(parts, key=lambda part: part[1] != "text"):
        measured = run_part(given.out, ["speed", size, kind], list(WORKLOADS[kind]), seconds_for_a_part())
        record("speed", [{"size": size, "workload": name} | result for name, result in measured.items()])

    print(f"\n{_page(results)}\nWrote results.json and results.md in {given.out}.")
    failures = sum("error" in row for rows in results.values() for row in rows)
    if failures:
        sys.exit(f"{failures} part(s) failed. results.json has the errors, and parts/ the logs.")


def _page(results: dict[str, list[dict[str, Any]]]) -> str:
    def shortened(row: dict[str, Any]) -> dict[str, Any]:
        return row | {key: row[key].strip().splitlines()[-1][:200] for key in ("error", "warnings") if key in row}

    tables = [reporting.markdown_table([shortened(row) for row in rows]) for rows in results.values() if rows]
    return "\n".join([f"{reporting.hardware()}\n", *tables])


if __name__ == "__main__":
    main()
