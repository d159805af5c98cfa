import numpy as np
import pytest
import torch

from forktune.models.sampling.interface import Request, SamplingParams, stop_ids
from forktune.models.scoring.plan import Distribution
from tests import support
from tests.models.test_scoring import forks_for, policy_for
from tests.tiny import MEDIA_FAMILIES


@torch.no_grad()
@pytest.mark.parametrize("family", ["llama", "gpt2", "mistral", "lfm2", "bloom", "qwen2_vl", *MEDIA_FAMILIES])
def test_batched_samples_are_those_of_plain_passes_whatever_the_generation_config(tiny, family):
    forks, stops = forks_for(tiny, family), set(range(20, 70))
    policy, plain = policy_for(tiny(family), forks[0], "auto"), support.plain_model(tiny(family))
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
            support.close([logp for one in completions for logp in one.logps], scores.logps[scores.mask].tolist())
            support.close([h for one in completions for h in one.entropies], scores.entropy[scores.mask].tolist())
    assert len({len(completion.ids) for completions in ways[0] for completion in completions}) > 1


@pytest.mark.parametrize("rows", [None, 6], ids=["wave", "slots"])
def test_a_prompt_is_prefilled_once_and_finished_samples_cost_nothing(tiny, rows):
    forks, steps = forks_for(tiny, "llama"), []
    policy = policy_for(tiny("llama"), forks[0], "auto")
    policy.scorer.model.get_input_embeddings().register_forward_pre_hook(lambda _, args: steps.append(args[0].shape))
    requests = [Request(fork, 8, (seed,)) for seed, fork in enumerate(forks)]
    sampled = support.decoded(policy, requests, SamplingParams(9, Distribution()), range(100), rows, slots=4)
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
    found = policy.score([fork.with_answers(support.answers([50]))], banning).logps[0, 0]
    support.close(found, (chances[50] / (1 - chances[plain.config.image_token_id])).log(), 1e-6)


def test_every_stop_id_of_the_checkpoint_counts(tiny):
    model = support.plain_model(tiny("llama"))
    model.generation_config.eos_token_id = [2, 77]
    assert stop_ids(model, 5, None) == {2, 5, 77}
