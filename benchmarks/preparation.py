"""Time the preparation of generated rows.

On one core, pairs are compared with plain `apply_chat_template`, and long chats with short ones. On all cores, pairs
with or without photographs are timed cold, and then from the cache.
"""

import argparse
import json
import os
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from PIL import Image

from benchmarks import reporting
from benchmarks.throughput.workloads import WORDS, Workload, write_rows
from forktune.data.example import Need
from forktune.data.formats.options import ReadOptions
from forktune.data.formats.templated import facts_of
from forktune.data.prepared import prepare
from forktune.data.rendering.options import RenderOptions
from forktune.data.rendering.renderer import Renderer
from forktune.data.sources.opening import open_source
from forktune.engine import load_config
from forktune.engine.config import schema
from forktune.engine.inputs.splits import load_inputs
from forktune.engine.store.opened_model import open_model

_TEXT_MODEL = {"name": "HuggingFaceTB/SmolLM2-135M-Instruct"}
_VISION_MODEL = {
    "name": "HuggingFaceTB/SmolVLM-256M-Instruct",
    "processor": {"do_image_splitting": False, "size": {"longest_edge": 512}},
}
_PHOTO_SIZE = (640, 480)
_PAIRS_ON_ONE_CORE = 3_000
_TURNS_ON_ONE_CORE = 2_000  # in chats of either length
_ROUNDS = 15  # short ones that take turns, so that a change in the load falls on all alike


def write_photo_rows(pairs: int, photos: Path, folder: Path) -> Path:
    """Give each generated pair a JPEG of its own, which is a random crop of one of the photographs."""
    rng = random.Random(0)
    originals = [Image.open(path).convert("RGB") for path in sorted(photos.iterdir())]
    path = write_rows(Workload("text", "dpo", 15, 50, pairs), folder)
    rows = [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]
    for number, row in enumerate(rows):
        photo = rng.choice(originals)
        left, top = rng.uniform(0, 0.2) * photo.width, rng.uniform(0, 0.2) * photo.height
        crop = (left, top, left + 0.8 * photo.width, top + 0.8 * photo.height)
        photo.resize(_PHOTO_SIZE, box=crop).save(folder / f"{number}.jpg", quality=90)
        row["images"] = [f"{number}.jpg"]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def write_chats(count: int, turns: int, folder: Path) -> Path:
    """A turn is a question and its answer, of 15 words each, so that 100 turns fit the model's context."""
    rng = random.Random(0)
    path = folder / f"chats-{turns}.jsonl"
    with path.open("w", encoding="utf-8") as file:
        for _ in range(count):
            roles = ("user", "assistant") * turns
            chat = [{"role": role, "content": " ".join(rng.choices(WORDS.split(), k=15))} for role in roles]
            file.write(json.dumps({"messages": chat}) + "\n")
    return path


def _text_renderer() -> Renderer:
    _, renderer = open_model(schema.Model(name=_TEXT_MODEL["name"]), RenderOptions())
    _ = renderer.dependencies  # hashing the vocabulary costs the same for any number of rows
    return renderer


def _our_seconds(path: Path, need: Need, turns: int) -> float:
    """Return the CPU time to read, check, tokenise and store the rows, with a new renderer and an empty cache."""
    renderer = _text_renderer()
    options = ReadOptions(need, train_on="all", template=facts_of(renderer))
    with tempfile.TemporaryDirectory() as cache:
        os.environ["FORKTUNE_CACHE"] = cache
        started = time.process_time()
        rows = prepare(open_source(str(path)), options, renderer)
        seconds = time.process_time() - started
    assert (rows.index["scored_turns"] == turns).all(), "some turns were cut"
    return seconds


def _plain_seconds(path: Path) -> float:
    """Return the CPU time of `apply_chat_template` on both answers of pairs that are in memory already."""
    tokenizer = _text_renderer().tokenizer
    rows = [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]
    started = time.process_time()
    for row in rows:
        for side in ("chosen", "rejected"):
            tokenizer.apply_chat_template(row["prompt"] + row[side])
    return time.process_time() - started


def _compare_on_one_core() -> None:
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])  # so that no workers start
    with tempfile.TemporaryDirectory() as folder:
        pairs = write_rows(Workload("text", "dpo", 30, 30, _PAIRS_ON_ONE_CORE), Path(folder))
        short, long = (write_chats(_TURNS_ON_ONE_CORE // turns, turns, Path(folder)) for turns in (10, 100))
        rounds = [
            (
                _our_seconds(pairs, "pair", turns=1) / _PAIRS_ON_ONE_CORE,
                _plain_seconds(pairs) / _PAIRS_ON_ONE_CORE,
                _our_seconds(long, "completion", turns=100) / _TURNS_ON_ONE_CORE,
                _our_seconds(short, "completion", turns=10) / _TURNS_ON_ONE_CORE,
            )
            for _ in range(_ROUNDS)
        ]
    pair, plain, of_long, of_short = zip(*rounds, strict=True)
    print(_comparison("A pair", pair, "plain apply_chat_template on both its answers", plain))
    print(_comparison("A turn in a chat of 100", of_long, "one in a chat of 10", of_short))


def _comparison(name: str, seconds: Sequence[float], other_name: str, others: Sequence[float]) -> str:
    ratios = [one / other for one, other in zip(seconds, others, strict=True)]
    return (
        f"{name} takes {1e6 * statistics.median(seconds):.0f} µs of CPU time, and {other_name} "
        f"{1e6 * statistics.median(others):.0f}. The rounds' median ratio is {statistics.median(ratios):.2f} "
        f"({min(ratios):.2f} to {max(ratios):.2f})."
    )


def _prepare(config: str) -> None:
    inputs = load_inputs(load_config(json.loads(config)))
    peaks = [resource.getrusage(who).ru_maxrss // 1024 for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)]
    print(inputs.seconds, max(peaks))


def _measure(pairs: int, photos: Path | None) -> dict[str, object]:
    with tempfile.TemporaryDirectory() as folder:
        if photos is None:
            rows = write_rows(Workload("text", "dpo", 30, 30, pairs), Path(folder))
        else:
            rows = write_photo_rows(pairs, photos, Path(folder))
        config = {"model": _TEXT_MODEL if photos is None else _VISION_MODEL, "data": {"train": str(rows)}}
        command = [sys.executable, "-m", "benchmarks.preparation", "--once", json.dumps(config)]
        environment = os.environ | {"FORKTUNE_CACHE": f"{folder}/cache"}
        # Each in a process of its own, for its own peak.
        cold, warm = (subprocess.check_output(command, env=environment).split() for _ in range(2))
    return {"pairs": pairs, "seconds": float(cold[0]), "from the cache": float(warm[0]), "peak MiB": int(cold[1])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=Path, help="a folder of photographs; without it, the rows are text")
    parser.add_argument("--pairs", type=int, nargs="*", default=[20_000, 200_000], help="how many, on all cores")
    parser.add_argument("--once", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.once:
        _prepare(given.once)
        return
    table = [_measure(pairs, given.photos) for pairs in given.pairs]
    print(f"{reporting.hardware()}\n")
    if table:
        print(f"{reporting.markdown_table(table)}\n")
    if given.photos is None:
        _compare_on_one_core()


if __name__ == "__main__":
    main()
