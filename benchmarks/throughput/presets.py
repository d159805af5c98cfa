"""The models that are timed: small real ones, or random weights in the shapes of larger ones."""

import dataclasses
from pathlib import Path

import torch
import transformers

from benchmarks import random_models
from benchmarks.random_models import Size, Stack
from benchmarks.throughput.workloads import WORDS
from forktune.models.io.assemble import assemble

_TEXT, _VISION = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolVLM-256M-Instruct"
_TEACHER = "HuggingFaceTB/SmolLM2-360M-Instruct"
_LARGE_VOCABULARY = 150_000
# Llama 3.2 1B and Llama 3.1 8B, with LLaVA 1.5's CLIP-L/14 and Qwen2-Audio's Whisper-large encoder.
_TOWERS = Size(vision=Stack(1024, 4096, 24, 16), image=336, patch=14, audio=Stack(1280, 5120, 32, 20), seconds=30)
_SIZES = {
    "tiny": Size(seconds=10),
    "1b": dataclasses.replace(_TOWERS, text=Stack(2048, 8192, 16, 32), key_value_heads=8, vocabulary=128_256),
    "8b": dataclasses.replace(_TOWERS, text=Stack(4096, 14336, 32, 32), key_value_heads=8, vocabulary=128_256),
}
_SMALL_HYBRID = Size(Stack(512, 1408, 24, 4), key_value_heads=1, vocabulary=49_152)  # 136M weights
BUILDERS = {
    "text": random_models.llama,
    "large-vocabulary": random_models.llama,
    "hybrid": random_models.qwen3_5,
    "vision": random_models.llava,
    "audio": random_models.qwen2_audio,
}
PRESETS = ("small", *_SIZES)


def model_for(preset: str, kind: str, folder: Path) -> str:
    """Return the name of a preset's model of a workload's kind, building it in `folder` if need be."""
    if preset == "small" and kind in ("text", "vision"):
        return _TEXT if kind == "text" else _VISION
    if preset == "small" and kind == "audio":
        assemble("openai/whisper-tiny", _TEXT, seconds=10, folder=folder)
        return str(folder)
    if preset == "small" and kind == "large-vocabulary":
        config = transformers.AutoConfig.from_pretrained(_TEXT, vocab_size=_LARGE_VOCABULARY)
        parts = config, transformers.AutoTokenizer.from_pretrained(_TEXT)
    else:
        size = _SMALL_HYBRID if preset == "small" else _SIZES[preset]
        size = dataclasses.replace(size, words=[f" {word}" for word in WORDS.split()])
        size = dataclasses.replace(size, vocabulary=_LARGE_VOCABULARY) if kind == "large-vocabulary" else size
        parts = BUILDERS[kind](size)
    name = random_models.write(
        parts, folder, device="cuda" if torch.cuda.is_available() else "cpu", dtype=torch.bfloat16
    )
    torch.cuda.empty_cache()
    return name


def teacher_for(preset: str, folder: Path) -> str:
    """With random weights, it is as large as its student."""
    return _TEACHER if preset == "small" else model_for(preset, "text", folder)
