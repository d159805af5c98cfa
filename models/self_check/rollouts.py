"""Checks of the shortcuts that keep a prompt's keys. Each returns a reason against its shortcut, or None.

They rest on the shared layout, whose own checks have shown that tokens meet only where they should.
"""

import contextlib
import dataclasses
from collections.abc import Callable

import torch
from torch import Tensor

from forktune.models import families, placement
from forktune.models.loaded_model import LoadedModel
from forktune.models.sampling import cuda_graphs
from forktune.models.sampling.page_table import Context
from forktune.models.sampling.paged_cache import PagedCache
from forktune.models.sampling.paged_decoder import PagedDecoder, PrefillRequest
from forktune.models.sampling.prepared_block import can_prepare_block
from forktune.models.sampling.sampling_weights import SamplingWeights
from forktune.models.scoring.prefix_kv import sharing_prefix_kv
from forktune.models.self_check.scoring import FLOAT32_TOLERANCE, Pass, is_full_precision

_LOW_PRECISION_TOLERANCE = 0.25  # the mean gap, in nats a token. It finds only gross faults.
_REPLAY_TOLERANCE = 0.05  # the largest gap. A wider page table may change the order of a sum.
_DECODED_TOKENS = 4  # by reading the prompt, and then by a step that is warmed up, one captured and one only replayed


@torch.no_grad()
def prefix_kv_differs(plain: Pass, model: LoadedModel) -> str | None:
    fork = plain.forks[-1]
    parts = sharing_prefix_kv([fork.with_answers([answer]) for answer in fork.answers])
    logprobs = torch.cat([model.score([part]).logprobs[0] for part in parts])
    return _gap(logprobs, plain.logprobs[-len(logprobs) :], model)


def decoding_differs(plain: Pass, model: LoadedModel) -> str | None:
    # The window is longer than this check's tokens, so missing it would not show below.
    has_window = any(pages.kind.window for pages in PagedCache(model).pages.values())
    if families.has_sliding_layers(model.scorer.model.config) and not has_window:
        return "this model does not tell its attention the size of its sliding window"
    answers = plain.forks[-1].answers
    expected = plain.logprobs[-sum(map(len, answers)) :].view(len(answers), -1)
    return _gap(_decoded(plain, model), expected[:, :_DECODED_TOKENS], model)


def prepared_block_differs(plain: Pass, model: LoadedModel) -> str | None:
    """Decode with the first block in our own code. The others are of its class, and copying them all takes long."""
    scorer = model.scorer
    first = families.blocks(families.decoder(scorer.model), scorer.model)[:1]
    if not any(map(can_prepare_block, first)):
        return None
    with placement.unsharded(first[0]):
        copies = SamplingWeights(first[0], scorer.dtype, whole_blocks=True)
        copies.make()
    with copies.in_use():
        return decoding_differs(plain, model)


def graphs_differ(plain: Pass, model: LoadedModel) -> str | None:
    """A replay runs the very kernels of a plain step, so the two agree closely in any dtype."""
    eager = dataclasses.replace(model, plan=dataclasses.replace(model.plan, cuda_graphs=False))
    try:
        expected = _decoded(plain, eager, cuda_graphs.refusing_waits)
    except RuntimeError as error:
        if "synchronizing" not in str(error):
            raise
        return "this model waits for the device within a step, as some mixtures of experts do"
    gap = float((_decoded(plain, model) - expected).abs().max())
    return None if gap <= _REPLAY_TOLERANCE else f"a replayed step's log-probs are off by {gap:.2g}"


@torch.no_grad()
def _decoded(
    plain: Pass,
    model: LoadedModel,
    around_step: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext,
) -> Tensor:
    """Return the log-probs of the first tokens of the last fork's two answers, [2, tokens]."""
    fork = plain.forks[-1]
    answers = torch.tensor([answer.ids[:_DECODED_TOKENS] for answer in fork.answers])
    decoder = PagedDecoder(model, PagedCache(model))
    table = decoder.cache.table
    decoder.grow_to(table.pages_for(len(fork.prompt)) + 2 * len(answers), states=1 + len(answers))

    prompt = Context()
    table.extend(prompt, fork.prompt)
    logits = [decoder.prefill([PrefillRequest(fork, [], prompt, cached=0, shared=0)]).expand(len(answers), -1)]
    contexts = [table.fork(prompt, len(fork.prompt)) for _ in answers]
    for tokens in answers.T[:-1].tolist():
        for context, token in zip(contexts, tokens, strict=True):
            table.extend(context, [token])
        with around_step():
            logits.append(decoder.step(contexts).clone())
    all_logprobs = torch.stack(logits, dim=1).float().log_softmax(-1)  # [2, tokens, V]
    return all_logprobs.gather(-1, answers[..., None].to(all_logprobs.device))[..., 0]


def _gap(found: Tensor, expected: Tensor, model: LoadedModel) -> str | None:
    gap = float((found - expected).abs().mean())
    tolerance = FLOAT32_TOLERANCE if is_full_precision(model.scorer) else _LOW_PRECISION_TOLERANCE
    return None if gap <= tolerance else f"this model's log-probs then differ by {gap:.2g}"
