"""Several steps of each online method against a loop that is written out here, with none of the engine's arithmetic."""

import contextlib
import functools
import statistics
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from forktune import load_config
from forktune import run as run_config
from tests import support
from tests.engine.ranks import on_two_ranks
from tests.rewards import checksum
from tests.support import SGD, VARIED_REWARD, close, forks_of, pairs, plain_model

STEPS, EPOCHS, MINIBATCH, SAMPLES, NEW_TOKENS, TEMPERATURE = 3, 2, 6, 3, 5, 0.8
RATE, CLIP, VALUE_CLIP, VALUE_COEF, GAMMA, LAM = 0.02, 0.1, 0.05, 0.1, 0.9, 0.8
KL_COEF, KL_TARGET, KL_HORIZON = 0.3, 0.05, 40
STOPS = {2, *range(200, 230)}  # so that responses differ in length


def stream(purpose, *position):
    """The released rule for a run's randomness, at seed 0."""
    return np.random.default_rng([0, int.from_bytes(purpose.encode()), len(position), *position])


def score(model, head, response):
    """Return the log-probs and the values of a response's tokens."""
    output = support.plain_pass(model, response.fork, response.ids, output_hidden_states=True)
    before_each_token = slice(-len(response.ids) - 1, -1)
    logprobs = (support.without_placeholders(model, output.logits[0, before_each_token]) / TEMPERATURE).log_softmax(-1)
    return logprobs[range(len(response.ids)), response.ids], head(output.hidden_states[-1][0, before_each_token])[:, 0]


@torch.no_grad()
def roll_out(model, reference, head, forks, tokenizer, step, reward=checksum):
    groups = []
    for row, fork in enumerate(forks):
        groups.append([])
        for uniforms in stream("sample", step, row).random((SAMPLES, NEW_TOKENS)):
            ids = support.plain_sample(model, fork, uniforms, TEMPERATURE, STOPS)
            text = tokenizer.decode(ids[:-1] if ids[-1] in STOPS else ids, skip_special_tokens=False)
            response = SimpleNamespace(fork=fork, ids=ids, reward=reward([text])[0])
            response.old_logprobs, response.old_values = score(model, head, response)
            response.kl = response.old_logprobs - score(reference, head, response)[0]
            groups[-1].append(response)
    return groups


def add_gae_advantages(groups, kl_coef):
    responses = [response for group in groups for response in group]
    for response in responses:
        rewards = -kl_coef * response.kl
        rewards[-1] += response.reward
        response.advantages, later, next_value = torch.zeros_like(rewards), 0, 0
        for token in reversed(range(len(rewards))):
            later = rewards[token] + GAMMA * next_value - response.old_values[token] + GAMMA * LAM * later
            response.advantages[token], next_value = later, response.old_values[token]
        response.returns = response.advantages + response.old_values
    everything = torch.cat([response.advantages for response in responses])
    for response in responses:
        response.advantages = (response.advantages - everything.mean()) / everything.std()


def add_group_advantages(groups, kl_coef):
    for group in groups:
        rewards = [response.reward for response in group]
        for response in group:
            relative = (response.reward - statistics.mean(rewards)) / (statistics.stdev(rewards) + 1e-6)
            response.advantages, response.returns = relative - kl_coef * response.kl, None


def token_losses(model, head, response):
    logprobs, values = score(model, head, response)
    ratio = (logprobs - response.old_logprobs).exp()
    policy = -torch.minimum(ratio * response.advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * response.advantages)
    if response.returns is None:
        return policy
    near_old = response.old_values + (values - response.old_values).clamp(-VALUE_CLIP, VALUE_CLIP)
    return policy + VALUE_COEF * torch.maximum((values - response.returns) ** 2, (near_old - response.returns) ** 2) / 2


def with_many_stops(tiny, family="llama"):
    """Save the model as ./model."""
    model, renderer = plain_model(tiny(family)), support.renderer_for(tiny(family))
    model.generation_config.eos_token_id = sorted(STOPS)
    model.save_pretrained("model")
    renderer.processor.save_pretrained("model")
    return model, renderer.tokenizer


