"""Run one learning experiment, and write its figures. It resumes, and reuses the runs that are finished."""

import argparse
import contextlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks import reporting
from benchmarks.learning import digits, fashion, online, recipes, text, tools

# Each runs inside --out. Those with a description take that data folder.
_EXPERIMENTS: dict[str, tuple[Callable[..., dict[str, Any]], str | None]] = {
    "recipes": (recipes.run_all, None),
    "sentiment-ppo": (text.sentiment, None),
    "online-methods": (online.five_methods, None),
    "modpo-front": (text.front, None),
    "qa-reward": (text.reward_model, "FineGrainedRLHF's qa_feedback data, which holds dev_feedback.json"),
    "tool-calls": (tools.calls, "LLaMA-Factory's data, which holds glaive_toolcall_en_demo.json"),
    "turns-time": (tools.timing, "LLaMA-Factory's data, which holds glaive_toolcall_en_demo.json"),
    "digits-dpo": (digits.dpo, "the Free Spoken Digit Dataset, which holds recordings/"),
    "digits-ppo": (digits.ppo, "the Free Spoken Digit Dataset, which holds recordings/"),
    "fashion-mdpo": (fashion.mdpo, "Fashion-MNIST pictures, as classes/NAME/*.png"),
    "fashion-clip": (fashion.clip, "Fashion-MNIST pictures, as classes/NAME/*.png"),
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.learning", description=__doc__)
    parser.add_argument("experiment", choices=_EXPERIMENTS)
    parser.add_argument("data", nargs="?", type=Path, help="the data folder, for the experiments that need one")
    parser.add_argument("--out", type=Path, default=Path("runs/learning"), help="default: runs/learning")
    given = parser.parse_args()
    experiment, needs = _EXPERIMENTS[given.experiment]
    if needs and not (given.data and given.data.is_dir()):
        parser.error(f"{given.experiment} needs the folder of {needs}")
    if given.data and not needs:
        parser.error(f"{given.experiment} generates its data, and takes no folder")
    folders = [given.data.resolve()] if needs else []
    given.out.mkdir(parents=True, exist_ok=True)
    with contextlib.chdir(given.out):
        result = experiment(*folders)
    reporting.write_json(given.out / f"{given.experiment}.json", result)
    print(json.dumps(result, indent=1, ensure_ascii=False))


if __name__ == "__main__":
    main()
