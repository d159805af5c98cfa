"""The choices that the online methods share, and what a run says when it cannot learn."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers

from forktune import InputError, load_config
from forktune.data.fork import Fork
from forktune.engine.cli import main as forktune
from forktune.engine.config import schema
from forktune.engine.distributed.run_models import FrozenModel
from forktune.engine.methods.minibatches import Minibatch
from forktune.engine.rollouts.trajectory import Prompt, Trajectory, Turn
from tests import support
from tests.support import GRPO, PPO, SGD, VARIED_REWARD, close

RLOO = ("method=rloo", VARIED_REWARD, "rollout={max_new_tokens: 6, samples_per_prompt: 3}")


def test_each_methods_defaults():
    def defaults(method):
        config = load_config({"method": method, "model": {"name": "m"}})
        sampling = config.rollout.samples_per_prompt, config.rollout.max_new_tokens, config.rollout.mask_truncated
        return *sampling, config.kl.coef, config.ppo.epochs, config.ppo.minibatch_size

    assert defaults("ppo") == (1, 512, False, 0.2, 4, 8)
    assert defaults("dapo") == (8, 512, True, 0, 1, None)
    assert {defaults(name) for name in ("grpo", "dr_grpo", "gspo", "cispo", "rloo")} == {(8, 512, False, 0, 1, None)}


def test_a_method_is_only_its_settings(steps):
    as_gspo = ["loss.name=gspo", "ppo={epochs: 2, minibatch_size: 6, clip: 3e-4, clip_high: 4e-4}"]
    by_hand = steps("llama", *GRPO[:3], *as_gspo, "ppo.average=responses")
    by_name = steps("llama", *RLOO, "method=gspo", "ppo={epochs: 2, minibatch_size: 6}")
    close(by_hand.weights, by_name.weights, 0)


def test_the_reference_runs_only_for_a_kl_term(train):
    with support.counted(FrozenModel, "score") as scored:
        assert "kl/mean" not in train("llama", *RLOO).metrics[0] and scored.call_count == 0
    first, second = train("llama", *RLOO, "kl.coef=0.04").metrics
    assert first["kl/mean"] == 0 != second["kl/mean"] and second["kl/coef"] == 0.04
    with pytest.raises(InputError, match="no KL term unless"):
        train("llama", *RLOO, "model.reference=other")


def test_ppo_takes_another_loss_and_average(steps):
    """At a ratio of 1, CISPO's gradient is the clipped loss's. No response ends early, so the averages agree too."""
    settings = [*PPO, *SGD, VARIED_REWARD, "ppo={epochs: 1, minibatch_size: null}", "train.steps=1"]
    usual, other = steps("llama", *settings), steps("llama", *settings, "loss.name=cispo", "ppo.average=constant")
    scale = usual.metrics[0]["response/length"] / 6
    assert other.metrics[0]["grad_norm"] == pytest.approx(usual.metrics[0]["grad_norm"] * scale, rel=1e-4)
    assert other.metrics[0]["loss"] != pytest.approx(usual.metrics[0]["loss"] * scale, abs=1e-3)


OWN_LOSSES = """
from forktune import losses

def reinforce(logprobs, advantages, weight):
    return -weight * advantages * logprobs

def with_kl(logprobs, old_logprobs, ref_logprobs, advantages, mask, clip, clip_high):
    assert (clip, clip_high) == (0.2, 0.3)
    return losses.PolicyLoss((logprobs - ref_logprobs + 1).square())

def averaged(logprobs):
    return logprobs.mean()
