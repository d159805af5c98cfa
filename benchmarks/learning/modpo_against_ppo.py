"""MODPO's claim: a front at least as good as that of PPO on the same weighted objectives, for a third of the compute.

Both maximise w × taste + (1 − w) × health − beta × KL. They have the same start, the same reward model for health, and
as many answers, which each sees twice. MODPO has the comparisons of taste, and PPO a reward model trained on those.
Each takes the learning rate that does best by the reward models at w = 0.5, on validation prompts with the first seed.
The measure is that objective by the true values, on samples for the test prompts.
"""

import random
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from benchmarks.learning import commands, menus, spread
from forktune.engine.store.folder import RunFolder

_METHODS = ("modpo", "ppo")
_WEIGHTS = (0.1, 0.5, 0.9)  # of taste, as in the paper's safety experiment
_RATES = (1e-4, 3e-4, 1e-3)
_SEEDS = 2
_BETA = 0.5
_PAIRS = 384
_ANSWERS_A_STEP = 32
_PASSES = 2
_ANSWER_TOKENS = 8
_SAMPLES = 4  # for each validation or test prompt
_JUDGED = ("taste", "health", "kl")

Scores = dict[str, np.ndarray]  # for each of those, [prompts] or [seeds, prompts]


def run(seed: int = 0) -> dict[str, Any]:
    trial = Trial(Path(f"runs/modpo-against-ppo-{seed}"), seed)
    seeds = range(seed, seed + _SEEDS)
    grid = [(method, rate) for rate in _RATES for method in _METHODS]
    validated = commands.side_by_side(lambda job: trial.validation_score(*job, seed), grid)
    tuning = {method: {rate: validated[method, rate] for rate in _RATES} for method in _METHODS}
    rates = {method: max(by_rate, key=by_rate.__getitem__) for method, by_rate in tuning.items()}

    jobs = [(method, rates[method], weight, one) for one in seeds for weight in _WEIGHTS for method in _METHODS]
    tested = commands.side_by_side(lambda job: trial.test(trial.train(*job)), jobs)
    front: dict[float, dict[str, Any]] = {}
    objectives: dict[str, list[np.ndarray]] = {method: [] for method in _METHODS}  # [seeds, prompts] for each weight
    for weight in _WEIGHTS:
        best = menus.best_policy(weight, _BETA)
        front[weight] = {"best possible": best | {"objective": _objective(best, weight)}}
        for method in _METHODS:
            by_seed = [tested[method, rates[method], weight, one] for one in seeds]
            scores = {name: np.stack([own[name] for own in by_seed]) for name in _JUDGED}
            objectives[method].append(_objective(scores, weight))
            scores["objective"] = objectives[method][-1]
            front[weight][method] = {name: spread.over_seeds(values) for name, values in scores.items()}
        front[weight]["modpo − ppo"] = spread.paired_difference(objectives["modpo"][-1], objectives["ppo"][-1])

    seconds = {method: [_seconds(trial.train(*job)) for job in jobs if job[0] == method] for method in _METHODS}
    result = {
        "objective by the reward models on the validation prompts": tuning,
        "learning rates": rates,
        "start": {name: round(values.mean(), 3) for name, values in trial.test(RunFolder(trial.start)).items()},
        "front": front,
        "modpo − ppo, over all weights": spread.paired_difference(*(np.mean(objectives[one], 0) for one in _METHODS)),
        "seconds for each model": seconds,
        "seconds for each reward model": {name: _seconds(run) for name, run in trial.reward_models.items()},
    }
    _draw(result, commands.plot_file("modpo-against-ppo", seed))
    return result


