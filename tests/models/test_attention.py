"""Attention and recurrent layers over a packed row: against the formula, and what they keep in memory."""

import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from forktune.data.fork import Answer, Fork
from forktune.engine.distributed.micro_batches import MicroBatcher
from forktune.models.attention import kernels, recurrent_layers, tiled_attention
from forktune.models.attention.paged_attention import FlashPages, PlainPages
from forktune.models.self_check.attention import pages_error, tiles_error
from tests import support
from tests.models.test_scoring import HYBRIDS, assert_matches, policy_for
from tests.simulated_cuda import simulated, simulated_cuda
from tests.support import answers, plain_model

TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 0.01, torch.float16: 0.002}


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize(
    "case",
    [{"window": 999}, {"window": 1}, {"window": 6}, {"soft_cap": 2.0}, {"unit": 12, "window": 100, "head_size": 8}],
    ids=str,
)
def test_tiles_give_the_formulas_output_and_gradients(device, dtype, case):
    with simulated(device):
        output, of_query, of_key, *others = tiles_error(torch.device(device), dtype, **case)
    assert max(output, *others) < 2 * TOLERANCES[dtype] and max(of_query, of_key) < 3 * TOLERANCES[dtype]


@pytest.mark.parametrize("soft_cap", [None, 2.0])
def test_a_long_causal_tile_is_right_in_blocks(soft_cap):
    errors = tiles_error(torch.device("cpu"), torch.float32, window=9999, head_size=8, soft_cap=soft_cap, unit=20)
    assert max(errors) < 2e-5


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize(("device", "kind"), [("cpu", PlainPages), ("cuda", PlainPages), ("cuda", FlashPages)])
@pytest.mark.parametrize("window", [None, 1, 10, 32, 45, 300])
@pytest.mark.parametrize("are_large", [False, True])
def test_pages_give_the_formulas_output(device, kind, dtype, window, are_large):
    if kind is FlashPages and dtype == torch.float32:
        pytest.skip("FlashAttention has no float32")
    with simulated(device):
        error = pages_error(kind, torch.device(device), dtype, window, are_large=are_large)
    assert error < max(TOLERANCES[dtype], 2e-4 * are_large)


def test_a_kernel_that_rounds_its_scores_fails_the_start_up_check(tiny, monkeypatch, capsys):
    monkeypatch.setattr(kernels, "fastest", lambda *_: kernels.FORMULA)
    assert policy_for(tiny("llama"), Fork([1, 20], []), "auto", dtype=torch.bfloat16).plan.shared
    monkeypatch.setattr(kernels, "float32_product", lambda left, right: (left @ right).float())
    assert not policy_for(tiny("llama"), Fork([1, 20], []), "auto", dtype=torch.bfloat16).plan.shared
    assert "attention kernels are then off by" in capsys.readouterr().err


def test_a_gpu_takes_a_row_in_a_few_calls_however_many_answers_it_has(tiny):
    def calls(forks, count):
        device.reset()
        policy.score([Fork([20] * 9 + [30 + own] * 5, answers(*[[50] * 4] * count)) for own in range(forks)])
        return device.attention

    with simulated_cuda() as device:
        policy = policy_for(tiny("llama"), Fork([1, 20], []), "shared", dtype=torch.bfloat16, device="cuda")
        # In each of two layers: the causal tiles, the common prefix's, and the prompts'.
        assert dict(calls(2, 2)) == dict(calls(9, 16)) == {"flash": 2 * 3}


