"""PPO toward positive reviews."""

import statistics
from typing import Any

import transformers

from benchmarks.learning.runs import before_and_after, draw_reward_and_kl, held_out_samples, train


def sentiment() -> dict[str, Any]:
    folder = train("ppo-sentiment", "ppo-sentiment")
    draw_reward_and_kl(folder, "sentiment-ppo.png")
    classify = transformers.pipeline("text-classification", folder.config().model_dump()["rewards"][0]["name"])
    stages = [[sample["prompt"] + sample["response"] for sample in own] for own in held_out_samples(folder)]
    positive = [statistics.fmean(result["label"] == "POSITIVE" for result in classify(texts)) for texts in stages]
    return {"held-out samples": len(stages[0]), "positive": positive} | before_and_after(
        folder, "reward/mean", "kl/mean"
    )
