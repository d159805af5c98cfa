"""Time the preparation of 20,000 and 200,000 generated pairs, each cold and then from the cache, with peak memory."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks import reporting
from benchmarks.throughput.workloads import Workload, write_rows
from forktune.engine import load_config
from forktune.engine.training.inputs import load_inputs
from forktune.models.device import peak_memory_bytes

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _prepare(rows: str) -> None:
    inputs = load_inputs(load_config({"model": {"name": _MODEL}, "data": {"train": rows}}))
    print(inputs.seconds, peak_memory_bytes(torch.device("cpu")) // 2**20)


def main() -> None:
    table = []
    for pairs in (20_000, 200_000):
        with tempfile.TemporaryDirectory() as folder:
            rows = write_rows(Workload("text", "dpo", 30, 30, pairs), Path(folder))
            for cache in ("cold", "warm"):  # each in a process of its own, for its own peak
                command = [sys.executable, "-m", "benchmarks.preparation", str(rows)]
                seconds, memory = subprocess.check_output(command, env=os.environ | {"FORKTUNE_CACHE": folder}).split()
                table.append({"pairs": pairs, "cache": cache, "seconds": float(seconds), "peak MiB": int(memory)})
    print(f"{reporting.hardware()}\n\n{reporting.markdown_table(table)}")


if __name__ == "__main__":
    _prepare(sys.argv[1]) if sys.argv[1:] else main()