@pytest.mark.parametrize("budget", [8192, 512], ids=["one pass", "a reused prefix"])
def test_a_long_prompts_keys_are_kept_once_for_all_its_answers(tiny, monkeypatch, budget):
    fork = Fork([20] * 4096, answers(*[[30 + own] * 256 for own in range(16)]))
    policy = policy_for(tiny("llama"), Fork([1, 20], []), "shared", rolls_out=True)
    key_bytes, kept = 2 * 8 * 4, {}

    def noting(*arguments, attend=tiled_attention.attend):
        with support.kept_for_backward() as sizes:
            output = attend(*arguments)
        kept.update(sizes)
        return output

    monkeypatch.setattr(tiled_attention, "attend", noting)
    graphs = [policy.score([part]) for part in MicroBatcher(None, budget).divide(fork, policy)]
    assert len(graphs) == (1 if budget == 8192 else 16)
    # All else that attention keeps is the queries and the output, each of twice the keys' width, and a log-sum-exp.
    of_the_rest = 8192 * (4 * key_bytes + 4 * 4)
    keys_and_values = sum(kept.values()) / 2 - of_the_rest  # of one of the two layers
    assert keys_and_values / (2 * 8192 * key_bytes) == pytest.approx(1, abs=0.01)


class PeakBytes(TorchDispatchMode):
    """The most that the results of operations take at any one time."""

    now = peak = 0

    def __torch_dispatch__(self, operation, types, arguments=(), named=None):
        results = operation(*arguments, **named or {})
        for tensor in tree_leaves(results):
            if isinstance(tensor, torch.Tensor) and not hasattr(storage := tensor.untyped_storage(), "is_counted"):
                storage.is_counted = weakref.finalize(storage, self.add, -storage.nbytes())
                self.add(storage.nbytes())
        return results

    def add(self, size):
        self.now += size
        self.peak = max(self.peak, self.now)


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2", "gpt_oss"], ids=["plain", "window", "cap", "sinks"])
def test_a_passs_memory_is_linear_in_the_length(tiny, family, monkeypatch):
    monkeypatch.setattr("forktune.models.scoring.head._CHUNK_LOGITS", {"cpu": 2**16})
    policy = policy_for(tiny(family), Fork([1, 20], []), "shared")

    def peak(length):
        # Two prompts with a long common prefix, and answers as long as that.
        forks = [Fork([20] * length + [own] * length, answers([50] * length, [51] * length)) for own in (30, 31)]
        with PeakBytes() as counter:
            policy.score(forks).logprobs.sum().backward()
        return counter.peak

    short, middle, long = map(peak, (512, 1024, 1536))
    assert long - middle < 1.05 * (middle - short)


@pytest.mark.parametrize("family", HYBRIDS)
@pytest.mark.parametrize("recompute", [False, True])
def test_a_recurrent_state_follows_every_branch_however_short(tiny, family, recompute):
    def turns(*ids, context):
        return Answer(list(ids), [False] * context + [True] * (len(ids) - context))

    start = list(range(30, 40))
    branching = [
        turns(50, 51, 52, 53, 54, context=0),
        turns(50, 60, 61, 62, context=2),  # it parts after one token of the first,
        turns(50, 51, 70, context=2),  # this one after another,
        turns(50, 60, 80, 81, context=3),  # this one after one token of the second,
        turns(50, 51, 52, 53, 54, 90, context=5),  # and this one goes on from the first's end
        turns(99, context=0),
    ]
    forks = [Fork([*start, 41], branching), Fork([*start, 42], answers([50], [51, 52])), Fork(start * 9, answers([7]))]
    policy = policy_for(tiny(family), forks[0], "shared", gradient_checkpointing=recompute)
    assert policy.scorer.lay_out(forks, policy.plan).ids.numel() == 11 + 13 + 1 + 3 + 80 + 1
    assert_matches(policy, plain_model(tiny(family)), forks)


@pytest.mark.parametrize("family", [*HYBRIDS, "lfm2_with_biases"])
def test_a_gpu_takes_prompts_of_any_lengths_through_a_recurrent_layer_together(tiny, family, monkeypatch):
    monkeypatch.setitem(recurrent_layers._PADDING_SLACK, "cpu", recurrent_layers._PADDING_SLACK["cuda"])
    forks = [Fork([*range(30 + own, 33 + 4 * own)], answers([50] * own, [60, 61])) for own in range(1, 9)]
    policy = policy_for(tiny(family), forks[0], "shared")
    with support.counted(recurrent_layers.StateCache, "__init__") as calls:
        assert_matches(policy, plain_model(tiny(family)), forks)
    assert calls.call_count == (1 + len(forks) if family == "lfm2_with_biases" else 2)
