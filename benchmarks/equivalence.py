"""Check that three SGD steps of DPO on a tiny Llama end at TRL's weights. Needs TRL 1.20 on the path."""

import os
import random
import sys
import tempfile
from pathlib import Path

import datasets
import torch
import transformers
import trl

from benchmarks import random_models
from benchmarks.throughput.workloads import WORDS
from forktune.engine import load_config, run

_STEPS, _BATCH, _RATE, _TOLERANCE = 3, 4, 0.05, 1e-3


def _weights(folder: Path | str) -> torch.Tensor:
    return torch.cat([p.detach().flatten() for p in transformers.LlamaForCausalLM.from_pretrained(folder).parameters()])


def main(folder: Path) -> bool:
    os.environ["FORKTUNE_CACHE"] = str(folder / "cache")
    start, rng = random_models.write(random_models.llama(random_models.Size()), folder / "start"), random.Random(0)
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    rows = [
        {
            name: [{"role": role, "content": " ".join(rng.choices(WORDS.split(), k=rng.randint(2, 12)))}]
            for name, role in roles.items()
        }
        for _ in range(_STEPS * _BATCH)
    ]
    ours = {
        "output_dir": folder / "ours",
        "model": {"name": start, "dtype": "float32"},
        "data": {"shuffle": False},
        "train": {"batch_size": _BATCH, "optimizer": "sgd", "learning_rate": _RATE, "schedule": "constant"},
    }
    run(load_config(ours), rows)
    theirs = trl.DPOConfig(
        str(folder / "trl"),
        per_device_train_batch_size=_BATCH,
        num_train_epochs=1,
        optim="sgd",
        learning_rate=_RATE,
        lr_scheduler_type="constant",
        train_sampling_strategy="sequential",
        bf16=False,
        use_cpu=True,
        report_to="none",
    )
    trainer = trl.DPOTrainer(start, args=theirs, train_dataset=datasets.Dataset.from_list(rows))
    trainer.train()
    trainer.save_model(str(folder / "trl"))
    update = (_weights(folder / "trl") - _weights(start)).norm()
    gap = float((_weights(folder / "ours" / "final") - _weights(folder / "trl")).norm() / update)
    print(f"TRL {trl.__version__} moved the weights by {update:.3g}. Ours differ from its by {gap:.2g} of that.")
    return gap < _TOLERANCE


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        agrees = main(Path(scratch))
    sys.exit(0 if agrees else 1)
