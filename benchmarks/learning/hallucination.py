"""mDPO's claim: where wording gives away the better answer, DPO neglects the picture, and mDPO makes up less.

All arms have one start, the same pairs and the same rate, and nothing is tuned. There are two measures on the test
scenes. The first is the errors in a greedy description: shapes that it makes up, plus shapes that it misses. The second
is the share of pairs with equal openings whose right answer is the likelier.

The start sees the shapes if its descriptions fit their own scenes clearly better than the next scene. The paper's media
term works here if "mDPO" clearly beats "DPO with the anchor" on the first measure. If only "mDPO with replaced shapes"
does, crops are too easy a contrast. If neither does, there is no effect that this scale can detect.
"""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from benchmarks.learning import commands, spread
from benchmarks.learning.scenes import Scenes, named_in
from forktune.engine.commands.model_or_run import ModelOrRun
from forktune.engine.config.schema import Data, DataSource
from forktune.engine.distributed.micro_batches import score_forks
from forktune.engine.inputs.reading import Reading, read_options
from forktune.engine.store.folder import RunFolder
from forktune.engine.store.opening import open_run

_MODEL = {"name": "HuggingFaceTB/SmolVLM-256M-Instruct", "lora": {}, "processor": {"do_image_splitting": False}}
_SEEDS = 3
_RATE = 2e-4
_START_SCENES = 240
_PAIRS = 96
_TEST_SCENES = 100
_GIVEN_AWAY = 0.75  # of the pairs that are trained on
_ANSWER_TOKENS = 20

_ANCHORED = "DPO with the anchor"
# Each arm's settings, and its columns.
_ARMS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "DPO": ({"method": "dpo"}, {}),
    "DPO without pictures": ({"method": "dpo"}, {"images": None}),
    _ANCHORED: ({"method": "mdpo", "loss": {"media_weight": 0.0}}, {}),
    "mDPO": ({"method": "mdpo"}, {}),
    "mDPO with replaced shapes": ({"method": "mdpo"}, {"corrupted_images": "replaced"}),
}
_COMPARED = [
    *((arm, "start") for arm in _ARMS),
    *((arm, "DPO") for arm in list(_ARMS)[1:]),
    *((arm, _ANCHORED) for arm in ("mDPO", "mDPO with replaced shapes")),
]
_MEASURES = ("errors", "pair accuracy")

Scores = dict[str, np.ndarray]  # each [test scenes], or [seeds, test scenes]


def run(seed: int = 0) -> dict[str, Any]:
    trial = Trial(Path(f"runs/hallucination-{seed}"), seed)
    start = trial.start()
    of_start = trial.descriptions(start)
    own, of_next = (trial.errors(texts)["errors"][None] for texts in (of_start, of_start[1:] + of_start[:1]))

    jobs = [(arm, one) for one in range(seed * _SEEDS, (seed + 1) * _SEEDS) for arm in _ARMS]
    runs = commands.side_by_side(lambda job: trial.train(*job, start), jobs)
    commands.side_by_side(trial.descriptions, runs.values())
    by_arm = {"start": [start]} | {arm: [one for job, one in runs.items() if job[0] == arm] for arm in _ARMS}
    scores = {arm: _stacked([trial.scores(one) for one in own_runs]) for arm, own_runs in by_arm.items()}
    result = {
        "the start's errors on the next scene − on its own": spread.paired_difference(of_next, own),
        "arms": {arm: {name: spread.over_seeds(values) for name, values in of.items()} for arm, of in scores.items()},
        "differences": {
            f"{arm} − {other}": {
                name: spread.paired_difference(scores[arm][name], scores[other][name]) for name in _MEASURES
            }
            for arm, other in _COMPARED
        },
    }
    _draw(result["arms"], commands.plot_file("hallucination", seed))
    return result


