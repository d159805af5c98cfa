import contextlib
import dataclasses

import numpy as np
import pytest
import torch
import transformers

from forktune.models.attention import slot_attention
from forktune.models.attention.packed_attention import LayerKeys
from forktune.models.families import stop_ids
from forktune.models.sampling.continuous_batching import SlotBatch
from forktune.models.sampling.interface import Request, SamplingParams
from forktune.models.sampling.samples import Sample
from forktune.models.scoring.plan import Distribution
from tests import support
from tests.models.test_scoring import forks_for, policy_for
from tests.simulated_cuda import simulated_cuda
from tests.tiny import MEDIA_FAMILIES, text_model

GAP = "rollout/sampler_gap"
ROLLOUT = "rollout={max_new_tokens: 16, samples_per_prompt: 4, mask_truncated: false}"
RLOO = ("method=rloo", support.VARIED_REWARD, ROLLOUT)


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
            support.close(
                [logprob for one in completions for logprob in one.logprobs], scores.logprobs[scores.mask].tolist()
            )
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
    found = policy.score([fork.with_answers(support.answers([50]))], banning).logprobs[0, 0]
    support.close(found, (chances[50] / (1 - chances[plain.config.image_token_id])).log(), 1e-6)


def test_every_stop_id_of_the_checkpoint_counts(tiny):
    model = support.plain_model(tiny("llama"))
    model.generation_config.eos_token_id = [2, 77]
    assert stop_ids(model, 5, None) == {2, 5, 77}


def rounded_product(left, right):
    """A product whose result is in its inputs' dtype."""
    return (left @ right).float()


def attention_error(device):
    """Three rows in two slots, after prompts of 100 and 60 tokens. Return the slots' error and SDPA's."""
    torch.manual_seed(0)
    query, prompt_key, own_key = torch.randn(3, 4, 1, 128), torch.randn(2, 2, 100, 128), torch.randn(3, 2, 40, 128)
    for states, offset in ((query, 20), (prompt_key, 170), (own_key, 170)):
        states[..., :2] += offset
    inputs = (query, prompt_key, own_key, torch.randn_like(prompt_key), torch.randn_like(own_key))
    query, prompt_key, own_key, prompt_value, own_value = (tensor.bfloat16() for tensor in inputs)
    slots, lengths = [0, 1, 0], [100, 60, 100]

    def by_sdpa(dtype):
        outputs = []
        for row, (slot, length) in enumerate(zip(slots, lengths, strict=True)):
            key = torch.cat([prompt_key[slot, :, :length], own_key[row]], dim=1)
            value = torch.cat([prompt_value[slot, :, :length], own_value[row]], dim=1)
            states = (tensor[None].to(dtype) for tensor in (query[row], key, value))
            outputs.append(torch.nn.functional.scaled_dot_product_attention(*states, enable_gqa=True))
        return torch.cat(outputs).transpose(1, 2).double()

    like = LayerKeys(own_key.to(device), own_value.to(device), None)
    cache = slot_attention.LayerCache(like, torch.bfloat16, own=(4, 42), prompts=(2, 100))
    for slot in range(2):
        prompt = LayerKeys(prompt_key[slot, None].to(device), prompt_value[slot, None].to(device), None)
        cache.store_prompt(slot, prompt, torch.arange(lengths[slot]).to(device))
    cache.keys[:3, :, :39], cache.values[:3, :, :39] = like.keys[:, :, :39], like.values[:, :, :39]
    bias = torch.zeros(3, 1, 1, 140)
    bias[1, ..., 60:100] = -torch.inf
    places = (torch.tensor(table).to(device) for table in ([0, 1, 2], [39] * 3, slots, [0, 0, 1], [[0, 2], [1, 0]]))
    cache.step = slot_attention.Step(*places, {None: bias.to(device)})
    with torch.autocast(device, torch.bfloat16):
        found = slot_attention.attend(cache, query.to(device), like.keys[:, :, 39:], like.values[:, :, 39:])
    exact = by_sdpa(torch.float64)
    return [float((one - exact).norm() / exact.norm()) for one in (found.cpu().double(), by_sdpa(torch.bfloat16))]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_slots_attend_to_large_keys_in_bfloat16_as_well_as_sdpa(monkeypatch, device):
    with simulated_cuda() if device == "cuda" else contextlib.nullcontext():
        ours, of_sdpa = attention_error(device)
        assert ours < 2 * of_sdpa < 0.01
        monkeypatch.setattr(slot_attention, "_float32_product", rounded_product)
        assert attention_error(device)[0] > 0.3


@pytest.fixture
def large_keys(tiny):
    """A Qwen2 with biases as large as Qwen2.5's, on its slowest rotary channels."""
    config, tokenizer = text_model(transformers.Qwen2Config, hidden_size=128, num_attention_heads=2)
    config.rope_parameters["rope_theta"] = 1e6
    torch.manual_seed(0)
    model = transformers.Qwen2ForCausalLM(config)
    for name, weight in model.named_parameters():
        if weight.ndim > 1:
            torch.nn.init.normal_(weight, std=0.08)
        elif name.endswith(("q_proj.bias", "k_proj.bias")):
            weight.data.view(-1, 2, 32)[..., -1] = 170 if "k_proj" in name else 20
    model.save_pretrained("qwen")
    tokenizer.save_pretrained("qwen")
    return ("llama", "model.name=./qwen", support.LORA, "model.dtype=bfloat16", *RLOO, "train.steps=1")


def test_a_run_on_large_keys_samples_in_slots_from_the_model_that_trains(train, large_keys, monkeypatch):
    with support.counted(SlotBatch, "step") as steps:
        sound = train(*large_keys).metrics[0][GAP]
    assert steps.call_count > 10

    monkeypatch.setattr(slot_attention, "_float32_product", rounded_product)
    monkeypatch.setattr("forktune.models.self_check.rollouts.slot_attention_differs", lambda scorer: None)
    monkeypatch.setattr("forktune.models.self_check.rollouts.slots_differ", lambda plain, model: None)
    rounded = train(*large_keys).metrics[0][GAP]
    assert sound < 0.03 and rounded > 0.1


@pytest.mark.parametrize("has_large_keys", [True, False])
def test_the_start_up_check_catches_scores_that_are_rounded(train, large_keys, monkeypatch, capsys, has_large_keys):
    monkeypatch.setattr(slot_attention, "_float32_product", rounded_product)
    settings = [setting for setting in large_keys if has_large_keys or "model.name" not in setting]
    gap = train(*settings).metrics[0][GAP]
    assert "a copy of a prompt's keys for each sample, because attention to large keys" in capsys.readouterr().err
    assert gap < 0.03


@pytest.mark.parametrize("settings", [[], ["ppo.epochs=2"], ["kl.coef=0.1"], ["method=ppo"]], ids=str)
def test_the_built_in_samplers_gap_is_logged_whichever_pass_scores_first(train, monkeypatch, settings):
    def completion(sample, sound=Sample.completion):
        return dataclasses.replace(sound(sample), logprobs=[logprob - 0.25 for logprob in sample.logprobs])

    settings = ("llama", *RLOO, *settings)
    assert all(line[GAP] < 1e-5 for line in train(*settings).metrics)
    monkeypatch.setattr(Sample, "completion", completion)
    assert [line[GAP] for line in train(*settings).metrics] == pytest.approx([0.25] * 2, abs=1e-5)
