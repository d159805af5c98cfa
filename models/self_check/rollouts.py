"""Checks of the two shortcuts that keep a prompt's keys. Each returns a reason against its shortcut, or None.

Both rest on the shared layout, whose own checks have shown that tokens meet only in attention.
"""

import torch
from torch import Tensor

from forktune.models import families
from forktune.models.loaded_model import LoadedModel
from forktune.models.sampling.slots import Capacity, Row, SlotBatch
from forktune.models.scoring.held_prompt import holding_their_prompt
from forktune.models.self_check.scoring import FLOAT32_TOLERANCE, Pass, rounds_finely

_LOW_PRECISION_TOLERANCE = 0.25  # the mean gap, in nats a token. It finds only gross faults.
_DECODED_TOKENS = 3


@torch.no_grad()
def holding_differs(plain: Pass, model: LoadedModel) -> str | None:
    fork = plain.forks[-1]
    parts = holding_their_prompt([fork.with_answers([answer]) for answer in fork.answers])
    logps = torch.cat([model.score([part]).logps[0] for part in parts])
    return _gap(logps, plain.logps[-len(logps) :], model)


@torch.no_grad()
def slots_differ(plain: Pass, model: LoadedModel) -> str | None:
    fork = plain.forks[-1]
    answers = torch.tensor([answer.ids for answer in fork.answers])  # [2, tokens]
    expected = plain.logps[-answers.numel() :].view_as(answers)[:, :_DECODED_TOKENS]
    answers = answers[:, :_DECODED_TOKENS]

    batch = SlotBatch(model, Capacity(rows=2, slots=1, prefill_tokens=0), len(fork.prompt), _DECODED_TOKENS)
    logits = [batch.prefill({0: fork}).expand(2, -1)]
    # The window is longer than this check's tokens, so missing it would not show below.
    if families.has_sliding_layers(model.scorer.model.config) and not any(batch.windows):
        return "this model does not tell its attention the size of its sliding window"
    for length in range(1, answers.shape[1]):
        logits.append(batch.step([Row(0, ids[:length]) for ids in answers.tolist()]))
    all_logps = torch.stack(logits, dim=1).float().log_softmax(-1)  # [2, tokens, V]
    return _gap(all_logps.gather(-1, answers[..., None].to(all_logps.device))[..., 0], expected, model)


def _gap(found: Tensor, expected: Tensor, model: LoadedModel) -> str | None:
    gap = float((found - expected).abs().mean())
    tolerance = FLOAT32_TOLERANCE if rounds_finely(model.scorer) else _LOW_PRECISION_TOLERANCE
    return None if gap <= tolerance else f"this model's log-probs then differ by {gap:.2g}"
