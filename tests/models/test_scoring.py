"""The one scoring function against separate plain forward passes, in values and gradients."""

import dataclasses
import subprocess
import sys

import pytest
import torch
import transformers
from PIL import Image

from forktune.data.errors import InputError
from forktune.data.fork import Answer, Fork
from forktune.models.build import build_model
from forktune.models.files import locate
from forktune.models.io import saving
from forktune.models.options import LoraOptions, Optimizations, Runtime, Trainable
from forktune.models.self_check.plan import with_checked_plan
from tests import support
from tests.support import answers, close, plain_logprobs, plain_model
from tests.tiny import MEDIA_FAMILIES

EVERYTHING = Trainable(language_model=True, towers=True, projectors=True)
HYBRIDS = ("qwen3_5_text", "lfm2", "granite4_hybrid")
FAMILIES = ("llama", "gpt2", "mistral", "gemma2", "mixtral", "qwen2_vl", *HYBRIDS, *MEDIA_FAMILIES)


def policy_for(
    folder, fork, layout, trainable=EVERYTHING, dtype=torch.float32, rolls_out=False, device="cpu", **runtime
):
    policy = build_model(locate.find(folder), trainable, Runtime(torch.device(device), dtype, **runtime))
    return with_checked_plan(policy, fork, layout, bool, samples=rolls_out, scores_samples=rolls_out)


