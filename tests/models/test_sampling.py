import dataclasses

import numpy as np
import pytest
import torch

from forktune.models.attention import paged_attention
from forktune.models.families import stop_ids
from forktune.models.sampling import samples
from forktune.models.sampling.interface import Request, SamplingParams
from forktune.models.sampling.paged_decoder import PagedDecoder
from forktune.models.sampling.samples import Sample
from forktune.models.scoring.plan import Distribution
from tests import support
from tests.models.test_scoring import HYBRIDS, forks_for, policy_for
from tests.tiny import MEDIA_FAMILIES

GAP = "rollout/sampler_gap"
ROLLOUT = "rollout={max_new_tokens: 16, samples_per_prompt: 4, mask_truncated: false}"
RLOO = ("method=rloo", support.VARIED_REWARD, ROLLOUT)


@torch.no_grad()
@pytest.mark.parametrize("family", ["llama", "gpt2", "mistral", "bloom", "qwen2_vl", *HYBRIDS, *MEDIA_FAMILIES])
def test_batched_samples_are_those_of_plain_passes_whatever_the_generation_config(tiny, family):
    forks, stops = forks_for(tiny, family), set(range(20, 70))
    policy, plain = policy_for(tiny(family), forks[0], "auto", rolls_out=True), support.plain_model(tiny(family))
    policy.scorer.model.generation_config.update(do_sample=True, top_k=1, min_new_tokens=6, repetition_penalty=5.0)
    params = SamplingParams(6, Distribution(0.7, policy.scorer.media_ids))
    requests = [Request(fork, 3, (seed,)) for seed, fork in enumerate(forks)]
    ways = [support.decoded(policy, requests, params, stops, rows) for rows in (None, *[2, 5] * policy.plan.shared)]
    for seed, fork in enumerate(forks):
        uniforms = np.random.default_rng(seed).random((3, 6))
        expected = [support.plain_sample(plain, fork, row, 0.7, stops) for row in uniforms]
        scores = policy.score([fork.with_answers(support.answers(*expected))], params.distribution, entropy=True)
        for completions in (sampled[seed] for sampled in ways):
            assert [completion.ids for completion in completions] == expected
            reasons = ["stop" if ids[-1] in stops else "length" for ids in expected]
            assert [one.finish_reason for one in completions] == reasons
            support.close(
                [logprob for one in completions for logprob in one.logprobs], scores.logprobs[scores.mask].tolist()
            )
            support.close([h for one in completions for h in one.entropies], scores.entropy[scores.mask].tolist())
    assert len({len(completion.ids) for completions in ways[0] for completion in completions}) > 1


@pytest.mark.parametrize("rows", [None, 6], ids=["static", "continuous"])
def test_a_prompt_is_prefilled_once_and_finished_samples_cost_nothing(tiny, rows):
    forks, steps = forks_for(tiny, "llama"), []
    policy = policy_for(tiny("llama"), forks[0], "auto", rolls_out=True)
    policy.scorer.model.get_input_embeddings().register_forward_pre_hook(lambda _, args: steps.append(args[0].shape))
    requests = [Request(fork, 8, (seed,)) for seed, fork in enumerate(forks)]
    sampled = support.decoded(policy, requests, SamplingParams(9, Distribution()), range(100), rows)
    batch_sizes = [size for size, width in steps if width == 1]
    assert sum(batch_sizes) == sum(len(one.ids) - 1 for group in sampled for one in group)
    assert sum(size for size, width in steps if width > 1) <= len(forks)
    if rows:  # a finished row is taken over at once, so the batch shrinks only at the end
        assert batch_sizes[:3] == [rows] * 3 and batch_sizes == sorted(batch_sizes, reverse=True)


