"""What a rollout computes, and what it does not."""

import collections
import contextlib
import functools
import gc
import weakref
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from forktune import load_config, run
from forktune.engine.distributed.micro_batches import MicroBatcher
from forktune.engine.rollouts import local_sampler
from forktune.models.options import LoraOptions, Optimizations, Trainable
from forktune.models.sampling import prepared_linear
from forktune.models.sampling.interface import Request, SamplingParams
from forktune.models.sampling.paged_decoder import PagedDecoder
from forktune.models.sampling.prepared_block import PreparedBlock
from forktune.models.sampling.sampling_weights import SamplingWeights
from forktune.models.scoring.plan import Distribution
from forktune.models.scoring.scorer import ScoringModel
from tests import support
from tests.engine.ranks import on_two_ranks
from tests.models.test_scoring import forks_for, policy_for
from tests.support import LORA, SGD, VARIED_REWARD, close

RLOO = ("method=rloo", *SGD, VARIED_REWARD, "rollout={max_new_tokens: 6, samples_per_prompt: 4}")


@contextlib.contextmanager
def passes():
    """Yield the tokens of each scoring pass after the first sample, by whether it has gradients."""
    tokens, run_model, sample = (
        collections.defaultdict(list),
        ScoringModel._run_model,
        local_sampler.LocalSampler.sample,
    )

    def counted(self, inputs, *more, **named):
        tokens[torch.is_grad_enabled()].append(inputs.ids.numel())
        return run_model(self, inputs, *more, **named)

    def sampled(*arguments):
        completions = sample(*arguments)
        tokens.clear()
        return completions

    with patch.object(ScoringModel, "_run_model", counted), patch.object(local_sampler.LocalSampler, "sample", sampled):
        yield tokens


def test_one_update_computes_each_prompt_once_and_neither_old_scores_nor_tied_groups(train):
    lengths = []

    def tied_for_b(prompts, completion_ids):
        lengths.extend(map(len, completion_ids))
        return [ids[0] * ("a" in prompt) for prompt, ids in zip(prompts, completion_ids, strict=True)]

    rows = [{"prompt": "a" * 100}, {"prompt": "b" * 100}]
    settings = [*RLOO, "rewards=[]", "data.shuffle=false", "train.micro_batch_tokens=24"]
    with passes() as tokens:
        train("llama", *settings, rows=rows, rewards=[tied_for_b])
    prompt, *answers = tokens[True]
    assert prompt == 103 and len(answers) > 1 and not tokens[False]
    assert sum(answers) == sum(lengths[:4]) + len(answers)  # each pass has the prompt's last token too

    with passes() as tokens:
        train("llama", *settings, "ppo.epochs=2", rows=rows, rewards=[tied_for_b])
    assert tokens[False] == [prompt, *answers] and tokens[True] == [prompt, *answers] * 2


def test_a_step_of_only_ties_still_moves_adam_as_a_gradient_of_0_would(train):
    def first_step_only(completion_ids, trainer_state):
        return [ids[0] * (trainer_state.global_step == 0) for ids in completion_ids]

    settings = [*RLOO, "rewards=[]", "train.optimizer=adamw"]
    skipping = train("llama", *settings, rewards=[first_step_only])
    with patch("forktune.engine.methods.policy_gradient._learns_only_from_advantages", return_value=False):
        close(skipping.weights, train("llama", *settings, rewards=[first_step_only]).weights, 1e-6)
    assert [(metrics["grad_norm"] > 0, metrics["ppo/updates"]) for metrics in skipping.metrics] == [(1, 1), (0, 1)]


@pytest.mark.parametrize("family", ["gemma3", "llava", "qwen2_audio", "gemma2", "paligemma"])
def test_a_group_over_the_budget_gives_the_same_update(train, family, failed_checks):
    trains_media = ["model.train_projector=true"] * (family != "gemma2")
    settings = [*RLOO, LORA, *trains_media, "kl.coef=0.1", "train.gradient_checkpointing=true", "train.batch_size=2"]
    rows = support.pairs(family, 4)
    whole = train(family, *settings, "train.micro_batch_tokens=4096", rows=rows)
    close(train(family, *settings, "train.micro_batch_tokens=1", rows=rows).weights, whole.weights, 1e-6)
    assert failed_checks == []


def test_a_held_prompts_keys_are_freed_after_its_last_pass(tiny):
    fork = forks_for(tiny, "llama")[0]
    policy = policy_for(tiny("llama"), fork, "auto", rolls_out=True, gradient_checkpointing=True)
    parts = MicroBatcher(processes=None, budget=1).divide(fork, policy)
    for part in parts:
        policy.score([part]).logprobs.sum().backward()
        if part is parts[0]:
            keys = [weakref.ref(own.keys._base) for own in part.prefix._attached.values()]
    gc.collect()
    assert len(keys) == 2 and all(reference() is None for reference in keys)


def adapted(tiny, family, dtype=torch.float32, **runtime):
    fork = forks_for(tiny, family)[0]
    lora = Trainable(LoraOptions(r=4, alpha=8, experts=family == "mixtral"))
    policy = policy_for(tiny(family), fork, "auto", lora, dtype, rolls_out=True, **runtime)
    for factor in policy.adapters.trained_modules("lora_B"):
        torch.nn.init.normal_(factor.weight, std=0.1)
    return policy, fork


def with_copies(policy, whole_blocks=False):
    copies = SamplingWeights(policy.scorer.model, policy.scorer.dtype, whole_blocks)
    copies.make()
    return copies.in_use()


