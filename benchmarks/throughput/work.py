"""Counting the arithmetic that a run needs, and measuring how fast the device can do it."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
from torch import nn

from forktune.data.fork import Fork
from forktune.engine.rollouts.local_sampler import LocalSampler
from forktune.engine.trainer.loop import TrainingLoop
from forktune.models import families
from forktune.models.patches import fused_linear
from forktune.models.sampling.page_table import Context
from forktune.models.sampling.paged_decoder import PagedDecoder
from forktune.models.scoring.layouts import ModelInputs
from forktune.models.scoring.plan import ScoringPlan
from forktune.models.scoring.prefix_kv import ForkPart
from forktune.models.scoring.scorer import ScoringModel


@dataclass
class Work:
    """That of a run's steps. The checks at its start are left out."""

    seconds: float = 0.0
    sampling_seconds: float = 0.0
    sampling_plan: ScoringPlan | None = None
    tokens: int = 0  # trained on, with each prompt counted once
    flops: int = 0  # of the base model's linear layers; attention and LoRA are left out
    largest_pass: int = 0  # the most tokens in one that took gradients


@contextlib.contextmanager
def counting() -> Iterator[Work]:
    work, sizes = Work(), dict[str, int]()
    step, forward, next_token = TrainingLoop.step, ScoringModel.forward, ScoringModel.next_token
    prefill, decode_step = ScoringModel.prefill, PagedDecoder.step

    def count_tower_layer(layer: Any, inputs: Any, output: torch.Tensor) -> None:
        work.flops += 2 * output.numel() * layer.in_features

    def count(scorer: ScoringModel, positions: int, scored: int) -> None:
        model = scorer.model
        if not sizes:
            blocks = nn.ModuleList(families.blocks(model.get_decoder(), model))
            sizes["body"] = sum(
                p.numel() for name, p in blocks.named_parameters() if p.ndim == 2 and "lora_" not in name
            )
            for layer in nn.ModuleList(families.towers(model)).modules():
                if isinstance(layer, nn.Linear):
                    layer.register_forward_hook(count_tower_layer)
        passes = 2 if torch.is_grad_enabled() else 1  # frozen weights need only their input's gradient
        work.flops += 2 * passes * (sizes["body"] * positions + model.get_output_embeddings().weight.numel() * scored)

    def counted_forward(
        scorer: ScoringModel, forks: Sequence[Fork], plan: ScoringPlan, *more: Any, **named: Any
    ) -> Any:
        count(scorer, scorer.lay_out(forks, plan).ids.numel(), sum(fork.tokens - len(fork.prompt) for fork in forks))
        if torch.is_grad_enabled():
            work.largest_pass = max(work.largest_pass, sum(fork.tokens for fork in forks))
            for fork in forks:
                has_later_part = isinstance(fork, ForkPart) and not fork.is_last
                work.tokens += fork.tokens - has_later_part * len(fork.prompt)
        return forward(scorer, forks, plan, *more, **named)

    def counted_next_token(scorer: ScoringModel, inputs: dict[str, Any], *more: Any) -> Any:
        count(scorer, inputs["input_ids"].numel(), len(inputs["input_ids"]))
        return next_token(scorer, inputs, *more)

    def counted_prefill(scorer: ScoringModel, inputs: ModelInputs, *more: Any, **named: Any) -> Any:
        count(scorer, inputs.ids.numel(), len(inputs.last))
        return prefill(scorer, inputs, *more, **named)

    def counted_decode_step(decoder: PagedDecoder, contexts: Sequence[Context]) -> Any:
        count(decoder.model.scorer, len(contexts), len(contexts))
        return decode_step(decoder, contexts)

    def timed(sample: Any) -> Any:
        def timed_sample(sampler: LocalSampler, *arguments: Any) -> Any:
            started = time.perf_counter()
            completions = sample(sampler, *arguments)
            work.sampling_seconds += time.perf_counter() - started
            work.sampling_plan = sampler.policy.plan
            return completions

        return timed_sample

    def timed_step(loop: TrainingLoop, number: int) -> float:
        if not work.seconds:
            work.tokens = work.flops = work.largest_pass = 0
        before = loop.state.train_seconds
        tokens_a_second = step(loop, number)
        work.seconds += loop.state.train_seconds - before
        return tokens_a_second

    with (
        patch.object(ScoringModel, "forward", counted_forward),
        patch.object(ScoringModel, "next_token", counted_next_token),
        patch.object(ScoringModel, "prefill", counted_prefill),
        patch.object(PagedDecoder, "step", counted_decode_step),
        patch.object(LocalSampler, "sample", timed(LocalSampler.sample)),
        patch.object(LocalSampler, "play", timed(LocalSampler.play)),
        patch.object(TrainingLoop, "step", timed_step),
    ):
        yield work


def usual_dtype() -> str:
    return "bfloat16" if torch.cuda.is_available() else "float32"


def matmul_flops(dtype: str | None = None, preset: str | None = None) -> float:
    """Return the best rate of a large square product, on a CPU by the faster library."""
    cuda = torch.cuda.is_available()
    size, best = 8192 if cuda else 256 if preset == "tiny" else 2048, 0.0  # the tiny preset only tries the command
    matrix = torch.randn(size, size, device="cuda" if cuda else "cpu", dtype=getattr(torch, dtype or usual_dtype()))
    products = (
        [nn.functional.linear, fused_linear.onednn_product] if fused_linear.prefers_onednn() else [nn.functional.linear]
    )
    for product in products * 8:
        started = time.perf_counter()
        product(matrix, matrix)[0, 0].item()  # reading a value waits for the device
        best = max(best, 2 * size**3 / (time.perf_counter() - started))
    return best
