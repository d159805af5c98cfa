"""One process's work: `benchmarks.cuda.part RESULTS SCRATCH`, then `agreement DTYPE …` or `speed SIZE KIND`."""

import gc
import json
import logging.handlers
import sys
import traceback
from pathlib import Path
from typing import Any

import torch

from benchmarks.cuda import agreement, kernels, speed
from forktune.data.log import log
from forktune.data.storage import atomic

_UNFINISHED = {"error": "Its process ended or was stopped in the middle of it."}


def main(results: Path, scratch: Path, part: str, *arguments: str) -> None:
    """Do the jobs that have no result yet, up to the first that fails. After an error, CUDA may be of no more use."""
    if part == "agreement":
        jobs = kernels.jobs() | agreement.jobs(scratch, arguments)
    else:
        jobs = speed.jobs(scratch, *arguments)
    warnings = logging.handlers.BufferingHandler(capacity=sys.maxsize)
    warnings.setLevel(logging.WARNING)
    log.addHandler(warnings)
    for name, job in jobs.items():
        file = results / f"{name}.json"
        if file.exists():
            continue
        _write(file, _UNFINISHED)
        try:
            result = job()
        except Exception:
            _write(file, {"error": traceback.format_exc()})
            raise
        # A shortcut that fails its check only warns, and the figures are then the slower way's.
        said = " ".join(record.getMessage() for record in warnings.buffer)
        _write(file, result | ({"warnings": said} if said else {}))
        warnings.flush()
        gc.collect()
        torch.cuda.empty_cache()


def _write(file: Path, result: dict[str, Any]) -> None:
    with atomic(file) as draft:
        draft.write_text(json.dumps(result), encoding="utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), *sys.argv[3:])
