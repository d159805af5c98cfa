"""The recipes `whisper-grpo` and `video-sft`, for two seeds, each beside a control that it should fail."""

import json
from pathlib import Path
from typing import Any

from benchmarks.learning.runs import before_and_after, over_seeds, train
from forktune.data.sources.demos import generate
from forktune.engine import evaluate

_SEEDS = (0, 1)
_DIGITS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
_HELD_OUT_SPEAKERS = ("nicolas", "yweweler")
_HELD_OUT_FIGURES = ("red circle", "green square", "blue triangle")


def speech(data: Path) -> dict[str, Any]:
    """Whisper's English normaliser makes one word of "7" and "seven"."""
    splits: tuple[list[Any], list[Any]] = ([], [])
    for path in sorted((data / "recordings").glob("*.wav")):
        digit, speaker, _ = path.stem.split("_")
        row = {"audio": str(path), "sentence": _DIGITS[int(digit)], "speaker": speaker}
        splits[speaker in _HELD_OUT_SPEAKERS].append(row)
    runs = [train(f"whisper-{seed}", "whisper-grpo", ["data.eval=null", f"seed={seed}"], *splits) for seed in _SEEDS]
    figures = [before_and_after(run, "corpus/wer", "other_media/generated/wer") for run in runs]
    falls = [before - after for before, after in (one["corpus/wer"] for one in figures)]
    return {"rows": len(splits[0]), "held-out rows": len(splits[1]), "seeds": figures, "fall": over_seeds(falls)}


def motion() -> dict[str, Any]:
    """The control plays each held-out video backwards, and keeps its answer."""
    rows = generate("motion")
    trained = [row for row in rows if row["figure"] not in _HELD_OUT_FIGURES]
    held_out = [row for row in rows if row["figure"] in _HELD_OUT_FIGURES]
    backwards = _on_disk([row | {"videos": [row["videos"][0][::-1]]} for row in held_out], Path("backwards"))
    figures = []
    for seed in _SEEDS:
        run = train(f"motion-{seed}", "video-sft", ["data.eval=null", f"seed={seed}"], trained, held_out)
        control = Path(f"motion-{seed}-backwards.json")
        if not control.exists():
            evaluate.main([str(run.path), f"data.eval={backwards}", "--out", str(control)])
        of_control = {"backwards": json.loads(control.read_bytes())["tuned"]["eval/generated/match"]}
        figures.append(before_and_after(run, "generated/match", "other_media/generated/match") | of_control)
    right = over_seeds([one["generated/match"][1] for one in figures])
    return {"rows": len(trained), "held-out rows": len(held_out), "seeds": figures, "right": right}


def _on_disk(rows: list[dict[str, Any]], folder: Path) -> Path:
    folder.mkdir(exist_ok=True)
    lines = []
    for number, row in enumerate(rows):
        names = [f"{number}-{frame}.png" for frame in range(len(row["videos"][0]))]
        for name, image in zip(names, row["videos"][0], strict=True):
            image.save(folder / name)
        lines.append(json.dumps(row | {"videos": [names]}) + "\n")
    (folder / "rows.jsonl").write_text("".join(lines), encoding="utf-8")
    return folder / "rows.jsonl"
