"""mDPO's claim: where wording gives away the better answer, DPO neglects the picture, and mDPO makes up less.

The measures are the share of greedy descriptions that name an absent object, and the share of present objects that they
name. Each method takes the learning rate at which the second minus the first is highest on the validation scenes, with
the first seed. The ablations take mDPO's. The test scenes are scored only after that.
"""

import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from benchmarks.learning import commands, spread
from benchmarks.learning.scenes import Scenes, Shapes, SpokenDigits
from forktune.engine.store.folder import RunFolder

_SEEDS = 3
_RATES = (5e-5, 2e-4)
_PAIRS = 96
_VALIDATION_SCENES = 48
_TEST_SCENES = 100
_ANSWER_TOKENS = 20
_MEASURES = ("hallucination", "coverage")

_BLIND = "DPO without pictures"
_ARMS: dict[str, dict[str, Any]] = {
    "DPO": {"method": "dpo"},
    _BLIND: {"method": "dpo"},
    "mDPO": {"method": "mdpo"},
    "mDPO without the media term": {"method": "mdpo", "loss": {"media_weight": 0.0}},
    "mDPO without the anchor": {"method": "mdpo", "loss": {"anchor_weight": 0.0}},
}

Scores = dict[str, np.ndarray]  # for each measure, [seeds, test scenes]


@dataclass(frozen=True)
class Medium:
    scenes: Scenes
    model: dict[str, Any]
    start_scenes: int
    start_epochs: int
    has_start_for_each_seed: bool
    tuned_arms: tuple[str, ...]
    ablations: tuple[str, ...] = ()


def run(data: Path, seed: int = 0) -> dict[str, Any]:
    root = Path(f"runs/hallucination-{seed}")
    audio_model = root / "whisper-smollm2"
    if not audio_model.exists():
        commands.forktune("assemble", audio_model, "--seconds", 3)
    # At 128 pixels, the starting model learns to ignore the picture.
    # The processor would first enlarge a picture to its `size`.
    small_pictures = {
        "size": {"longest_edge": 256},
        "do_image_splitting": False,
        "max_image_size": {"longest_edge": 256},
        "image_seq_len": 16,
    }
    media = {
        "pictures": Medium(
            Shapes(root / "pictures/data", seed),
            {"name": "HuggingFaceTB/SmolVLM-256M-Instruct", "lora": {}, "processor": small_pictures},
            start_scenes=240,
            start_epochs=1,
            has_start_for_each_seed=True,
            tuned_arms=("DPO", _BLIND, "mDPO"),
            ablations=("mDPO without the media term", "mDPO without the anchor"),
        ),
        "sound": Medium(
            SpokenDigits(root / "sound/data", seed, data / "recordings"),
            {"name": str(audio_model), "lora": {}, "train_projector": True},
            start_scenes=1200,
            start_epochs=1,
            has_start_for_each_seed=False,
            tuned_arms=("DPO", "mDPO"),
        ),
    }
    results = commands.side_by_side(lambda name: Trial(media[name], seed).results(), media)
    _draw(results, commands.plot_file("hallucination", seed))
    return results


