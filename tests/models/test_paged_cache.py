"""The paged KV cache: what it shares, what it does when it is full, its size, and its CUDA graphs."""

import dataclasses
import gc
import weakref
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
import transformers

from benchmarks import random_models
from forktune.data.fork import Fork
from forktune.engine import generate
from forktune.engine.distributed.micro_batches import MicroBatcher
from forktune.engine.distributed.process_group import ProcessGroup
from forktune.engine.distributed.run_models import TokenBytes
from forktune.engine.rollouts.local_sampler import LocalSampler
from forktune.models.attention import paged_attention
from forktune.models.options import LoraOptions, Trainable
from forktune.models.sampling import cuda_graphs
from forktune.models.sampling.continuous_batching import ContinuousBatch
from forktune.models.sampling.interface import Request, SamplingParams, Stops
from forktune.models.sampling.page_table import Context, PageTable
from forktune.models.sampling.paged_cache import PagedCache, carried_by_layer
from forktune.models.sampling.paged_decoder import PagedDecoder
from forktune.models.sampling.sampling_weights import SamplingWeights
from forktune.models.scoring.plan import Distribution
from tests import support
from tests.engine.test_memory import estimated
from tests.models.test_scoring import HYBRIDS, forks_for, policy_for
from tests.simulated_cuda import simulated_cuda
from tests.support import close, plain_logprobs, plain_model
from tests.tiny import text_model

FAMILIES = ("llama", "gpt2", "mistral", "gpt_oss", "llava", "qwen2_vl", "gemma3", "paligemma", *HYBRIDS)


@pytest.fixture(autouse=True)
def small_pages(monkeypatch):
    monkeypatch.setattr(paged_attention.PlainPages, "page_tokens", 4)


def sampling(tiny, family, **settings):
    forks = [fork.with_answers([]) for fork in forks_for(tiny, family)]
    return policy_for(tiny(family), forks[0], "auto", rolls_out=True, **settings), forks


def sampler_for(policy, budget=512):
    return LocalSampler(policy, MicroBatcher(ProcessGroup(), budget), Stops(()), TokenBytes(1, 1))


def params_for(policy, tokens):
    return SamplingParams(tokens, Distribution(banned_ids=policy.scorer.media_ids))


@torch.no_grad()
def assert_as_plain_passes(folder, requests, sampled):
    plain = plain_model(folder)
    for request, completions in zip(requests, sampled, strict=True):
        for one in completions:
            logits = support.plain_pass(plain, request.prompt, one.ids).logits[0, -len(one.ids) - 1 : -1]
            expected = support.without_placeholders(plain, logits).log_softmax(-1)[range(len(one.ids)), one.ids]
            close(one.logprobs, expected.tolist())


def computed_tokens(reads):
    return sum(len(one.context.tokens) - one.cached for call in reads.call_args_list for one in call.args[1])


@pytest.mark.parametrize("family", FAMILIES)
def test_when_pages_run_out_a_sample_waits_and_nothing_is_lost(tiny, family, failed_checks):
    policy, forks = sampling(tiny, family)
    requests, params = [Request(fork, 3, (seed,)) for seed, fork in enumerate(forks)], params_for(policy, 30)
    in_plenty = support.decoded(policy, requests, params, (), rows=8, pages=500)
    fewest = -(-max(len(fork.prompt) for fork in forks) // 4) + 9  # for one sample
    for pages in (fewest, fewest + 12):
        with support.counted(PagedDecoder, "prefill") as reads:
            sampled = support.decoded(policy, requests, params, (), rows=8, pages=pages)
        assert any(one.sampled for call in reads.call_args_list for one in call.args[1])  # some were set aside
        assert [[one.ids for one in own] for own in sampled] == [[one.ids for one in own] for own in in_plenty]
    assert_as_plain_passes(tiny(family), requests, sampled)
    assert failed_checks == []


@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "paligemma"])
def test_a_later_turn_reads_only_what_is_new_until_the_weights_change(tiny, family):
    policy, forks = sampling(tiny, family)
    forks = [dataclasses.replace(fork, prompt=[*range(30, 38), *fork.prompt]) for fork in forks]
    sampler, params = sampler_for(policy), params_for(policy, 7)
    first = sampler.sample([Request(fork, 2, (seed,)) for seed, fork in enumerate(forks)], params)
    later = [
        Request(dataclasses.replace(fork, prompt=[*fork.prompt, *one.ids, 60, 61, 62]), 2, (9,))
        for fork, completions in zip(forks, first, strict=True)
        for one in completions
    ]
    with support.counted(PagedDecoder, "prefill") as reads:
        assert_as_plain_passes(tiny(family), later, sampler.sample(later, params))
    assert computed_tokens(reads) == (1 + 3) * len(later)  # a sample's last token had not been run

    with torch.no_grad():
        policy.scorer.model.get_input_embeddings().weight.mul_(1.5)
    policy.scorer.model.save_pretrained("updated")
    sampler.note_new_weights()
    assert_as_plain_passes("updated", later, sampler.sample(later, params))