@torch.no_grad()
@pytest.mark.parametrize("onednn", [False, True])
@pytest.mark.parametrize("family", ["llama", "mistral", "qwen3", "large_keys", "gpt2", "mixtral"])
@pytest.mark.parametrize("whole_blocks", [False, True])
def test_prepared_weights_give_the_adapted_models_scores_and_leave_it_as_it_was(tiny, family, onednn, whole_blocks):
    policy, fork = adapted(tiny, family, optimizations=Optimizations(onednn=onednn))
    for name, weight in policy.scorer.named_parameters():
        weight += torch.rand_like(weight) * ("norm" in name)  # they start at 1, which would hide a mix-up
    expected, before = policy.score([fork]).logprobs, dict(policy.scorer.named_parameters())
    with (
        pytest.raises(KeyError),
        with_copies(policy, whole_blocks),
        support.counted(PreparedBlock, "__call__") as calls,
    ):
        with policy.adapters.only([]):  # the update is in the copies
            close(policy.score([fork]).logprobs, expected, 2e-3 if family == "large_keys" else 3e-5)
        assert calls.called == (whole_blocks and family not in ("gpt2", "mixtral"))
        raise KeyError
    assert all(weight is before[name] for name, weight in policy.scorer.named_parameters())
    assert torch.equal(policy.score([fork]).logprobs, expected)
    with policy.adapters.only([]):
        assert (policy.score([fork]).logprobs - expected).abs().max() > 0.1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_small_update_survives_in_16_bits(dtype):
    weight = torch.randn(512, 512, generator=torch.Generator().manual_seed(0)).sign().to(dtype) * 1.5
    update = torch.finfo(dtype).eps / 8  # an eighth of its step there
    assert torch.equal((weight.float() + update).to(dtype), weight)
    assert torch.equal(prepared_linear._dithered(weight.float(), dtype), weight)
    kept = prepared_linear._dithered(weight.float() + update, dtype).float() - weight.float()
    assert kept.mean().item() == pytest.approx(update, rel=0.02) and kept.mean(1).std() < update / 5


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = collections.Counter()

    def __torch_dispatch__(self, operation, types, arguments=(), named=None):
        self.counts[operation.overloadpacket.__name__] += not operation.is_view
        return operation(*arguments, **named or {})


@pytest.mark.parametrize("rows", [None, 2], ids=["static", "continuous"])
def test_a_token_takes_no_more_kernels_with_lora(tiny, rows):
    with_lora, fork = adapted(tiny, "llama", torch.bfloat16)
    frozen = policy_for(tiny("llama"), fork, "auto", support.FROZEN, torch.bfloat16, rolls_out=True)

    def of_a_token(policy):
        counts = []
        for tokens in (3, 4):
            with (
                with_copies(policy),
                Operations() as operations,
            ):
                support.decoded(policy, [Request(fork, 2, (0,))], SamplingParams(tokens, Distribution()), (), rows)
            counts.append(operations.counts)
        return counts[1] - counts[0]

    assert of_a_token(with_lora) == of_a_token(frozen)


def test_the_batch_follows_the_free_memory_and_not_the_token_budget(train, monkeypatch):
    def largest_batch(free_bytes):
        monkeypatch.setattr(local_sampler, "free_memory_bytes", lambda device: free_bytes)
        with support.counted(PagedDecoder, "step") as steps:
            trained = train("llama", *RLOO, "train.micro_batch_tokens=1", "train.steps=1")
        return max(len(call.args[1]) for call in steps.call_args_list), [one["response"] for one in trained.samples]

    (many, expected), (few, found) = largest_batch(2**30), largest_batch(2**20)
    assert 2 < few < 14 < many and found == expected


def test_the_decoding_step_compiles_as_one_graph_which_later_steps_reuse(train, monkeypatch):
    graphs, compile = [], torch.compile

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(torch, "compile", functools.partial(compile, backend=backend, fullgraph=True))
    settings = [*RLOO, LORA, "train.batch_size=2", "train.steps=3"]
    close(train("llama", *settings, "rollout.compile=true").weights, train("llama", *settings).weights, 1e-6)
    assert 1 <= len(graphs) < 3


def train_counting_gathers(configs, rank):
    from torch.distributed.fsdp._fully_shard import _fsdp_param_group as groups

    sample = local_sampler.LocalSampler.sample
    for config, free_bytes in zip(configs, (2**30, 2**18), strict=True):
        with patch.object(groups, "foreach_all_gather", wraps=groups.foreach_all_gather) as gather:

            def counted(*arguments, gather=gather, config=config):
                gather.reset_mock()
                completions = sample(*arguments)
                Path(config.output_dir, f"gathers-{rank}").write_text(str(gather.call_count))
                return completions

            with (
                patch.object(local_sampler, "free_memory_bytes", return_value=free_bytes if rank else 2**30),
                patch.object(local_sampler.LocalSampler, "sample", counted),
            ):
                run(config)


def test_sharded_weights_are_gathered_once_where_they_fit_on_every_rank(train, configure):
    settings = [*RLOO, LORA, "train.batch_size=3", "train.steps=2"]
    configs = [load_config(configure(), [*settings, "train.shard=true", f"output_dir={n}"]) for n in ("fit", "tight")]
    assert on_two_ranks(functools.partial(train_counting_gathers, configs)) == [0, 0]
    expected = train("llama", *settings).weights
    for name in ("fit", "tight"):
        close(support.Run(name).weights, expected, 1e-6)
    units = 3  # two blocks, and the rest
    assert int(Path("fit/gathers-0").read_text()) == units and int(Path("tight/gathers-0").read_text()) >= 6 * units
