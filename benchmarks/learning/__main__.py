"""Run one learning experiment, and write its figures. It resumes, and reuses the runs that are finished."""

import argparse
import contextlib
import inspect
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import reporting
from benchmarks.learning import (
    agents,
    clip_descriptions,
    digits,
    distillation,
    hallucination,
    modpo_against_ppo,
    online,
    speech_and_video,
    text,
    tools,
)


class Experiment(NamedTuple):
    function: Callable[..., dict[str, Any]]  # it runs inside --out, and takes those options that it has parameters for
    data: str | None = None  # what its data folder must be


_FSDD = "the Free Spoken Digit Dataset, which holds recordings/"
_FASHION = "Fashion-MNIST pictures, as classes/NAME/*.png"
_TOOLS = "LLaMA-Factory's data, which holds glaive_toolcall_en_demo.json"
_EXPERIMENTS = {
    "hallucination": Experiment(hallucination.run),
    "modpo-against-ppo": Experiment(modpo_against_ppo.run),
    "clip-descriptions": Experiment(clip_descriptions.run, _FASHION),
    "sentiment-ppo": Experiment(text.sentiment),
    "online-methods": Experiment(online.five_methods),
    "lookups": Experiment(agents.lookups),
    "zoom": Experiment(agents.zoom),
    "distill-sums": Experiment(distillation.sums),
    "distill-speech": Experiment(distillation.speech, _FSDD),
    "whisper-digits": Experiment(speech_and_video.speech, _FSDD),
    "video-motion": Experiment(speech_and_video.motion),
    "tool-calls": Experiment(tools.calls, _TOOLS),
    "digits-dpo": Experiment(digits.dpo, _FSDD),
    "digits-ppo": Experiment(digits.ppo, _FSDD),
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.learning", description=__doc__)
    parser.add_argument("experiment", choices=_EXPERIMENTS)
    parser.add_argument("data", nargs="?", type=Path, help="the data folder, for the experiments that need one")
    parser.add_argument("--out", type=Path, default=Path("runs/learning"), help="default: runs/learning")
    parser.add_argument("--seed", type=int, help="other data and other runs, in the first three (default: 0)")
    given = parser.parse_args()
    experiment, needs = _EXPERIMENTS[given.experiment]
    if needs and not (given.data and given.data.is_dir()):
        parser.error(f"{given.experiment} needs the folder of {needs}")
    if given.data and not needs:
        parser.error(f"{given.experiment} generates its data, and takes no folder")
    options = {} if given.seed is None else {"seed": given.seed}
    if options and "seed" not in inspect.signature(experiment).parameters:
        parser.error(f"{given.experiment} takes no --seed")
    folders = [given.data.resolve()] if needs else []
    given.out.mkdir(parents=True, exist_ok=True)
    with contextlib.chdir(given.out):
        result = experiment(*folders, **options)
    name = f"{given.experiment}-{given.seed}" if given.seed else given.experiment
    reporting.write_json(given.out / f"{name}.json", result)
    print(json.dumps(result, indent=1, ensure_ascii=False))


if __name__ == "__main__":
    main()