def qwen2_vl_forks():
    pictures = transformers.Qwen2VLImageProcessorPil(patch_size=4, min_pixels=64, max_pixels=1024)
    forks = [Fork([1, 30, 31], answers([40, 2], [41, 42, 2]))]
    for seeds in ([0], [1, 2]):
        images = [Image.open(path) for path in support.media("qwen2_vl", *seeds)["images"]]
        tensors = dict(pictures(images, return_tensors="pt"))
        slots = [token for grid in tensors["image_grid_thw"] for token in (8, *[6] * int(grid.prod() // 4), 9)]
        forks.append(Fork([1, 20, *slots, 21], answers([50, 51, 52, 2], [53, 2]), tensors))
    return forks[::-1]


def forks_for(tiny, family):
    return qwen2_vl_forks() if family == "qwen2_vl" else support.forks_of(tiny(family), support.pairs(family, 4))


def assert_matches(policy, plain, forks):
    scores = policy.score(forks)
    expected = torch.cat(
        [plain_logprobs(plain, fork, answer)[answer.loss_mask or ...] for fork in forks for answer in fork.answers]
    )
    close(scores.logprobs[scores.mask], expected)
    weights = torch.linspace(-1, 1, len(expected))
    (scores.logprobs[scores.mask] @ weights).backward()
    (expected @ weights).backward()
    assert_same_gradients(policy, plain)


def assert_same_gradients(policy, plain):
    theirs = {
        name.removeprefix("base_model.model.").replace(".default.", ".trained."): p
        for name, p in plain.named_parameters()
    }
    trained = {
        name: p
        for name, p in policy.scorer.model.named_parameters()
        if p.requires_grad and theirs[name].grad is not None
    }
    assert trained
    for name, parameter in trained.items():
        scale = max(1, float(theirs[name].grad.abs().max()))
        close(parameter.grad / scale, theirs[name].grad / scale, 2e-4)


@pytest.mark.parametrize("layout", ["shared", "padded"])
@pytest.mark.parametrize("family", FAMILIES)
def test_all_weights_match_plain_passes(tiny, family, layout):
    forks = forks_for(tiny, family)
    policy = policy_for(tiny(family), forks[0], layout)
    assert (policy.plan.layout, policy.plan.logits) == (layout, "chunked")
    assert_matches(policy, plain_model(tiny(family)), forks)


@pytest.mark.parametrize(
    ("layout", "recompute", "onednn"), [("shared", True, False), ("shared", False, True), ("padded", False, False)]
)
@pytest.mark.parametrize("family", FAMILIES)
def test_lora_with_a_cached_tower_matches_peft(tiny, family, layout, recompute, onednn, tmp_path, monkeypatch):
    optimizations = Optimizations(onednn=onednn and torch.backends.mkldnn.is_available())
    monkeypatch.setattr("forktune.models.scoring.head._CHUNK_LOGITS", {"cpu": 3000})
    forks, lora = forks_for(tiny, family), LoraOptions(r=4, alpha=12)
    policy = policy_for(
        tiny(family), forks[0], layout, Trainable(lora), gradient_checkpointing=recompute, optimizations=optimizations
    )
    for module in policy.adapters.trained_modules("lora_B"):
        torch.nn.init.normal_(module.weight, std=0.1)
    saving.save_model(policy, saving.gather_weights(policy, keep=True), tmp_path, end_of_turn=2)
    assert_matches(policy, plain_model(tmp_path, is_trainable=True), forks)


MANY_LENGTHS = """
import psutil, torch
from forktune.models.options import Optimizations
from forktune.models.patches import fused_linear
layer = torch.nn.Linear(32, 64)
fused_linear.install(layer, torch.device("cpu"), Optimizations(onednn=True))
before = psutil.Process().memory_info().rss
for length in range(1, 500):
    layer(torch.ones(length, 32)).sum().backward()
print((psutil.Process().memory_info().rss - before) // 2**20)
"""


@pytest.mark.slow
def test_onednn_does_not_keep_a_kernel_for_every_length():
    done = subprocess.run([sys.executable, "-c", MANY_LENGTHS], capture_output=True, text=True, check=True)
    assert int(done.stdout) < 150  # MiB


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2", "gpt_oss", "paligemma", *HYBRIDS])
def test_long_forks_match_plain_passes(tiny, family):
    rows = [{"prompt": "long text " * n, "chosen": "an answer " * 30, "rejected": "another " * 41} for n in (47, 2, 30)]
    forks = support.forks_of(tiny(family), rows)
    assert_matches(policy_for(tiny(family), forks[1], "shared"), plain_model(tiny(family)), forks)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_prefix_that_all_prompts_share_is_computed_once_where_that_is_exact(tiny, family):
    forks = [dataclasses.replace(fork, prompt=[*range(30, 42), *fork.prompt]) for fork in forks_for(tiny, family)]
    policy = policy_for(tiny(family), forks[0], "shared")
    saved = sum(fork.tokens for fork in forks) - policy.scorer.lay_out(forks, policy.plan).ids.numel()
    assert saved == 0 if family == "paligemma" else saved >= 12 * (len(forks) - 1)
    assert_matches(policy, plain_model(tiny(family)), forks)


@pytest.mark.parametrize("layout", ["shared", "padded"])
@pytest.mark.parametrize("family", ["llama", "mistral", "llava"])
def test_only_the_marked_tokens_of_an_answer_are_scored(tiny, family, layout):
    masked = [Answer([50, 51, 52, 53, 2], [True, False, False, True, True]), Answer([60, 61, 2], [False, True, False])]
    forks = [fork.with_answers(masked) for fork in forks_for(tiny, family)]
    policy = policy_for(tiny(family), forks[0], layout)
    assert policy.score(forks).mask.tolist() == [[True, True, True], [True, False, False]] * len(forks)
    assert_matches(policy, plain_model(tiny(family)), forks)


def test_a_family_that_cannot_share_falls_back_and_says_so(tiny, capsys, family="bloom"):
    forks = forks_for(tiny, family)
    policy = policy_for(tiny(family), forks[0], "auto")
    assert not policy.plan.shared and "Using the padded layout" in capsys.readouterr().err
    assert_matches(policy, plain_model(tiny(family)), forks)
    with pytest.raises(InputError, match="cannot use the shared layout"):
        policy_for(tiny(family), forks[0], "shared")


def test_trimming_where_the_model_inserts_its_own_audio_tokens(tiny):
    """Qwen2-Audio's legacy path takes one placeholder for a clip, and returns more logits than there are ids."""
    plain, forks = plain_model(tiny("qwen2_audio")), []
    for fork in forks_for(tiny, "qwen2_audio")[::3]:
        slots = [at for at, token in enumerate(fork.prompt) if token == plain.config.audio_token_id]
        forks.append(dataclasses.replace(fork, prompt=fork.prompt[: slots[0]] + fork.prompt[slots[-1] :]))
    assert support.plain_pass(plain, forks[0], [2]).logits.shape[1] > len(forks[0].prompt) + 1
    assert_matches(policy_for(tiny("qwen2_audio"), forks[0], "padded"), plain, forks)


@pytest.mark.parametrize("layout", ["shared", "padded"])
def test_paligemma_does_not_see_its_own_answer(tiny, layout):
    fork = forks_for(tiny, "paligemma")[0]
    logprobs = (
        policy_for(tiny("paligemma"), fork, layout)
        .score([fork.with_answers(answers([40, 41, 42], [40, 41, 99]))])
        .logprobs
    )
    close(logprobs[0, :2], logprobs[1, :2])
    assert abs(logprobs[0, 2] - logprobs[1, 2]) > 0.01


@pytest.mark.parametrize("layout", ["shared", "padded"])
def test_the_router_loss_is_the_models_own(tiny, layout):
    forks = [fork.with_answers(fork.answers[:1]) for fork in forks_for(tiny, "mixtral")]
    plain = plain_model(tiny("mixtral"))
    expected = [support.plain_pass(plain, fork, fork.answers[0], output_router_logits=True).aux_loss for fork in forks]
    close(policy_for(tiny("mixtral"), forks[0], layout).score(forks).router_losses, 0.1 * torch.stack(expected))


def test_bfloat16_log_probs_are_taken_and_summed_in_float32(tiny):
    fork = Fork([1, 20], answers(torch.randint(6, 262, (1000,), generator=torch.Generator().manual_seed(0)).tolist()))
    logprobs = policy_for(tiny("llama"), fork, "auto", dtype=torch.bfloat16).score([fork]).logprobs
    assert logprobs.dtype == torch.float32 and (logprobs != logprobs.bfloat16()).float().mean() > 0.9
    # A bfloat16 sum near -6,000 moves in steps of 32.
    assert abs(logprobs.sum() - plain_logprobs(plain_model(tiny("llama")), fork, fork.answers[0]).sum()) < 3