@torch.no_grad()
def test_a_media_placeholder_is_banned_in_scoring_too(tiny):
    fork = forks_for(tiny, "llava")[1]
    policy, plain = policy_for(tiny("llava"), fork, "auto"), support.plain_model(tiny("llava"))
    chances = support.plain_pass(plain, fork, []).logits[0, -1].softmax(-1)
    banning = Distribution(banned_ids=policy.scorer.media_ids)
    found = policy.score([fork.with_answers(support.answers([50]))], banning).logprobs[0, 0]
    support.close(found, (chances[50] / (1 - chances[plain.config.image_token_id])).log(), 1e-6)


def test_every_stop_id_of_the_checkpoint_counts(tiny):
    model = support.plain_model(tiny("llama"))
    model.generation_config.eos_token_id = [2, 77]
    assert stop_ids(model.generation_config, 5, None) == {2, 5, 77}


@pytest.mark.parametrize("vocabulary", [5, 256, 1000])
def test_a_token_is_the_one_at_which_the_running_sum_passes_its_number(vocabulary):
    generator = np.random.default_rng(0)
    weights = generator.random((500, vocabulary), dtype=np.float32) ** 20
    weights[:, [0, 3, -1]] = 0  # banned
    quantiles = np.concatenate([[0, 1 - 2**-53], generator.random(498)])
    sums = weights.astype(float).cumsum(1)
    expected = [
        np.searchsorted(own, quantile * own[-1], "right") for own, quantile in zip(sums, quantiles, strict=True)
    ]
    found = samples._at_quantiles(torch.tensor(weights), torch.tensor(quantiles)[:, None])[:, 0]
    assert found[2:].tolist() == expected[2:] and (weights[range(500), found] > 0).all()


def round_the_scores(monkeypatch):
    def rounded(*arguments, sound=paged_attention._weighted_sums):
        sums = sound(*arguments)
        return sums.bfloat16().to(sums.dtype)

    monkeypatch.setattr(paged_attention, "_weighted_sums", rounded)


@pytest.fixture
def large_keys(tiny):
    return ("llama", f"model.name={tiny('large_keys')}", support.LORA, "model.dtype=bfloat16", *RLOO, "train.steps=1")


def test_a_run_on_large_keys_samples_in_pages_from_the_model_that_trains(train, large_keys, monkeypatch):
    with support.counted(PagedDecoder, "step") as steps:
        sound = train(*large_keys).metrics[0][GAP]
    assert steps.call_count > 15

    round_the_scores(monkeypatch)
    monkeypatch.setattr("forktune.models.self_check.attention.pages_differ", lambda *_: None)
    monkeypatch.setattr("forktune.models.self_check.rollouts.decoding_differs", lambda plain, model: None)
    rounded = train(*large_keys).metrics[0][GAP]
    assert sound < 0.03 and rounded > 0.1


@pytest.mark.parametrize("has_large_keys", [True, False])
def test_the_start_up_check_catches_scores_that_are_rounded(train, large_keys, monkeypatch, capsys, has_large_keys):
    round_the_scores(monkeypatch)
    settings = [setting for setting in large_keys if has_large_keys or "model.name" not in setting]
    gap = train(*settings).metrics[0][GAP]
    assert "without a paged KV cache, because attention to its pages" in capsys.readouterr().err
    assert gap < 0.03


@pytest.mark.parametrize("settings", [[], ["ppo.epochs=2"], ["kl.coef=0.1"], ["method=ppo"]], ids=str)
def test_the_built_in_samplers_gap_is_logged_whichever_pass_scores_first(train, monkeypatch, settings):
    def completion(sample, sound=Sample.completion):
        return dataclasses.replace(sound(sample), logprobs=[logprob - 0.25 for logprob in sample.logprobs])

    settings = ("llama", *RLOO, *settings)
    assert all(line[GAP] < 1e-5 for line in train(*settings).metrics)
    monkeypatch.setattr(Sample, "completion", completion)
    assert [line[GAP] for line in train(*settings).metrics] == pytest.approx([0.25] * 2, abs=1e-5)