@pytest.mark.parametrize("family", ["llava", "qwen2_vl", "gemma3", "paligemma", "qwen2_audio"])
def test_equal_ids_with_other_media_or_none_share_nothing_that_differs(tiny, family):
    policy, (fork, *_) = sampling(tiny, family)
    fork = dataclasses.replace(fork, prompt=[*range(30, 42), *fork.prompt])
    changed = {name: -tensor if tensor.is_floating_point() else tensor for name, tensor in fork.media.items()}
    prompts = [fork, dataclasses.replace(fork, media=changed), Fork([*range(30, 45)], []), fork]
    requests, params = [Request(prompt, 1, (0,)) for prompt in prompts], params_for(policy, 5)
    sampler = sampler_for(policy)
    assert_as_plain_passes(tiny(family), requests, [sampler.sample([request], params)[0] for request in requests])
    assert_as_plain_passes(tiny(family), requests, sampler_for(policy).sample(requests, params))


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
@pytest.mark.parametrize("budget", [512, 1], ids=["one pass", "a pass each"])
def test_pages_are_taken_as_samples_grow_and_a_common_prefix_has_them_once(tiny, family, budget):
    policy, _ = sampling(tiny, family)
    requests = [Request(Fork([*range(30, 70), *[own] * 10], []), 4, (own,)) for own in (80, 81, 82)]
    used = []

    def step(decoder, contexts, sound=PagedDecoder.step):
        used.append(len({page for context in contexts for page in context.pages}))
        return sound(decoder, contexts)

    with patch.object(PagedDecoder, "step", step):
        sampled = sampler_for(policy, budget).sample(requests, params_for(policy, 8))
    # Ten pages of the prefix, two whole ones of each prompt, and each sample's own, which begin with two of its tokens.
    assert used == [10 + 3 * 2 + 12 * own for own in (1, 1, 2, 2, 2, 2, 3)]
    assert_as_plain_passes(tiny(family), requests, sampled)


@pytest.mark.parametrize("has_states", [False, True])
def test_under_random_use_each_context_reads_its_own_tokens_and_no_page_leaks(has_states):
    generator = np.random.default_rng(0)
    table, live = PageTable(4, has_states), []
    table.pages.grow_to(30)
    table.states.grow_to(8)
    memory = np.zeros((31, 4), dtype=int)
    for _ in range(3000):
        if live and generator.random() < 0.3:
            table.keep(live.pop(generator.integers(len(live))))
            continue
        if not live or generator.random() < 0.4:
            live.append(table.fork(*table.longest_prefix(generator.integers(1, 3, 12).tolist())))
        context = live[generator.integers(len(live))]
        new = generator.integers(1, 3, generator.integers(1, 7)).tolist()
        if table.make_room([context], len(new)):
            table.extend(context, new)
            memory[list(table.pages.copies)] = memory[list(table.pages.copies.values())]
            table.pages.copies.clear()
            memory.reshape(-1)[table.places(context, len(context.tokens) - len(new), len(context.tokens))] = new
        assert all(memory.reshape(-1)[table.places(one, 0, len(one.tokens))].tolist() == one.tokens for one in live)
    for context in live:
        table.keep(context)
    assert table.make_room([], 0, spare=30) and table.states.used == 0


def test_llama_3_8b_on_80_gb_has_150_samples_of_2000_tokens_at_once():
    """The twin has the real model's keys and vocabulary, and what is free is what the real one would leave."""
    keys = {"num_hidden_layers": 32, "num_key_value_heads": 8, "head_dim": 128, "vocab_size": 128_256}
    real = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32}
    transformers.LlamaConfig(**keys, **real).save_pretrained("8b")
    needs = estimated("8b", "model.lora={}", value_bytes=2)
    twin = text_model(transformers.LlamaConfig, **keys, hidden_size=8, intermediate_size=8, num_attention_heads=8)
    folder = random_models.write(twin, Path("twin"))

    requests = [Request(Fork([seed + 10] * 200, []), 16, (seed,)) for seed in range(32)]
    with (
        simulated_cuda(free_bytes=80e9 - needs.held - 1e9),  # and CUDA's own context
        patch.object(SamplingWeights, "bytes", 2 * 7e9),
        patch.object(PagedCache, "grow_to", lambda cache, pages, states: cache.table.pages.grow_to(pages)),
        patch.object(ContinuousBatch, "finish", autospec=True) as finish,
    ):
        policy = policy_for(folder, Fork([1, 20], []), "shared", support.FROZEN, torch.bfloat16, device="cuda")
        plan = dataclasses.replace(policy.plan, continuous_batching=True, flash_decoding=True)
        policy = dataclasses.replace(policy, plan=plan, carried=carried_by_layer(policy))
        sampler = LocalSampler(policy, MicroBatcher(ProcessGroup(), 16384), Stops(()), needs.per_sampled_token)
        sampler._decode(requests, SamplingParams(4096, Distribution()), stays_sharded=False)
    batch = finish.call_args.args[0]
    table, admitted = batch.decoder.cache.table, 0
    assert batch.decoder.cache.page_bytes == 256 * 128 * 2**10
    while table.make_room([context := Context()], 200 + 2000):
        table.extend(context, [0] * 2200)
        admitted += 1
    assert 150 <= admitted <= batch.capacity.rows
    assert needs.held + table.pages.size * batch.decoder.cache.page_bytes < 0.9 * 80e9


