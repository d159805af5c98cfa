"""Naming spoken digits with the assembled audio model. Take 0 of each speaker and digit is held out."""

import json
import random
import statistics
from pathlib import Path
from typing import Any

from benchmarks.learning.runs import before_and_after, draw_reward_and_kl, train
from forktune.engine import assemble, generate
from forktune.engine.store.folder import RunFolder

_NAMES = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
_PROJECTOR_ONLY = {"train_language_model": False, "train_projector": True}
_MODEL = "./whisper-smollm2-3s"


def _rows(data: Path) -> tuple[list[Any], list[Any]]:
    rng, splits = random.Random(0), ([], [])  # type: ignore[var-annotated]
    for path in sorted((data / "recordings").glob("*.wav")):
        digit, _, take = path.stem.split("_")
        chosen = _NAMES[int(digit)]
        answers = {"chosen": chosen, "rejected": rng.choice([name for name in _NAMES if name != chosen])}
        splits[take == "0"].append({"system": "Listen.", "prompt": "Which digit?", "audios": [str(path)], **answers})
    return splits


def _sft(name: str, rows: list[Any], **settings: Any) -> RunFolder:
    if not Path(_MODEL).exists():
        assemble.main([_MODEL, "--seconds", "3"])
    config = {
        "method": "sft",
        "model": {"name": _MODEL, **_PROJECTOR_ONLY},
        "train": {"learning_rate": 2e-3, **settings},
    }
    return train(name, config, rows=rows)


def _named_correctly(folder: RunFolder, rows: list[Any]) -> list[float]:
    """The share of clips whose likeliest answer is exactly the digit's name, for the starting and the tuned model."""
    Path("digits.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    generate.main([str(folder.path), "--data", "digits.jsonl", "--max-new-tokens", "3"])
    answers = list(zip(folder.records("generations.jsonl"), rows, strict=True))
    return [
        round(statistics.fmean(said[stage] == row["chosen"] for said, row in answers), 4)
        for stage in ("start", "tuned")
    ]


def dpo(data: Path) -> dict[str, Any]:
    rows, held_out = _rows(data)
    start = _sft("digits-sft", rows, epochs=5)
    config = {"model": {"name": str(start.final), **_PROJECTOR_ONLY}, "train": {"learning_rate": 1e-4}}
    folder = train("digits-dpo", config, rows=rows, held_out=held_out)
    named = {"held-out clips": len(held_out), "named correctly": _named_correctly(folder, held_out)}
    return named | before_and_after(folder, "logps/accuracies", "logps/chosen", "logps/rejected", "media_reliance")


def ppo(data: Path) -> dict[str, Any]:
    rows, held_out = _rows(data)
    start = _sft("digits-short-sft", rows, epochs=2, schedule="constant")
    config = {
        "method": "ppo",
        "model": {"name": str(start.final), **_PROJECTOR_ONLY},
        "rewards": [{"type": "match", "column": "chosen"}],
        "rollout": {"max_new_tokens": 2, "samples_per_prompt": 8},
        "kl": {"coef": 0.01, "target": None},
        "ppo": {"epochs": 1, "minibatch_size": 64},
        "train": {"learning_rate": 5e-4, "epochs": 1},
    }
    folder = train("digits-ppo", config, rows=rows, held_out=held_out)
    draw_reward_and_kl(folder, "digits-ppo.png")
    named = {"held-out clips": len(held_out), "named correctly": _named_correctly(folder, held_out)}
    return named | before_and_after(folder, "reward/mean", "kl/mean")
