"""MODPO's claim: a front at least as good as that of PPO on the same weighted objectives, for a third of the compute.

Both maximise w × taste + (1 − w) × health − beta × KL. They have the same start, the same reward model for health, and
as many answers, which each sees twice. MODPO has the comparisons of taste, and PPO a reward model trained on those.
The measure is that objective by the true values, on samples for the test prompts, and its mean over the weights.

Each of three seeds has its own comparisons, start and reward models, and two values of `--seed` share no seed.
The first seed tries every learning rate at every weight, and is scored by the same measure on validation prompts.
"""

import itertools
import random
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from benchmarks.learning import commands, menus, spread
from forktune.engine.store.folder import RunFolder

_RATES = {"modpo": (3e-5, 1e-4, 3e-4), "ppo": (3e-4, 1e-3, 3e-3)}
_METHODS = tuple(_RATES)
_WEIGHTS = (0.1, 0.5, 0.9)  # of taste, as in the paper's safety experiment
_SEEDS = 3
_BETA = 0.5
_PAIRS = 384
_ANSWERS_A_STEP = 32
_PASSES = 2
_ANSWER_TOKENS = 8
_PROMPTS = 64
_HELD_OUT = {"validation": menus.prompts(_PROMPTS, first=400), "test": menus.prompts(_PROMPTS, first=500)}
_SAMPLES = 4  # for each of those prompts
_JUDGED = ("taste", "health", "kl")

Scores = dict[str, np.ndarray]  # for each of those, [prompts] or [seeds, prompts]


def run(seed: int = 0) -> dict[str, Any]:
    seeds = range(seed * _SEEDS, (seed + 1) * _SEEDS)
    trials = list(commands.side_by_side(Trial, seeds).values())
    arms = [(method, weight) for weight in _WEIGHTS for method in _METHODS]
    validated = commands.side_by_side(lambda arm: trials[0].validate(*arm), arms)
    rates = {arm: spread.lowest_among_best(validated[arm]) for arm in arms}

    def test(method: str, weight: float) -> Scores:
        by_seed = commands.side_by_side(lambda trial: trial.test(method, weight, rates[method, weight]), trials)
        return {name: np.stack([own[name] for own in by_seed.values()]) for name in _JUDGED}

    tested = commands.side_by_side(lambda arm: test(*arm), arms)
    objectives = {(method, weight): _objective(tested[method, weight], weight) for method, weight in arms}
    front: dict[float, dict[str, Any]] = {}
    for weight in _WEIGHTS:
        best = menus.best_policy(weight, _BETA)
        front[weight] = {"best possible": best | {"objective": _objective(best, weight)}}
        for method in _METHODS:
            arm = method, weight
            scores = tested[arm] | {"objective": objectives[arm]}
            front[weight][method] = {name: spread.over_seeds(values) for name, values in scores.items()}
            front[weight][method]["validation"] = {rate: round(own.mean(), 3) for rate, own in validated[arm].items()}
            front[weight][method]["learning rate"] = rates[arm]
        front[weight]["modpo − ppo"] = spread.paired_difference(objectives["modpo", weight], objectives["ppo", weight])

    overall = [np.mean([objectives[method, weight] for weight in _WEIGHTS], axis=0) for method in _METHODS]
    result = {
        "front": front,
        "modpo − ppo, over all weights": spread.paired_difference(*overall),
        "seconds for a model": {method: trials[0].seconds(method, rates[method, 0.5]) for method in _METHODS},
    }
    _draw(result, commands.plot_file("modpo-against-ppo", seed))
    return result


class Trial:
    """One seed's data, start and reward models, and the runs that share them."""

    def __init__(self, seed: int) -> None:
        folder = Path(f"runs/modpo-against-ppo/{seed}")
        rng = random.Random(seed)
        prompts = menus.prompts(_PAIRS, first=0)
        two_menus = [(row, [menus.any_menu(rng), menus.any_menu(rng)]) for row in prompts]
        splits = {
            "start": [row | {"completion": menus.any_menu(rng)} for row in prompts * 2],
            "taste": [row | menus.comparison(pair, menus.taste, rng) for row, pair in two_menus],
            "health": [row | menus.comparison(pair, menus.health, rng) for row, pair in two_menus],
            "prompts": prompts,
            **_HELD_OUT,
        }
        self.seed = seed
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

    def validate(self, method: str, weight: float) -> dict[float, np.ndarray]:
        """Return each learning rate's objective, [prompts]."""

        def objective(rate: float) -> np.ndarray:
            return _objective(self._sampled_scores(method, weight, rate, "validation"), weight)

        return commands.side_by_side(objective, _RATES[method])

    def test(self, method: str, weight: float, rate: float) -> Scores:
        return self._sampled_scores(method, weight, rate, "test")

    def seconds(self, method: str, rate: float) -> float:
        """Time one more run, which is alone on the machine."""
        timed = commands.train(self.folder / f"timed-{method}", self._config(method, 0.5, rate), is_timed=True)
        return round(timed.read("summary.json")["train_seconds"], 1)

    def _config(self, method: str, weight: float, rate: float) -> dict[str, Any]:
        config: dict[str, Any] = {"method": method, "seed": self.seed, "model": {"name": self.start, "lora": {}}}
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
        return config

    def _sampled_scores(self, method: str, weight: float, rate: float, split: str) -> Scores:
        run = commands.train(self.folder / f"{method}-{weight}-{rate:g}", self._config(method, weight, rate))
        truths = [{"type": "python", "function": f"{menus.__file__}:{name}"} for name in ("taste", "health")]
        # The mean of a model's own implicit reward over its samples is its KL.
        kl = {"type": "implicit", "name": str(run.path), "reference": self.start, "beta": 1.0, "label": "kl"}
        config = {
            "seed": self.seed,
            "model": {"name": str(run.path)},
            "data": {"train": self.files[split]},
            "rewards": [*truths, kl],
            "rollout": {"samples_per_prompt": _SAMPLES, "max_new_tokens": _ANSWER_TOKENS},
        }
        rows = commands.sample(run.path.with_name(f"{run.path.name}-{split}.jsonl"), config)
        # An empty answer is not written, and is worth nothing. Nor is a prompt whose answers are all empty.
        totals = {name: np.zeros(_PROMPTS) for name in _JUDGED}
        places = {row["prompt"]: place for place, row in enumerate(_HELD_OUT[split])}
        for row, name in itertools.product(rows, _JUDGED):
            totals[name][places[row["prompt"]]] = sum(one["rewards"][name] for one in row["answers"])
        return {name: total / _SAMPLES for name, total in totals.items()}

    def _reward_model(self, name: str, scale: float = 1.0) -> dict[str, Any]:
        return {"type": "classifier", "name": str(self.reward_models[name].path), "label": name, "scale": scale}


def _objective(scores: dict[str, Any], weight: float) -> Any:
    return weight * scores["taste"] + (1 - weight) * scores["health"] - _BETA * scores["kl"]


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
    axes.legend()
    figure.savefig(file, dpi=90)