def test_the_cache_is_freed_at_once_for_the_update(tiny):
    policy, forks = sampling(tiny, "llama")
    sampler = sampler_for(policy)
    gc.disable()  # a cycle would keep most of a GPU's memory until the collector came by
    try:
        sampler.sample([Request(fork, 2, (0,)) for fork in forks * 2], params_for(policy, 3))
        keys = [weakref.ref(pages.keys) for pages in sampler._session.decoder.cache.pages.values()]
        sampler.release_memory()
        assert [reference() for reference in keys] == [None, None]
    finally:
        gc.enable()


def test_a_step_has_few_shapes_and_little_padding():
    sizes = {rows: cuda_graphs.padded_size(rows) for rows in range(1, 1025)}
    assert len(set(sizes.values())) == 15
    assert all(rows <= size <= max(64, 1.5 * rows) for rows, size in sizes.items())


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2", "llava", "qwen2_vl", *HYBRIDS[:2]])
def test_replayed_graphs_give_the_samples_of_plain_passes(tiny, family, failed_checks):
    with simulated_cuda() as device:
        policy, forks = sampling(tiny, family, device="cuda")
        requests = [Request(fork, 3, (seed,), room=6 + 5 * seed) for seed, fork in enumerate(forks)]
        device.captures = device.replays = 0
        with support.counted(PagedDecoder, "step") as steps:
            sampled = sampler_for(policy).sample(requests, params_for(policy, 30))
    assert failed_checks == [] and 0 < device.captures <= 5 and device.replays >= steps.call_count - 6
    assert_as_plain_passes(tiny(family), requests, sampled)


def test_in_bfloat16_a_gpu_decodes_with_flash_attention_in_one_launch_a_step(tiny, failed_checks):
    def launches(tokens):
        device.reset()
        sampler_for(policy).sample([Request(forks[0], 3, (0,))], params_for(policy, tokens))
        return device.kernels

    with simulated_cuda() as device:
        lora = Trainable(LoraOptions(4, 8))
        policy, forks = sampling(tiny, "deep", device="cuda", dtype=torch.bfloat16, trainable=lora)
        assert launches(6) - launches(5) < 50  # which are for drawing the token
    assert failed_checks == [] and device.attention["flash decoding"]


def test_a_model_that_waits_for_the_device_is_never_captured(tiny, capsys):
    def rotate_half(states, sound=transformers.models.llama.modeling_llama.rotate_half):
        return sound(states) if states.sum().item() else states

    with simulated_cuda() as device, patch("transformers.models.llama.modeling_llama.rotate_half", rotate_half):
        policy, _ = sampling(tiny, "llama", device="cuda")
    assert policy.plan.continuous_batching and not policy.plan.cuda_graphs and device.captures == 0
    assert "waits for the device within a step" in capsys.readouterr().err


def test_a_graph_that_replays_stale_inputs_fails_its_check(tiny, capsys):
    def run(graphs, name, function, on_host, sound=cuda_graphs.Graphs.run):
        return sound(graphs, name, function, vars(graphs).setdefault("first", on_host))

    with simulated_cuda(), patch.object(cuda_graphs.Graphs, "run", run):
        policy, _ = sampling(tiny, "llama", device="cuda")
    assert policy.plan.continuous_batching and not policy.plan.cuda_graphs
    assert "a replayed step's log-probs are off" in capsys.readouterr().err


def test_without_a_sound_flash_attention_the_cache_is_read_by_plain_operations(tiny, capsys):
    with simulated_cuda(), patch("torch.nn.attention.varlen.varlen_attn", autospec=True, side_effect=RuntimeError):
        policy, forks = sampling(tiny, "llama", device="cuda", dtype=torch.bfloat16)
        ((completion,),) = sampler_for(policy).sample([Request(forks[0], 1, (0,))], params_for(policy, 5))
    assert policy.plan.cuda_graphs and "will not use FlashAttention" in capsys.readouterr().err
    close(completion.logprobs, plain_logprobs(plain_model(tiny("llama")), forks[0], completion.ids).tolist(), 0.1)


def test_offline_evaluation_and_generate_use_the_paged_cache(train):
    with (
        support.counted(PagedDecoder, "step") as steps,
        patch("forktune.engine.rollouts.local_sampler.decode_static_batch") as static,
    ):
        run = train("llama", "data.eval=0.3")
        in_training = steps.call_count
        generate.main(
            [str(run.path), "--data", support.write_jsonl("new.jsonl", support.pairs(count=2)), "--max-new-tokens", "9"]
        )
    assert 6 < in_training < steps.call_count - 8 and not static.called
