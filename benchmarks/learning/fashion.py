"""Fashion-MNIST: DPO beside mDPO on SmolVLM, and PPO toward descriptions that SigLIP matches to each class."""

import json
import random
from pathlib import Path
from typing import Any

from benchmarks.learning.runs import before_and_after, draw_reward_and_kl, held_out_samples, train

_TRAINED, _HELD_OUT = 12, 6  # pictures of each class


def mdpo(data: Path) -> dict[str, Any]:
    """Both methods get the mdpo recipe's settings and the same pairs: the right class against a random other."""
    classes = {
        folder.name.replace("_", " ").replace("tshirt", "t-shirt"): folder
        for folder in sorted((data / "classes").iterdir())
    }
    rng, splits = random.Random(0), ([], [])  # type: ignore[var-annotated]
    for name, pictures in classes.items():
        for number, path in enumerate(sorted(pictures.glob("*.png"))[: _TRAINED + _HELD_OUT]):
            other = rng.choice([candidate for candidate in classes if candidate != name])
            answers = {"chosen": f"{name.capitalize()}.", "rejected": f"{other.capitalize()}."}
            splits[number >= _TRAINED].append({"prompt": "Name this item.", "images": [str(path)], **answers})
    results: dict[str, Any] = {"pairs": {"train": len(splits[0]), "held out": len(splits[1])}}
    for method in ("dpo", "mdpo"):
        folder = train(f"fashion-{method}", "mdpo", [f"method={method}", "train.eval_samples=0"], *splits)
        results[method] = before_and_after(folder, "logps/accuracies", "media_reliance", "logps/chosen")
    return results


def clip(data: Path) -> dict[str, Any]:
    classes = json.dumps(str(data / "classes"))
    keys = ("data.train.classes", "data.eval.classes", "rewards.0.images")
    folder = train("fashion-clip", "ppo-clip", [*(f"{key}={classes}" for key in keys), "rewards.0.images_per_class=16"])
    draw_reward_and_kl(folder, "fashion-clip.png")
    before, after = held_out_samples(folder)
    step = folder.config().rollout.samples_per_prompt
    samples = {
        one["prompt"]: [one["response"], other["response"]]
        for one, other in zip(before[::step], after[::step], strict=True)
    }
    return before_and_after(folder, "reward/mean", "kl/mean") | {"first sample of each prompt": samples}
