"""The two recipes that distil, each beside SFT on the teacher's answers at the same compute, for two seeds.

The measure is the share of held-out rows whose likeliest answer ends with the right number. No run is given it.
"""

import math
import random
import re
from pathlib import Path
from typing import Any

import soundfile
import torch
import transformers

from benchmarks.learning.runs import before_and_after, over_seeds, train
from forktune.data.sources.demos import generate
from forktune.engine import assemble, load_config

_SEEDS = (0, 1)
_AUDIO_MODEL, _CLIP_SECONDS = "./whisper-smollm2-1s", 1
_RIGHT = "generated/match"
_MEASURE = ("data.eval=null", "eval_rewards=[{type: match, column: answer}]")
_TEACHERS_SIZE = 360 / 135  # in the student's weights


def sums() -> dict[str, Any]:
    rows = generate("sums")
    random.Random(0).shuffle(rows)
    return _beside_sft("distill", [], rows[40:], rows[:40])


def speech(data: Path) -> dict[str, Any]:
    """Take 0 of each speaker and digit is held out."""
    if not Path(_AUDIO_MODEL).exists():
        assemble.main([_AUDIO_MODEL, "--seconds", str(_CLIP_SECONDS)])
    splits: tuple[list[Any], list[Any]] = ([], [])
    for path in sorted((data / "recordings").glob("*.wav")):
        digit, _, take = path.stem.split("_")
        for more in (1, 2) if soundfile.info(path).duration <= _CLIP_SECONDS else ():
            row = {"system": "Be brief.", "prompt": f"plus {more} equals what?", "audios": [str(path)]}
            splits[take == "0"].append(row | {"transcript": digit, "answer": str(int(digit) + more)})
    return _beside_sft("audio-distill", [f"model.name={_AUDIO_MODEL}"], *splits)


def _beside_sft(recipe: str, overrides: list[str], rows: list[Any], held_out: list[Any]) -> dict[str, Any]:
    config = load_config(recipe, overrides)
    rows = [{key: value for key, value in row.items() if key != "answer"} for row in rows]
    answers = _teachers_answers(config, rows + held_out)
    answered = [row | {"completion": answer} for row, answer in zip(rows, answers, strict=False)]

    # For each weight and token, sampling or a frozen pass takes 2 FLOPs, and a pass that trains LoRA takes 4.
    compute = config.train.epochs * (2 + 4 + 2 * _TEACHERS_SIZE)
    sft_epochs = (compute - 2 * _TEACHERS_SIZE) / 4  # the teacher answers once
    sft = {
        "method": "sft",
        "model": {"name": config.model.name, "lora": {}},
        "train": {
            "batch_size": config.train.batch_size,
            "learning_rate": config.train.learning_rate,
            "steps": math.ceil(sft_epochs * len(rows) / config.train.batch_size),
            "eval_max_new_tokens": config.rollout.max_new_tokens,
        },
    }
    with_answers = [row | {"completion": answer} for row, answer in zip(held_out, answers[len(rows) :], strict=True)]
    by_arm: dict[str, list[Any]] = {"distill": [], "sft": []}
    for seed in _SEEDS:
        own = [*overrides, *_MEASURE, f"seed={seed}"]
        taught = train(f"{recipe}-{seed}", recipe, own, rows, held_out)
        by_arm["distill"].append(before_and_after(taught, _RIGHT, "distill/kl"))
        copied = train(f"{recipe}-sft-{seed}", sft, own, answered, with_answers)
        by_arm["sft"].append(before_and_after(copied, _RIGHT))
    leads = [ours[_RIGHT][1] - theirs[_RIGHT][1] for ours, theirs in zip(*by_arm.values(), strict=True)]
    right = [re.findall(r"\d+", row["completion"])[-1:] == [row["answer"]] for row in with_answers]
    sizes = {"rows": len(rows), "held-out rows": len(held_out), "epochs of SFT": round(sft_epochs, 1)}
    return sizes | {"the teacher is right": sum(right) / len(right), **by_arm, "distill - sft": over_seeds(leads)}


@torch.no_grad()
def _teachers_answers(config: Any, rows: list[Any]) -> list[str]:
    """Its likeliest ones, by plain transformers."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(config.teacher.name, padding_side="left")
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(config.teacher.name, dtype=torch.float32)
    questions = [(row.get("system"), (config.teacher.prompt or "{prompt}").format(**row)) for row in rows]
    distinct = list(dict.fromkeys(questions))
    chats = [
        [{"role": role, "content": text} for role, text in zip(("system", "user"), question, strict=True) if text]
        for question in distinct
    ]
    inputs: Any = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    written = model.generate(**inputs, max_new_tokens=config.rollout.max_new_tokens, do_sample=False)
    texts = tokenizer.batch_decode(written[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    answer_to = dict(zip(distinct, texts, strict=True))
    return [answer_to[question] for question in questions]
