"""What is timed. Only lengths and media sizes matter, so words, pictures and clips are random, but for rankings."""

import dataclasses
import json
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import soundfile
from PIL import Image

from benchmarks.throughput.rankings import ranked_rows

WORDS = (
    "the of and to in is that for it as was with be by on not he this are or his "
    "from at which but have an they you were"
)
LORA = {"r": 16, "alpha": 32}
LEARNING_RATE, PPO_EPOCHS = 1e-5, 4
GRPO_KL = 0.2  # so that this workload has a reference's pass, which `dapo`'s lack


@dataclass(frozen=True)
class Workload:
    model: str  # text, large-vocabulary, hybrid, vision or audio
    method: str
    prompt_words: int  # medians
    answer_words: int
    rows: int
    batch_size: int = 4
    samples: int = 1  # for each prompt
    new_tokens: int = 32
    turns: int = 1  # of an episode, each with `new_tokens` and, but for the last, a tool call
    full_length: bool = False  # no token ends a sample
    trl_micro_batch: int | None = None  # where one was found to be its fastest on a CPU
    against: str | None = "trl"  # a key of VARIANTS, or None for no baseline
    warm: bool = False  # time a second epoch
    ranked: Literal["questions", "passages"] | None = None  # real rows of four answers, with this much of their prompt
    rankings_file: str | None = None  # where those rows are
    teacher: str | None = None  # the preset's, for `distill`
    dtype: str = "auto"  # as `model.dtype`

    @property
    def minibatch_size(self) -> int:
        return self.batch_size // 2 if self.method == "ppo" else self.batch_size * self.samples

    @property
    def start(self) -> "Workload":
        """One step on rows of a few words, whose time is nearly all what a run of any length pays once."""
        short = self if self.turns == 1 else dataclasses.replace(self, turns=2, samples=2)
        return dataclasses.replace(
            short, prompt_words=3, answer_words=3, rows=2, batch_size=2, new_tokens=2, warm=False, ranked=None
        )


MAIN = {
    "dialogue": Workload("text", "dpo", 300, 60, rows=8),
    "long-answers": Workload("text", "dpo", 60, 200, rows=8),
    "vision": Workload("vision", "dpo", 15, 50, rows=4),
    "ppo": Workload("text", "ppo", 60, 200, rows=8, batch_size=8, trl_micro_batch=2),
}
MORE = {
    "grpo": Workload("text", "grpo", 60, 200, rows=2, batch_size=2, samples=8, trl_micro_batch=2),
    "rollouts": Workload("text", "dapo", 165, 3, rows=4, samples=8, new_tokens=128, trl_micro_batch=2),
    "rollouts-full": Workload(
        "text", "dapo", 165, 3, rows=4, samples=8, new_tokens=128, full_length=True, trl_micro_batch=2
    ),
    "episodes": Workload(
        "text", "dapo", 165, 3, rows=2, batch_size=2, samples=8, new_tokens=16, turns=4, trl_micro_batch=2
    ),
    "distill": Workload(
        "text", "distill", 60, 3, rows=16, batch_size=16, new_tokens=128, full_length=True, trl_micro_batch=2
    ),
    "rollouts-vision": Workload(
        "vision", "dapo", 15, 3, rows=2, batch_size=2, samples=4, new_tokens=64, trl_micro_batch=2
    ),
    "mdpo": Workload("vision", "mdpo", 15, 50, rows=4, against="padded-full-logits"),
    "audio": Workload("audio", "dpo", 15, 50, rows=4, against="padded-full-logits"),
    "hybrid": Workload("hybrid", "dpo", 300, 60, rows=8, against="padded"),
    "dialogue-warm": Workload("text", "dpo", 300, 60, rows=8, against=None, warm=True),
    "vision-warm": Workload("vision", "dpo", 15, 50, rows=4, against=None, warm=True),
    "long-prompts": Workload("text", "dpo", 3000, 60, rows=1, against=None),
    "large-vocabulary": Workload("large-vocabulary", "dpo", 60, 200, rows=8, against=None),
    "rankings": Workload("text", "dpo", 0, 0, rows=2, batch_size=2, ranked="passages"),
    "rankings-short": Workload("text", "dpo", 0, 0, rows=4, ranked="questions"),
}


def write_rows(workload: Workload, folder: Path, seed: int = 0) -> Path:
    rng, path = random.Random(seed), folder / f"rows-{seed}.jsonl"
    if workload.ranked is not None:
        rows = ranked_rows(Path(str(workload.rankings_file)), workload.rows, workload.ranked == "passages")
        path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
        return path

    def turn(role: str, median: int) -> list[dict[str, str]]:
        count = max(3, min(3 * median, round(median * rng.lognormvariate(0, 0.5))))
        return [{"role": role, "content": " ".join(rng.choices(WORDS.split(), k=count))}]

    with path.open("w", encoding="utf-8") as file:
        for number in range(workload.rows):
            row: dict[str, Any] = {"prompt": turn("user", workload.prompt_words)}
            row |= {name: turn("assistant", workload.answer_words) for name in ("chosen", "rejected")}
            noise = np.random.default_rng([seed, number])
            if workload.model == "vision":
                row["images"] = [str(folder / f"{seed}-{number}.jpg")]
                coarse = Image.fromarray(noise.integers(0, 256, (24, 32, 3), dtype=np.uint8))
                coarse.resize((640, 480), Image.Resampling.BICUBIC).save(row["images"][0])
            if workload.model == "audio":
                row["audios"] = [str(folder / f"{seed}-{number}.wav")]
                soundfile.write(row["audios"][0], noise.uniform(-0.5, 0.5, 8 * 16_000), 16_000)
            file.write(json.dumps(row) + "\n")
    return path


class Reward:
    """It costs nothing, differs between responses, and counts the sampled tokens. Both trainers can call it."""

    def __init__(self) -> None:
        self.sampled_tokens = 0

    def __call__(self, completion_ids: list[list[int]], **others: Any) -> list[float]:
        self.sampled_tokens += sum(len(ids) for ids in completion_ids)
        return [sum(ids) % 101 / 100 for ids in completion_ids]