class Trial:
    def __init__(self, folder: Path, seed: int) -> None:
        scenes = Scenes(folder / "data", seed)
        self.folder, self.seed = folder, seed
        self.rows = {
            "start": scenes.with_partners(_START_SCENES),
            "pairs": scenes.pairs(_PAIRS, "pairs", _GIVEN_AWAY),
            "test": scenes.pairs(_TEST_SCENES, "test", given_away=0),
        }
        self.files = {
            name: commands.write_rows(scenes.folder / f"{name}.jsonl", own) for name, own in self.rows.items()
        }

    def start(self) -> RunFolder:
        config = {"method": "sft", "seed": self.seed, "model": _MODEL, "data": {"train": self.files["start"]}}
        return commands.train(self.folder / "start", config | {"train": {"learning_rate": 1e-3, "batch_size": 4}})

    def train(self, arm: str, seed: int, start: RunFolder) -> RunFolder:
        settings, columns = _ARMS[arm]
        config = settings | {
            "seed": seed,
            "model": _MODEL | {"name": str(start.path)},
            "data": {"train": {"path": self.files["pairs"], "columns": columns}, "ignore": _unused(columns)},
            "train": {"learning_rate": _RATE, "batch_size": 4, "warmup_steps": 0.1},
        }
        return commands.train(self.folder / f"{arm.replace(' ', '-')}-{seed}", config)

    def descriptions(self, run: RunFolder) -> list[str]:
        config = {
            "model": {"name": str(run.path)},
            "data": {"train": self.files["test"], "ignore": _unused({})},
            "rollout": {"max_new_tokens": _ANSWER_TOKENS},
        }
        rows = commands.sample(run.path.with_name(f"{run.path.name}-test.jsonl"), config, "--greedy")
        by_picture = {Path(row["images"][0]).name: row["completion"] for row in rows}  # an empty one is not written
        return [by_picture.get(row["images"][0], "") for row in self.rows["test"]]

    def errors(self, descriptions: list[str]) -> Scores:
        scenes = [
            (named_in(text), set(row["shapes"])) for text, row in zip(descriptions, self.rows["test"], strict=True)
        ]
        made_up = np.array([len(named - present) for named, present in scenes])
        missed = np.array([len(present - named) for named, present in scenes])
        return {"errors": made_up + missed, "made up": made_up, "missed": missed}

    def scores(self, run: RunFolder) -> Scores:
        return self.errors(self.descriptions(run)) | {"pair accuracy": self._prefers_chosen(run)}

    def _prefers_chosen(self, run: RunFolder) -> np.ndarray:
        """`evaluate` would also score the start again, and both models with other pictures."""
        model = ModelOrRun(*open_run(str(run.path)), max_length=None)
        data = Data(ignore=_unused({}))
        reading = Reading(data, model.renderer, read_options(data, model.renderer, "pair"))
        rows = reading.rows([DataSource(path=self.files["test"])], None)
        models = model.load("tuned", rows)
        margins = []
        for row in rows:
            (scores,) = score_forks(models.batcher, models.policy, model.renderer.forks(row))
            chosen, rejected = scores.logprobs.sum(-1)
            margins.append(float(chosen - rejected))
        return (np.array(margins) > 0).astype(float)


def _unused(columns: dict[str, Any]) -> list[str]:
    return [] if "replaced" in columns.values() else ["replaced"]


def _stacked(by_seed: list[Scores]) -> Scores:
    return {name: np.stack([own[name] for own in by_seed]) for name in by_seed[0]}


def _draw(arms: dict[str, Any], file: str) -> None:
    figure = Figure(figsize=(9, 2.6), layout="constrained")
    for axes, name in zip(figure.subplots(1, len(_MEASURES), sharey=True), _MEASURES, strict=True):
        for arm, figures in arms.items():
            axes.barh(arm, figures[name]["mean"], color="lightsteelblue")
            axes.plot(figures[name]["by seed"], [arm] * len(figures[name]["by seed"]), "k.")
        axes.set(title="errors in a description" if name == "errors" else name)
    axes.invert_yaxis()
    figure.savefig(file, dpi=90)