class Trial:
    def __init__(self, medium: Medium, seed: int) -> None:
        scenes = medium.scenes
        self.medium = medium
        self.folder = scenes.folder.parent
        self.seeds = range(seed, seed + _SEEDS)
        self.judges = [{"type": name, "column": "objects", "vocabulary": list(scenes.objects)} for name in _MEASURES]
        splits = {
            "start": scenes.with_partners(medium.start_scenes),
            "pairs": scenes.pairs(_PAIRS),
            "validation": scenes.independent(_VALIDATION_SCENES, "validation"),
            "test": scenes.independent(_TEST_SCENES, "test"),
        }
        self.files = {name: commands.write_rows(scenes.folder / f"{name}.jsonl", rows) for name, rows in splits.items()}

    def results(self) -> dict[str, Any]:
        medium = self.medium
        first = self.seeds[0]
        commands.side_by_side(self.start, self.seeds if medium.has_start_for_each_seed else [first])

        grid = [(arm, rate) for rate in _RATES for arm in medium.tuned_arms]
        validated = commands.side_by_side(lambda job: _validation_score(self.train(*job, first)), grid)
        tuning = {arm: {rate: validated[arm, rate] for rate in _RATES} for arm in medium.tuned_arms}
        rates = {arm: max(by_rate, key=by_rate.__getitem__) for arm, by_rate in tuning.items()}
        rates |= dict.fromkeys(medium.ablations, rates["mDPO"])

        seeds = dict.fromkeys(medium.tuned_arms, self.seeds) | dict.fromkeys(medium.ablations, self.seeds[:1])
        jobs = [(arm, rates[arm], seed) for arm in seeds for seed in seeds[arm]]
        tested = commands.side_by_side(lambda job: self.test(self.train(*job)), jobs)
        rows = {arm: [tested[arm, rates[arm], seed] for seed in seeds[arm]] for arm in seeds}
        scores = {"start": _scores(rows["DPO"], "start")} | {arm: _scores(rows[arm], "tuned") for arm in rows}

        compared = [(arm, "start") for arm in medium.tuned_arms]
        compared += [(arm, "DPO") for arm in medium.tuned_arms[1:]] + [(arm, "mDPO") for arm in medium.ablations]
        compared += itertools.combinations(medium.ablations, 2)
        return {
            "coverage − hallucination on the validation scenes": tuning,
            "learning rates": rates,
            "arms": {arm: {name: spread.over_seeds(own[name]) for name in _MEASURES} for arm, own in scores.items()},
            "differences": {f"{arm} − {other}": _differences(scores[arm], scores[other]) for arm, other in compared},
        }

    def start(self, seed: int) -> RunFolder:
        seed = seed if self.medium.has_start_for_each_seed else self.seeds[0]
        config = {
            "method": "sft",
            "seed": seed,
            "model": self.medium.model,
            "data": {"train": self.files["start"]},
            "train": {"learning_rate": 1e-3, "epochs": self.medium.start_epochs, "batch_size": 4},
        }
        return commands.train(self.folder / f"start-{seed}", config)

    def train(self, arm: str, rate: float, seed: int) -> RunFolder:
        source = {"path": self.files["pairs"]} | ({"columns": {"images": None}} if arm == _BLIND else {})
        config: dict[str, Any] = _ARMS[arm] | {
            "seed": seed,
            "model": self.medium.model | {"name": str(self.start(seed).path)},
            "data": {"train": source},
            "train": {"learning_rate": rate, "batch_size": 4, "warmup_steps": 0.1},
        }
        if arm in self.medium.tuned_arms and seed == self.seeds[0]:
            config["eval_rewards"] = self.judges
            config["data"]["eval"] = self.files["validation"]
            config["train"]["eval_max_new_tokens"] = _ANSWER_TOKENS
        return commands.train(self.folder / f"{arm.replace(' ', '-')}-{rate:g}-{seed}", config)

    def test(self, run: RunFolder) -> list[commands.Row]:
        settings = {"data.eval": self.files["test"], "train.eval_max_new_tokens": _ANSWER_TOKENS}
        return commands.evaluate(run, settings | {"eval_rewards": self.judges})


def _validation_score(run: RunFolder) -> float:
    figures = run.read("summary.json")["eval_after"]
    return round(figures["eval/generated/coverage"] - figures["eval/generated/hallucination"], 3)


def _scores(by_seed: list[list[commands.Row]], stage: str) -> Scores:
    return {
        name: np.array([[row[stage][f"eval/generated/{name}"] for row in rows] for rows in by_seed])
        for name in _MEASURES
    }


def _differences(arm: Scores, other: Scores) -> dict[str, Any]:
    """An ablation has only the first seed."""
    return {name: spread.paired_difference(arm[name], other[name][: len(arm[name])]) for name in _MEASURES}


def _draw(results: dict[str, Any], file: str) -> None:
    figure = Figure(figsize=(9, 4), layout="constrained")
    heights = [len(result["arms"]) for result in results.values()]
    panels = figure.subplots(len(results), len(_MEASURES), sharex=True, sharey="row", height_ratios=heights)
    for row, (medium, result) in zip(panels, results.items(), strict=True):
        for axes, name in zip(row, _MEASURES, strict=True):
            for arm, figures in result["arms"].items():
                axes.barh(arm, figures[name]["mean"], color="lightsteelblue")
                axes.plot(figures[name]["by seed"], [arm] * len(figures[name]["by seed"]), "k.")
            axes.set(title=f"{medium}: {name}", xlim=(0, 1))
        row[0].invert_yaxis()
    figure.savefig(file, dpi=90)
