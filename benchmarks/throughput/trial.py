"""One timed run, in a process of its own: `python -m benchmarks.throughput.trial SPEC.json`."""

import gc
import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

from benchmarks.throughput.workloads import Workload, write_rows
from forktune.models.device import peak_memory_bytes


def main(spec_file: Path) -> None:
    spec = json.loads(spec_file.read_text(encoding="utf-8"))
    workload = Workload(**spec["workload"])
    cuda = torch.cuda.is_available()

    def once(load: Workload, seed: int, folder: Path) -> dict[str, Any]:
        os.environ["FORKTUNE_CACHE"] = str(folder / "cache")
        # Each side imports only its own libraries, since they count toward the memory.
        if spec["variant"] == "trl":
            from benchmarks.throughput.peer import time_trl

            return time_trl(load, spec["model"], write_rows(load, folder, seed), folder, spec["trl_options"])
        from benchmarks.throughput.ours import VARIANTS, time_forktune

        return time_forktune(load, spec["model"], write_rows(load, folder, seed), folder, VARIANTS[spec["variant"]])

    # A first run pays for what happens once, such as loading kernels. The timed one has other rows, and empty caches.
    with tempfile.TemporaryDirectory() as folder:
        start = once(workload.start, 1, Path(folder))
    gc.collect()
    if cuda:
        torch.cuda.reset_peak_memory_stats()
    with tempfile.TemporaryDirectory() as folder:
        result = once(workload, 0, Path(folder))
    result["start_seconds"] = start["setup_seconds"] + start["seconds"]
    result["peak_mb"] = round(peak_memory_bytes(torch.device("cuda" if cuda else "cpu")) / 2**20)
    spec_file.with_suffix(".result").write_text(json.dumps(result), encoding="utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
