"""Several steps of PPO and GRPO against a loop that is written out here, with none of the engine's arithmetic."""

import statistics
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests import support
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
    logps = (output.logits[0, before_each_token] / TEMPERATURE).log_softmax(-1)
    return logps[range(len(response.ids)), response.ids], head(output.hidden_states[-1][0, before_each_token])[:, 0]


@torch.no_grad()
def roll_out(model, reference, head, forks, tokenizer, step):
    groups = []
    for row, fork in enumerate(forks):
        groups.append([])
        for uniforms in stream("sample", step, row).random((SAMPLES, NEW_TOKENS)):
            ids = support.plain_sample(model, fork, uniforms, TEMPERATURE, STOPS)
            text = tokenizer.decode(ids[:-1] if ids[-1] in STOPS else ids, skip_special_tokens=True)
            response = SimpleNamespace(fork=fork, ids=ids, reward=checksum([text])[0])
            response.old_logps, response.old_values = score(model, head, response)
            response.kl = response.old_logps - score(reference, head, response)[0]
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
    logps, values = score(model, head, response)
    ratio = (logps - response.old_logps).exp()
    policy = -torch.minimum(ratio * response.advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * response.advantages)
    if response.returns is None:
        return policy
    near_old = response.old_values + (values - response.old_values).clamp(-VALUE_CLIP, VALUE_CLIP)
    return policy + VALUE_COEF * torch.maximum((values - response.returns) ** 2, (near_old - response.returns) ** 2) / 2


@pytest.mark.parametrize("method", ["ppo", "grpo"])
def test_three_steps_end_at_the_weights_of_a_plain_loop(train, tiny, method):
    model, reference, rows = plain_model(tiny("llama")), plain_model(tiny("llama")), pairs(count=4)
    tokenizer = support.renderer_for(tiny("llama")).tokenizer
    model.generation_config.eos_token_id = sorted(STOPS)
    model.save_pretrained("model")
    tokenizer.save_pretrained("model")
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