class Trial:
    def __init__(self, folder: Path, seed: int) -> None:
        rng = random.Random(seed)
        prompts = menus.prompts(_PAIRS, first=0)
        two_menus = [(row, [menus.any_menu(rng), menus.any_menu(rng)]) for row in prompts]
        splits = {
            "start": [row | {"completion": menus.any_menu(rng)} for row in prompts * 2],
            "taste": [row | menus.comparison(pair, menus.taste, rng) for row, pair in two_menus],
            "health": [row | menus.comparison(pair, menus.health, rng) for row, pair in two_menus],
            "prompts": prompts,
            "validation": menus.prompts(32, first=400),
            "test": menus.prompts(64, first=500),
        }
        self.folder = folder
        self.files = {name: commands.write_rows(folder / f"data/{name}.jsonl", rows) for name, rows in splits.items()}

        def first_stage(method: str, name: str, model: str, epochs: int) -> RunFolder:
            config = {"method": method, "seed": seed, "model": {"name": model, "lora": {}}}
            settings = {"learning_rate": 1e-3, "batch_size": 16, "epochs": epochs}
            return commands.train(folder / name, config | {"data": {"train": self.files[name]}, "train": settings})

        self.start = str(first_stage("sft", "start", "distilbert/distilgpt2", 1).path)
        self.reward_models = commands.side_by_side(
            lambda name: first_stage("reward", name, self.start, _PASSES), ("taste", "health")
        )

    def train(self, method: str, rate: float, weight: float, seed: int) -> RunFolder:
        config: dict[str, Any] = {"method": method, "seed": seed, "model": {"name": self.start, "lora": {}}}
        if method == "modpo":
            config |= {
                "data": {"train": self.files["taste"]},
                "loss": {"beta": _BETA, "weights": [weight, 1 - weight]},
                "rewards": [self._reward_model("health")],
                "train": {"learning_rate": rate, "batch_size": _ANSWERS_A_STEP // 4, "epochs": _PASSES},
            }
        else:
            config |= {
                "data": {"train": self.files["prompts"]},
                "rewards": [self._reward_model("taste", weight), self._reward_model("health", 1 - weight)],
                "rollout": {"max_new_tokens": _ANSWER_TOKENS},
                "kl": {"coef": _BETA, "target": None},
                "ppo": {"epochs": _PASSES, "minibatch_size": _ANSWERS_A_STEP // 2, "center_scores": True},
                "train": {"learning_rate": rate, "batch_size": _ANSWERS_A_STEP, "epochs": 2},  # a pair has two answers
            }
        return commands.train(self.folder / f"{method}-{rate:g}-{weight}-{seed}", config, is_timed=True)

    def validation_score(self, method: str, rate: float, seed: int) -> float:
        rewards = [self._reward_model("taste"), self._reward_model("health")]
        scores = self._sampled_scores(self.train(method, rate, 0.5, seed), "validation", rewards)
        return round(float(_objective(scores, 0.5).mean()), 3)

    def test(self, run: RunFolder) -> Scores:
        judges = [{"type": "python", "function": f"{menus.__file__}:{name}"} for name in ("taste", "health")]
        return self._sampled_scores(run, "test", judges)

    def _sampled_scores(self, run: RunFolder, split: str, rewards: list[dict[str, Any]]) -> Scores:
        """The mean of a model's own implicit reward over its samples is its KL."""
        kl = {"type": "implicit", "name": str(run.path), "reference": self.start, "beta": 1.0, "label": "kl"}
        config = {
            "seed": run.config().seed,
            "model": {"name": str(run.path)},
            "data": {"train": self.files[split]},
            "rewards": [*rewards, kl],
            "rollout": {"samples_per_prompt": _SAMPLES, "max_new_tokens": _ANSWER_TOKENS},
        }
        rows = commands.sample(run.path.with_name(f"{run.path.name}-{split}.jsonl"), config)
        # An empty answer is not written, and is worth nothing.
        return {
            name: np.array([sum(one["rewards"][name] for one in row["answers"]) / _SAMPLES for row in rows])
            for name in _JUDGED
        }

    def _reward_model(self, name: str, scale: float = 1.0) -> dict[str, Any]:
        return {"type": "classifier", "name": str(self.reward_models[name].path), "label": name, "scale": scale}


def _objective(scores: dict[str, Any], weight: float) -> Any:
    return weight * scores["taste"] + (1 - weight) * scores["health"] - _BETA * scores["kl"]


def _seconds(run: RunFolder) -> float:
    return round(run.read("summary.json")["train_seconds"], 1)


def _draw(result: dict[str, Any], file: str) -> None:
    figure = Figure(figsize=(5, 4), layout="constrained")
    axes = figure.subplots(subplot_kw={"xlabel": "taste", "ylabel": "health"})
    best = [menus.best_policy(weight, _BETA) for weight in np.linspace(0, 1, 21)]
    axes.plot([one["taste"] for one in best], [one["health"] for one in best], ":", color="grey", label="best possible")
    for method in _METHODS:
        taste, health = ([point[method][name] for point in result["front"].values()] for name in ("taste", "health"))
        (line,) = axes.plot([one["mean"] for one in taste], [one["mean"] for one in health], label=method.upper())
        by_seed = ([value for one in values for value in one["by seed"]] for values in (taste, health))
        axes.plot(*by_seed, ".", color=line.get_color())
    axes.plot(result["start"]["taste"], result["start"]["health"], "kx", label="start")
    axes.legend()
    figure.savefig(file, dpi=90)