@pytest.mark.parametrize("method", ["ppo", "grpo"])
def test_three_steps_end_at_the_weights_of_a_plain_loop(train, tiny, method):
    (model, tokenizer), reference, rows = with_many_stops(tiny), plain_model(tiny("llama")), pairs(count=4)
    with_values = f", value_clip: {VALUE_CLIP}, gamma: {GAMMA}, lam: {LAM}" if method == "ppo" else ""
    run = train(
        "llama",
        *(f"method={method}", "model.name=./model", "data.shuffle=false", VARIED_REWARD),
        *(*SGD, f"train.steps={STEPS}", f"train.learning_rate={RATE}"),
        f"rollout={{max_new_tokens: {NEW_TOKENS}, samples_per_prompt: {SAMPLES}, temperature: {TEMPERATURE}}}",
        f"kl={{coef: {KL_COEF}, target: {KL_TARGET}, horizon: {KL_HORIZON}}}",
        f"ppo={{epochs: {EPOCHS}, minibatch_size: {MINIBATCH}, clip: {CLIP}{with_values}}}",
        rows=rows,
    )

    head = torch.nn.Linear(32, 1)
    torch.nn.utils.vector_to_parameters(torch.zeros(33), head.parameters())
    optimizer, kl_coef = torch.optim.SGD([*model.parameters(), *head.parameters()], RATE), KL_COEF
    for step, metrics in enumerate(run.metrics, 1):
        groups = roll_out(model, reference, head, forks_of(tiny("llama"), rows), tokenizer, step)
        (add_gae_advantages if method == "ppo" else add_group_advantages)(groups, kl_coef)
        for epoch in range(EPOCHS):
            order = [response for row in stream("minibatch", step, epoch).permutation(4) for response in groups[row]]
            for start in range(0, len(order), MINIBATCH):
                optimizer.zero_grad()
                torch.cat(
                    [token_losses(model, head, one) for one in order[start : start + MINIBATCH]]
                ).mean().backward()
                optimizer.step()
        kl = statistics.fmean(response.kl.sum().item() for response in order)
        close([metrics["kl/mean"], metrics["kl/coef"]], [kl, kl_coef])
        kl_coef *= 1 + np.clip(kl / KL_TARGET - 1, -0.2, 0.2).item() * len(order) / KL_HORIZON

    assert abs(kl) > 0.01 and metrics["ppo/clip_fraction"] > 0 and len({len(one.ids) for one in order}) > 1
    close(plain_model(run.final).state_dict(), model.state_dict(), 1e-5)
    if method == "ppo":
        close(run.weights["head.weight"], head.weight.detach(), 1e-5)


# Loss, lower and upper clip, advantage and average, as the papers have them.
SUCCESSORS = {
    "dapo": ("clipped", 0.2, 0.28, "standardized", "tokens"),
    "dr_grpo": ("clipped", 0.2, 0.2, "centered", "constant"),
    "gspo": ("gspo", 3e-4, 4e-4, "standardized", "responses"),
    "cispo": ("cispo", None, 4, "standardized", "tokens"),
    "rloo": ("clipped", 0.2, 0.2, "leave_one_out", "tokens"),
}
SUCCESSORS_SETTINGS = (
    *("model.name=./model", "data.shuffle=false", *SGD, f"train.steps={STEPS}", f"train.learning_rate={RATE}"),
    f"rollout={{max_new_tokens: {NEW_TOKENS}, samples_per_prompt: {SAMPLES}, temperature: {TEMPERATURE}}}",
    "rollout.refill=0",
)
SEVERAL_UPDATES = f"ppo={{epochs: {EPOCHS}, minibatch_size: 4}}"  # so a minibatch takes a part of a prompt's samples


