"""Run by torchrun for test_distributed.py: trains each config in a JSON list, and notes how its weights were held."""

import gc
import json
import os
import sys
from pathlib import Path

from forktune.engine import load_config, run
from forktune.engine.training.updater import Updater
from forktune.models.placement import local

step = Updater.step


def noting(self, loss):
    parameters = list(self.policy.scorer.parameters())
    share = sum(local(p).numel() for p in parameters) / sum(p.numel() for p in parameters)
    Path(config.output_dir, f"held-by-{os.environ['RANK']}").write_text(str(share))
    return step(self, loss)


if __name__ == "__main__":
    Updater.step = noting
    for file, overrides in json.loads(sys.argv[1]):
        config = load_config(file, overrides)
        run(config)
        gc.freeze()  # as in conftest.py: later runs need not walk the libraries that this one imported
