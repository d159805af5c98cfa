"""Each shortcut in bfloat16, with activations as large as published weights give.

The truth is a plain pass in float32. A shortcut may be about as far from it as transformers' own bfloat16 pass is.
"""

import dataclasses
from pathlib import Path

import pytest
import torch

from forktune.engine.distributed.micro_batches import MicroBatcher
from forktune.models.io import saving
from forktune.models.options import LoraOptions, Trainable
from forktune.models.sampling.interface import Request
from tests import support
from tests.models.test_paged_cache import params_for, sampler_for
from tests.models.test_scoring import HYBRIDS, policy_for
from tests.simulated_cuda import simulated
from tests.support import plain_model

FAMILIES = [
    *(f"enlarged_{name}" for name in ("mistral", "qwen3", "gemma2", "gpt_oss", "llava", *HYBRIDS)),
]
pytestmark = [pytest.mark.parametrize("family", FAMILIES), pytest.mark.parametrize("device", ["cpu", "cuda"])]


def adapted(tiny, family, device):
    """The policy has fused LoRA, a chunked head and a cached tower, and on CUDA the fused kernels."""
    rows = [row | {"chosen": "a longer answer to it"} for row in support.pairs(family.removeprefix("enlarged_"), 3)]
    forks = [
        dataclasses.replace(fork, prompt=[*range(30, 42), *fork.prompt])
        for fork in support.forks_of(tiny(family), rows)
    ]
    lora = Trainable(LoraOptions(r=4, alpha=4))
    torch.manual_seed(0)
    policy = policy_for(tiny(family), forks[0], "shared", lora, torch.bfloat16, rolls_out=True, device=device)
    for name, weight in policy.scorer.named_parameters():
        if "lora_B" in name and "k_proj" not in name:  # the keys' large channel is to stay constant
            torch.nn.init.normal_(weight, std=0.02)
    saving.save_model(policy, saving.gather_weights(policy, keep=True), Path(), end_of_turn=2)
    return policy, forks


def by_plain_passes(forks, dtype):
    """Return the log-probs, and the gradient of their sum."""

    def of_answer(fork, ids):
        logits = support.plain_pass(model, fork, ids).logits[0, -len(ids) - 1 : -1].float()
        return support.without_placeholders(model, logits).log_softmax(-1)[range(len(ids)), ids]

    model = plain_model(".", is_trainable=True)
    for name, weight in model.named_parameters():
        weight.data = weight.data if "lora_" in name else weight.data.to(dtype)
    with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16):
        logprobs = torch.cat([of_answer(fork, answer.ids) for fork in forks for answer in fork.answers])
    logprobs.sum().backward()
    return logprobs.detach(), gradient_of(model)


def gradient_of(model):
    return torch.cat([weight.grad.flatten().cpu() for weight in model.parameters() if weight.grad is not None])


def assert_as_near_as_plain(found, plain, truth):
    error, plain_error = (float((one - truth).abs().mean()) for one in (found, plain))
    assert error < 2 * plain_error and error < 0.05 * truth.std()


def test_scores_and_gradients_in_the_shared_layout_and_after_a_reused_prefix(tiny, family, device, failed_checks):
    results = []
    with simulated(device):
        policy, forks = adapted(tiny, family, device)
        for passes in ([forks], [[part] for fork in forks for part in MicroBatcher(None, 1).divide(fork, policy)]):
            policy.scorer.zero_grad()
            logprobs = []
            for together in passes:
                scores = policy.score(together, params_for(policy, 0).distribution)
                scores.logprobs.sum().backward()
                logprobs.append(scores.logprobs[scores.mask].detach().cpu())
            results.append((torch.cat(logprobs), gradient_of(policy.scorer)))
    plain, truth = by_plain_passes(forks, torch.bfloat16), by_plain_passes(forks, torch.float32)
    for found in results:
        for parts in zip(found, plain, truth, strict=True):
            assert_as_near_as_plain(*parts)
    assert failed_checks == []


def test_samples_from_the_paged_cache_and_after_a_cached_turn(tiny, family, device, failed_checks):
    with simulated(device):
        policy, forks = adapted(tiny, family, device)
        sampler, sampled, found = sampler_for(policy), [], []
        for _ in range(2):
            groups = sampler.sample(
                [Request(fork, 2, (seed,)) for seed, fork in enumerate(forks)], params_for(policy, 8)
            )
            pairs = list(zip(forks, groups, strict=True))
            sampled += [fork.with_answers(support.answers(*(one.ids for one in group))) for fork, group in pairs]
            found += [logprob for group in groups for one in group for logprob in one.logprobs]
            forks = [dataclasses.replace(fork, prompt=[*fork.prompt, *group[0].ids, 60, 61]) for fork, group in pairs]
    (plain, _), (truth, _) = by_plain_passes(sampled, torch.bfloat16), by_plain_passes(sampled, torch.float32)
    assert_as_near_as_plain(torch.tensor(found), plain, truth)
    assert failed_checks == [] and policy.plan.prepares_blocks