def coarse(responses):
    """Some groups tie, and some do not."""
    return [score // 3 % 2 for score in checksum(responses)]


def advantage(kind, group, response):
    rewards = [other.reward for other in group]
    if kind == "leave_one_out":
        return response.reward - statistics.mean(other.reward for other in group if other is not response)
    spread = statistics.stdev(rewards) + 1e-6 if kind == "standardized" else 1
    return (response.reward - statistics.mean(rewards)) / spread


def policy_losses(loss, low, high, logprobs, response):
    log_ratio = logprobs - response.old_logprobs
    ratio = (log_ratio.mean().expand_as(logprobs) if loss == "gspo" else log_ratio).exp()
    if loss == "cispo":
        return -response.advantage * logprobs * ratio.detach().clamp(max=1 + high)
    return -torch.minimum(ratio * response.advantage, ratio.clamp(1 - low, 1 + high) * response.advantage)


def plain_successor(model, tokenizer, forks, method, epochs, size):
    """Train `model`, and return each step's share of tied groups, and how many responses were cut."""
    loss, low, high, kind, average = SUCCESSORS[method]
    head = torch.nn.Linear(32, 1)  # unused
    optimizer, ties, cut = torch.optim.SGD(model.parameters(), RATE), [], 0
    for step in range(1, STEPS + 1):
        groups = roll_out(model, model, head, forks, tokenizer, step, coarse)
        is_tied = [len({response.reward for response in group}) == 1 for group in groups]
        ties.append(statistics.fmean(is_tied))
        for group in groups:
            for response in group:
                response.advantage = advantage(kind, group, response)
                cut += response.ids[-1] not in STOPS
        for epoch in range(epochs):
            rows = stream("minibatch", step, epoch).permutation(len(groups))
            order = [response for row in rows if not (method == "dapo" and is_tied[row]) for response in groups[row]]
            for start in range(0, len(order), size):
                minibatch = [one for one in order[start : start + size] if method != "dapo" or one.ids[-1] in STOPS]
                if not minibatch:
                    continue
                each = [policy_losses(loss, low, high, score(model, head, one)[0], one) for one in minibatch]
                optimizer.zero_grad()
                {
                    "tokens": torch.cat(each).mean(),
                    "responses": torch.stack([one.mean() for one in each]).mean(),
                    "constant": torch.cat(each).sum() / (len(each) * NEW_TOKENS),
                }[average].backward()
                optimizer.step()
    return ties, cut


def train_all(configs, rank):
    for config in configs:
        run_config(config, rewards=[coarse])


@pytest.fixture(scope="module")
def successors_on_two_ranks(tmp_path_factory, tiny):
    folder = tmp_path_factory.mktemp("successors")
    with contextlib.chdir(folder), pytest.MonkeyPatch.context() as patched:
        patched.setenv("FORKTUNE_CACHE", str(folder / ".cache"))
        patched.setenv("XDG_STATE_HOME", str(folder / ".state"))
        with_many_stops(tiny)
        file = support.config_writer(tiny)(rows=pairs(count=4))
        configs = [
            load_config(file, [f"method={name}", *SUCCESSORS_SETTINGS, SEVERAL_UPDATES, f"output_dir={name}"])
            for name in SUCCESSORS
        ]
        configs[0] = configs[0].updated("train", shard=True)
        assert on_two_ranks(functools.partial(train_all, configs)) == [0, 0]
    return folder


@pytest.mark.xdist_group("successors")
@pytest.mark.parametrize("method", SUCCESSORS)
def test_several_updates_a_step_equal_a_plain_loops_for_any_micro_batch_and_on_two_ranks(
    train, tiny, method, successors_on_two_ranks
):
    (model, tokenizer), rows = with_many_stops(tiny), pairs(count=4)
    settings = [f"method={method}", *SUCCESSORS_SETTINGS, SEVERAL_UPDATES]
    runs = [
        train("llama", *settings, f"train.micro_batch_tokens={tokens}", rows=rows, rewards=[coarse])
        for tokens in (1, 4096)
    ]
    ties, cut = plain_successor(model, tokenizer, forks_of(tiny("llama"), rows), method, EPOCHS, 4)
    assert 0 < sum(ties) < STEPS and 0 < cut < STEPS * 4 * SAMPLES
    for run in (*runs, support.Run(successors_on_two_ranks / method)):
        close(plain_model(run.final).state_dict(), model.state_dict(), 1e-5)
        assert [metrics["reward/tied_groups"] for metrics in run.metrics] == ties
        assert method == "cispo" or any(metrics.get("ppo/clip_fraction") for metrics in run.metrics)


@pytest.mark.parametrize(
    ("method", "family"),
    [("dapo", "llava"), ("dr_grpo", "qwen2_audio"), ("gspo", "llama"), ("cispo", "llama"), ("rloo", "llama")],
)
def test_the_default_single_update_equals_a_plain_loops_on_text_pictures_and_sound(train, tiny, method, family):
    (model, tokenizer), rows = with_many_stops(tiny, family), pairs(family, 4)
    for name, weight in model.named_parameters():
        weight.requires_grad_("tower" not in name and "projector" not in name)
    run = train(family, f"method={method}", *SUCCESSORS_SETTINGS, rows=rows, rewards=[coarse])
    start = plain_model("model").state_dict()
    plain_successor(model, tokenizer, forks_of(tiny(family), rows), method, epochs=1, size=100)
    close(plain_model(run.final).state_dict(), model.state_dict(), 1e-5)
    assert max((start[name] - weight).abs().max() for name, weight in model.state_dict().items()) > 1e-3