"""


def test_a_loss_of_ones_own(train):
    support.write_text("mine.py", OWN_LOSSES)
    own = train("llama", *RLOO, *SGD, "loss={name: 'mine.py:reinforce', weight: 2}", "train.learning_rate=5e-3")
    close(own.weights, train("llama", *RLOO, *SGD).weights, 1e-6)

    first, second = train("llama", *RLOO, "loss.name=mine.py:with_kl", "ppo.clip_high=0.3").metrics
    assert first["loss"] == pytest.approx(1, abs=1e-4) and second["loss"] != pytest.approx(1, abs=1e-2)
    with pytest.raises(InputError, match="one value per token"):
        train("llama", *RLOO, "loss.name=mine.py:averaged")
    with pytest.raises(InputError, match=r"ppo\.clip: the loss mine\.py:averaged would ignore"):
        train("llama", *RLOO, "loss.name=mine.py:averaged", "ppo.clip=0.1")


def test_a_stop_string_ends_a_response_where_it_first_appears(steps):
    settings = [*RLOO, "rollout.max_new_tokens=12", "train.steps=1"]
    free = [sample["response"] for sample in steps("llama", *settings).samples]
    pairs = [text[at : at + 2] for text in free for at in range(2, len(text) - 3)]
    stops = [pair for pair in pairs if pair.isascii() and pair.isalnum()][:3]
    run = steps("llama", *settings, f"rollout.stop={json.dumps(stops)}", "rollout.mask_truncated=true")
    ends = [min((text.index(stop) + 2 for stop in stops if stop in text), default=None) for text in free]
    assert [sample["response"] for sample in run.samples] == [text[:end] for text, end in zip(free, ends, strict=True)]
    assert run.metrics[0]["response/finished"] >= sum(end is not None for end in ends) / len(free) - 1e-6 > 0
    assert run.metrics[0]["response/length"] < 12 and run.metrics[0]["grad_norm"] > 0


def test_responses_end_where_the_context_does_and_overlong_ones_are_penalised(train, tiny, capsys):
    lengths = []

    def noting(completion_ids):
        lengths.extend(map(len, completion_ids))
        return [0] * len(completion_ids)

    rows = [{"prompt": "a" * 30}, {"prompt": "b" * 34}]
    short = len(support.prepared(support.renderer_for(tiny("gpt2")), rows, "prompt")[0].prompt_ids)
    settings = ["method=rloo", f"data.max_length={short + 10}", "rewards=[{type: overlong, tokens: 4}]"]
    shutil.copytree(tiny("gpt2"), "model")
    transformers.GenerationConfig(eos_token_id=list(range(20))).save_pretrained("model")
    run = train("gpt2", *settings, "model.name=./model", "data.shuffle=false", rows=rows, rewards=[noting])
    assert (max(lengths[:8]), max(lengths[8:])) == (10, 6) and "cut sooner: after 6" in capsys.readouterr().err
    for number, (sample, length) in enumerate(zip(run.samples, lengths, strict=True)):
        tokens_left = (10 if number < 8 else 6) - length
        assert sample["reward"] == {0: -1, 1: -0.75, 2: -0.5, 3: -0.25}.get(tokens_left, 0)
    assert len({sample["reward"] for sample in run.samples}) > 2


def test_a_run_that_cannot_learn_says_why_at_its_first_step_and_again_at_its_end(train, capsys):
    rows = [{"prompt": "What is 1 + 1?", "answer": "It is two.\n#### 2"}]
    settings = [*RLOO, "method=dapo", "rollout.max_new_tokens=1", "rewards=[{type: match, column: answer}]"]
    run = train("llama", *settings, "rollout.temperature=1e-3", "train.steps=9", rows=rows)
    said = " ".join(capsys.readouterr().err.split())
    for warning in ("same reward at step 1", "Every response at step 1 was cut"):
        assert warning in said
    assert "entropy has collapsed" in said and "No step had a gradient" in said
    assert {(metrics["ppo/updates"], metrics["reward/tied_groups"]) for metrics in run.metrics} == {(0, 1)}
    assert "reward/tied_groups" in (run.path / "report.html").read_text()

    train("llama", *RLOO)
    said = capsys.readouterr().err
    assert not any(warning in said for warning in ("same reward", "entropy", "gradient"))


def test_the_router_loss_is_each_responses_own_whatever_the_micro_batch(steps, tiny):
    ids = []

    def varied(completion_ids):
        ids.extend(completion_ids)
        return [one[0] for one in completion_ids]

    rows, settings = support.pairs(count=2), [*RLOO, *SGD, "rewards=[]", "data.shuffle=false"]
    variants = ["train.micro_batch_tokens=1", "train.micro_batch_tokens=4096", "train.layout=padded"]
    runs = [steps("mixtral", *settings, variant, rows=rows, rewards=[varied]) for variant in variants]
    model, forks = support.plain_model(tiny("mixtral")), support.forks_of(tiny("mixtral"), rows)
    each = [support.plain_pass(model, forks[n // 3], ids[n], output_router_logits=True).aux_loss for n in range(6)]
    for run in runs:
        close(run.metrics[0]["router_loss"], 0.1 * sum(each).item() / 6)
        close(run.weights, runs[0].weights, 1e-6)


@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_every_rank_has_a_part_of_a_minibatch_of_one_prompt(ranks):
    fork = Fork([1] * 50, [])
    renderer = SimpleNamespace(prompt_fork=lambda row: fork, media_ids=())
    prompt = Prompt(SimpleNamespace(prompt_ids=fork.prompt), renderer, True)
    turns = [Turn([n] * (9 + n % 2), [], "stop") for n in range(8)]
    responses = [Trajectory(prompt, [turn], "", torch.zeros(1)) for turn in turns]
    minibatch = Minibatch(responses, schema.Rollout(), skips_zero_advantages=False)
    shares = [
        minibatch.local_items(SimpleNamespace(rank=rank, size=ranks), lambda group: [group.fork])
        for rank in range(ranks)
    ]
    assert [len(item.trajectories) for (item,) in shares] == [8 // ranks] * ranks
    assert [response for (item,) in shares for response in item.trajectories] == responses


def test_a_reward_sees_the_special_tokens_that_the_model_wrote_less_its_stop_token(train, tiny):
    seen = []

    def noting(completions, completion_ids):
        seen.extend(zip(completions, completion_ids, strict=True))
        return [0] * len(completions)

    train("reasoning", *RLOO, "rollout={max_new_tokens: 40}", "train.steps=1", "rewards=[]", rewards=[noting])
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny("reasoning"))
    assert any("<muse>" in text for text, _ in seen) and any(len(ids) < 40 for _, ids in seen)
    for text, ids in seen:
        assert text in (tokenizer.decode(ids[:-1]), *[tokenizer.decode(ids)] * (len(ids) == 40))


def test_a_stored_run_whose_horizon_is_now_refused_still_opens(train):
    run = train("llama", *PPO, "data.eval=0.25", "train.steps=1")
    config = Path(run.path, "config.yaml")
    config.write_text(
        config.read_text().replace("horizon: 10000", "horizon: 1").replace("batch_size: 4", "batch_size: 8")
    )
    assert forktune(["evaluate", str(run.path)]) == 0 and forktune(["check", str(config)]) == 2
