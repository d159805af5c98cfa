"""Text experiments: PPO toward positive reviews, MODPO's front, and a reward model on people's comparisons."""

import itertools
import json
import random
import shutil
import statistics
from pathlib import Path
from typing import Any

import transformers

from benchmarks.learning.runs import before_and_after, draw_reward_and_kl, held_out_samples, train
from forktune.engine import sweep
from forktune.engine.store.folder import RunFolder

_HELD_OUT_QUESTIONS = 100


def sentiment() -> dict[str, Any]:
    folder = train("ppo-sentiment", "ppo-sentiment")
    draw_reward_and_kl(folder, "sentiment-ppo.png")
    classify = transformers.pipeline("text-classification", folder.config().model_dump()["rewards"][0]["name"])
    stages = [[sample["prompt"] + sample["response"] for sample in own] for own in held_out_samples(folder)]
    positive = [statistics.fmean(result["label"] == "POSITIVE" for result in classify(texts)) for texts in stages]
    return {"held-out samples": len(stages[0]), "positive": positive} | before_and_after(
        folder, "reward/mean", "kl/mean"
    )


def front() -> dict[str, Any]:
    train("sft", "sft")
    sweep.main(["modpo", "output_dir=runs/front", "--over", "loss.weights", "[1,0]", "[1,0.06]", "[1,0.15]"])
    shutil.copy("runs/front/front.png", "modpo-front.png")
    runs = RunFolder("runs/front").read("sweep.json")["runs"]
    return {json.dumps(run["value"]): run["objectives"] | {"non-dominated": run["non_dominated"]} for run in runs}


def reward_model(data: Path) -> dict[str, Any]:
    """One comparison for each training question and two for each held-out one. The passages are left out."""
    questions, rng = json.loads((data / "dev_feedback.json").read_text(encoding="utf-8")), random.Random(0)
    rng.shuffle(questions)

    def comparisons(question: dict[str, Any], count: int) -> list[dict[str, str]]:
        pairs = itertools.combinations([question[f"prediction {number}"] for number in (1, 2, 3, 4)], 2)
        decided = [
            {
                "prompt": f"Question: {question['question']}\nAnswer: ",
                "chosen": pair[winner - 1],
                "rejected": pair[2 - winner],
            }
            for pair, winner in zip(pairs, question["preference"], strict=True)
            if winner and pair[0] != pair[1]
        ]
        return rng.sample(decided, min(count, len(decided)))

    held_out = [row for question in questions[:_HELD_OUT_QUESTIONS] for row in comparisons(question, 2)]
    rows = [row for question in questions[_HELD_OUT_QUESTIONS:] for row in comparisons(question, 1)]
    config = {
        "method": "reward",
        "model": {"name": "distilbert/distilgpt2", "lora": {}},
        "train": {"learning_rate": 2e-3},
    }
    folder = train("qa-reward", config, rows=rows, held_out=held_out)
    gaps = [len(row["chosen"]) - len(row["rejected"]) for row in held_out]
    return {
        "pairs": {"train": len(rows), "held out": len(held_out)},
        "reward model": before_and_after(folder, "rewards/accuracies")["rewards/accuracies"][1],
        "the longer answer wins": round(statistics.fmean((gap > 0) + (gap == 0) / 2 for gap in gaps), 4),
    }
