"""The claim of "If CLIP Could Talk": descriptions that are tuned toward a contrastive model classify better with it.

The run is the `mistral-7b-clip-ppo` recipe with small models, and is not tuned. The measure is the accuracy on pictures
that the reward never saw, when a class is the mean embedding of its 25 descriptions. Plain transformers computes that.
"""

import shutil
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor
from torch.nn.functional import normalize

from benchmarks.learning import commands, spread
from forktune.engine.config import dump_config
from forktune.engine.reports.page import curve
from forktune.engine.store.folder import RunFolder
from forktune.engine.store.own_settings import load_config

_SCORER = "google/siglip-base-patch16-224"
_SEEDS = 2
_STEPS = 80
_REWARD_PICTURES = 16  # of each class
_HELD_OUT_PICTURES = 30

Descriptions = list[list[str]]  # for each class


def run(data: Path, seed: int = 0) -> dict[str, Any]:
    root = Path(f"runs/clip-descriptions-{seed}")
    held_out = _split_pictures(data / "classes", root / "classes", seed)
    names = list(held_out)
    seeds = range(seed * _SEEDS, (seed + 1) * _SEEDS)
    runs = list(commands.side_by_side(lambda one: _train(root, one), seeds).values())

    scorer = _Scorer()
    pictures = torch.stack([scorer.pictures(files) for files in held_out.values()])  # [classes, pictures, D]
    texts = {
        "class names": [[[name] for name in names]],
        "a photo of a CLASS": [[[f"a photo of a {name}."] for name in names]],
        "start": [_descriptions(one, "start", names) for one in runs],
        "tuned": [_descriptions(one, "tuned", names) for one in runs],
    }
    # For each kind of text and each seed, [classes, texts, D].
    embedded = {kind: [torch.stack([scorer.texts(own) for own in one]) for one in texts[kind]] for kind in texts}
    right = {kind: np.stack([_is_classified_rightly(pictures, one) for one in embedded[kind]]) for kind in texts}

    result: dict[str, Any] = {
        "mean reward in each fifth of the run": [_by_fifths(one) for one in runs],
        "KL at the last step": [round(curve(one, "kl/mean")[-1][1], 2) for one in runs],
        "accuracy": {kind: spread.over_seeds(own) for kind, own in right.items()},
        "differences": {
            f"tuned − {kind}": spread.paired_difference(right["tuned"], right[kind]) for kind in list(texts)[:-1]
        },
        "first tuned description": {name: own[0] for name, own in zip(names, texts["tuned"][0], strict=True)},
    }
    _draw(runs, result["accuracy"], commands.plot_file("clip-descriptions", seed))
    return result


def _split_pictures(classes: Path, for_reward: Path, seed: int) -> dict[str, list[Path]]:
    """Copy some of each class's pictures for the reward, and return others, by the class's name."""
    held_out = {}
    for folder in sorted(classes.iterdir()):
        files = sorted(folder.glob("*.png"))
        np.random.default_rng(seed).shuffle(files)
        own_folder = for_reward / folder.name.replace("tshirt", "t-shirt")
        own_folder.mkdir(parents=True, exist_ok=True)
        for file in files[:_REWARD_PICTURES]:
            shutil.copy(file, own_folder)
        held_out[own_folder.name.replace("_", " ")] = files[_REWARD_PICTURES:][:_HELD_OUT_PICTURES]
    return dict(sorted(held_out.items()))


def _train(root: Path, seed: int) -> RunFolder:
    classes = str(root / "classes")
    changes = {
        "seed": seed,
        "model": {"name": "HuggingFaceTB/SmolLM2-135M", "lora": {}},
        "data.train.classes": classes,
        "rewards": [{"type": "clip", "name": _SCORER, "images": classes}],
        "rollout.max_new_tokens": 12,
        "ppo": {"epochs": 1, "minibatch_size": 8, "center_scores": True},
        "train": {"batch_size": 16, "steps": _STEPS, "learning_rate": 5e-4, "schedule": "constant"},
    }
    config = load_config("mistral-7b-clip-ppo", commands.overrides(changes))
    return commands.train(root / f"ppo-{seed}", dump_config(config))


def _samples(run: RunFolder, stage: str) -> list[commands.Row]:
    """Sample the starting or the tuned model once for each class and template."""
    tree = dump_config(run.config())
    config = {
        "seed": tree["seed"],
        "model": {"name": str(run.path) if stage == "tuned" else tree["model"]["name"]},
        "data": {"train": tree["data"]["train"]},
        "rollout": {"samples_per_prompt": 1, "max_new_tokens": tree["rollout"]["max_new_tokens"]},
    }
    return commands.sample(run.path.with_name(f"{run.path.name}-{stage}.jsonl"), config)


def _descriptions(run: RunFolder, stage: str, names: list[str]) -> Descriptions:
    source: Any = run.config().data.train
    by_prompt = {row["prompt"]: row["completion"] for row in _samples(run, stage)}  # an empty one is not written
    return [[by_prompt.get(template.replace("{class}", name), "") for template in source.templates] for name in names]


class _Scorer:
    def __init__(self) -> None:
        self.model = transformers.AutoModel.from_pretrained(_SCORER)
        self.processor = transformers.AutoProcessor.from_pretrained(_SCORER)

    @torch.no_grad()
    def pictures(self, files: list[Path]) -> Tensor:
        inputs = self.processor(images=[Image.open(file).convert("RGB") for file in files], return_tensors="pt")
        return normalize(self.model.get_image_features(**inputs).pooler_output, dim=-1)

    @torch.no_grad()
    def texts(self, texts: list[str]) -> Tensor:
        ids = self.processor.tokenizer(texts, padding="max_length", truncation=True, return_tensors="pt").input_ids
        return normalize(self.model.get_text_features(ids).pooler_output, dim=-1)


def _is_classified_rightly(pictures: Tensor, texts: Tensor) -> np.ndarray:
    """From [classes, pictures, D] and [classes, texts, D] to a 0 or 1 for each picture."""
    predicted = (pictures @ normalize(texts.mean(1), dim=-1).T).argmax(-1)  # [classes, pictures]
    return (predicted == torch.arange(len(pictures))[:, None]).flatten().float().numpy().astype(float)


def _by_fifths(run: RunFolder) -> list[float]:
    rewards = np.array([reward for _, reward in curve(run, "reward/mean")])
    return rewards.reshape(5, -1).mean(1).round(2).tolist()


def _draw(runs: list[RunFolder], accuracy: dict[str, Any], file: str) -> None:
    figure = Figure(figsize=(9, 2.8), layout="constrained")
    *of_curves, of_accuracy = figure.subplots(1, 3)
    for axes, key in zip(of_curves, ("reward/mean", "kl/mean"), strict=True):
        for run in runs:
            axes.plot(*zip(*curve(run, key), strict=True))
        axes.set(title=key, xlabel="step")
    for kind, own in accuracy.items():
        of_accuracy.barh(kind, own["mean"], color="lightsteelblue")
        of_accuracy.plot(own["by seed"], [kind] * len(own["by seed"]), "k.")
    of_accuracy.set(title="held-out accuracy", xlim=(0, 1))
    of_accuracy.invert_yaxis()
    figure.savefig(file, dpi=90)
