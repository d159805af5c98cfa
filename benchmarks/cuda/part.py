"""One process's work: `python -m benchmarks.cuda.part FOLDER agreement DTYPE …` or `FOLDER speed SIZE KIND`."""

import gc
import json
import sys
import traceback
from pathlib import Path

import torch

from benchmarks.cuda import agreement, kernels, speed
from forktune.data.storage import atomic


def main(folder: Path, part: str, *arguments: str) -> None:
    jobs = kernels.jobs() | agreement.jobs(folder, arguments) if part == "agreement" else speed.jobs(folder, *arguments)
    for name, job in jobs.items():
        try:
            result = job()
        except Exception:
            result = {"error": traceback.format_exc()}
        with atomic(folder / f"{name}.json") as draft:
            draft.write_text(json.dumps(result), encoding="utf-8")
        gc.collect()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
