"""Checks of the two shortcuts that keep a prompt's keys. Each returns a reason against its shortcut, or None.

Both rest on the shared layout, whose own checks have shown that tokens meet only in attention.
"""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from forktune.models import families
from forktune.models.attention import slot_attention
from forktune.models.attention.packed_attention import LayerKeys
from forktune.models.device import to_device
from forktune.models.loaded_model import LoadedModel
from forktune.models.sampling.continuous_batching import Capacity, DecodingRow, SlotBatch
from forktune.models.scoring.prefix_kv import sharing_prefix_kv
from forktune.models.scoring.scorer import ScoringModel
from forktune.models.self_check.scoring import FLOAT32_TOLERANCE, Pass, rounds_finely

_LOW_PRECISION_TOLERANCE = 0.25  # the mean gap, in nats a token. It finds only gross faults.
_DECODED_TOKENS = 3
_LARGE_KEY, _LARGE_QUERY = 170.0, 20.0  # in a few channels, as in Qwen2.5
_ATTENTION_TOLERANCE = 0.02  # relative. bfloat16 gives about 0.003, and scores that are rounded to it over 0.3.


@torch.no_grad()
def prefix_kv_differs(plain: Pass, model: LoadedModel) -> str | None:
    fork = plain.forks[-1]
    parts = sharing_prefix_kv([fork.with_answers([answer]) for answer in fork.answers])
    logprobs = torch.cat([model.score([part]).logprobs[0] for part in parts])
    return _gap(logprobs, plain.logprobs[-len(logprobs) :], model)


@torch.no_grad()
def slot_attention_differs(scorer: ScoringModel) -> str | None:
    """Give the slots' attention known inputs with large keys, on this device and in this dtype, and ask the formula.

    A few tokens' log-probs could not show rounded scores: in bfloat16 a sound model's own noise can be as large.
    """
    heads, group, size, half = 2, 2, 64, 32  # one row, with `half` keys of its prompt and as many of its own
    generator = torch.Generator().manual_seed(0)
    query = torch.randn(1, heads * group, 1, size, generator=generator)
    key, value = torch.randn(2, 1, heads, 2 * half, size, generator=generator)
    query[..., :2] += _LARGE_QUERY
    key[..., :2] += _LARGE_KEY
    query, key, value = (tensor.bfloat16().double() for tensor in (query, key, value))  # so every dtype holds them
    expected = scaled_dot_product_attention(query, key, value, enable_gqa=True).transpose(1, 2)

    query, key, value = (to_device(tensor.to(scorer.dtype), scorer.device) for tensor in (query, key, value))
    states = LayerKeys(key, value, window=None)
    cache = slot_attention.LayerCache(states, scorer.dtype, own=(1, half), prompts=(1, half))
    cache.store_prompt(0, states, torch.arange(half, device=scorer.device))
    cache.keys[:, :, :-1] = key[:, :, half:-1]
    cache.values[:, :, :-1] = value[:, :, half:-1]
    first = torch.zeros(1, dtype=torch.long, device=scorer.device)
    sees_all = torch.zeros(1, 1, 1, 2 * half, device=scorer.device)
    cache.step = slot_attention.Step(first, first + half - 1, first, first, first[None], {None: sees_all})
    with scorer.autocast():
        found = slot_attention.attend(cache, query, key[:, :, -1:], value[:, :, -1:])

    error = float((found.cpu().double() - expected).norm() / expected.norm())
    return None if error <= _ATTENTION_TOLERANCE else f"attention to large keys is then off by {error:.0%}"


@torch.no_grad()
def slots_differ(plain: Pass, model: LoadedModel) -> str | None:
    fork = plain.forks[-1]
    answers = torch.tensor([answer.ids for answer in fork.answers])  # [2, tokens]
    expected = plain.logprobs[-answers.numel() :].view_as(answers)[:, :_DECODED_TOKENS]
    answers = answers[:, :_DECODED_TOKENS]

    batch = SlotBatch(model, Capacity(rows=2, slots=1, prefill_tokens=0), len(fork.prompt), _DECODED_TOKENS)
    logits = [batch.prefill({0: fork}).expand(2, -1)]
    # The window is longer than this check's tokens, so missing it would not show below.
    if families.has_sliding_layers(model.scorer.model.config) and not any(batch.windows):
        return "this model does not tell its attention the size of its sliding window"
    for length in range(1, answers.shape[1]):
        logits.append(batch.step([DecodingRow(0, ids[:length]) for ids in answers.tolist()]))
    all_logprobs = torch.stack(logits, dim=1).float().log_softmax(-1)  # [2, tokens, V]
    return _gap(all_logprobs.gather(-1, answers[..., None].to(all_logprobs.device))[..., 0], expected, model)


def _gap(found: Tensor, expected: Tensor, model: LoadedModel) -> str | None:
    gap = float((found - expected).abs().mean())
    tolerance = FLOAT32_TOLERANCE if rounds_finely(model.scorer) else _LOW_PRECISION_TOLERANCE
    return None if gap <= tolerance else f"this model's log-probs then differ by {gap:.2g}"
