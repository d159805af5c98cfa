import numpy as np
import pytest
import torch

from forktune.models.sampling.decoding import CachedSampler, stop_ids
from tests import support
from tests.models.test_scoring import forks_for, policy_for
from tests.tiny import MEDIA_FAMILIES


@torch.no_grad()
@pytest.mark.parametrize("family", ["llama", "gpt2", "mistral", "lfm2", "bloom", "qwen2_vl", *MEDIA_FAMILIES])
def test_batched_samples_are_those_of_plain_passes_whatever_the_generation_config(tiny, family):
    forks, stops = forks_for(tiny, family), set(range(20, 70))
    scorer = policy_for(tiny(family), forks[0], "auto").scorer
    scorer.model.generation_config.update(do_sample=True, top_k=1, min_new_tokens=6, repetition_penalty=5.0)
    draws = list(np.random.default_rng(0).random((len(forks), 3, 6)))
    with scorer.sampled(0.7):
        sampled = CachedSampler(scorer, stops, bool)(forks, draws)
    plain = support.plain_model(tiny(family))
    expected = [
        [support.plain_sample(plain, fork, row, 0.7, stops) for row in own]
        for fork, own in zip(forks, draws)
    ]
    assert [fork.answers for fork in sampled] == expected
    assert len({len(answer) for answers in expected for answer in answers}) > 1


def test_a_prompt_is_prefilled_once_and_finished_samples_cost_nothing(tiny):
    forks, shapes = forks_for(tiny, "llama"), []
    scorer = policy_for(tiny("llama"), forks[0], "auto").scorer
    scorer.model.get_input_embeddings().register_forward_pre_hook(lambda _, args: shapes.append(args[0].shape))
    sampled = CachedSampler(scorer, set(range(100)), bool)(forks, list(np.random.default_rng(0).random((4, 8, 9))))
    assert shapes[0][0] == 4
    assert sum(shape.numel() for shape in shapes[1:]) == sum(len(a) - 1 for fork in sampled for a in fork.answers)


@torch.no_grad()
def test_a_media_placeholder_is_banned_in_scoring_too(tiny):
    fork = forks_for(tiny, "llava")[1]
    scorer, plain = policy_for(tiny("llava"), fork, "auto").scorer, support.plain_model(tiny("llava"))
    chances = support.plain_pass(plain, fork, []).logits[0, -1].softmax(-1)
    with scorer.sampled(1.0):
        found = scorer([fork.with_answers([[50]])]).logps[0, 0]
    support.close(found, (chances[50] / (1 - chances[plain.config.image_token_id])).log(), 1e-6)


def test_every_stop_id_of_the_checkpoint_counts(tiny):
    model = support.plain_model(tiny("llama"))
    model.generation_config.eos_token_id = [2, 77]
    assert stop_ids(model, 5, None) == {2, 5, 77}
