"""`rollout.server`, against a fake on loopback that keeps to what vLLM 0.32 answered, and samples with plain peft."""

import contextlib
import functools
import itertools
import threading
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pytest
import torch

from forktune import InputError, load_config, run
from forktune.data.fork import Fork
from forktune.engine.cli import main as forktune
from forktune.engine.errors import RunFailure
from forktune.engine.rewards import event_loop
from forktune.engine.rollouts import server_watch, vllm_server
from tests import support
from tests.engine.ranks import on_two_ranks
from tests.servers import serving
from tests.support import LORA, SGD, VARIED_REWARD, close

SETTINGS = ("method=rloo", LORA, *SGD, VARIED_REWARD, "rollout={max_new_tokens: 3, samples_per_prompt: 2}")


def error(status, message):
    return status, {"error": {"message": message, "type": "Error", "param": None, "code": status}}


class FakeVllm:
    def __init__(self, base=None, context=512):
        """With a `base`, it serves that whatever the adapter."""
        self.base, self.context = base, context
        self.adapters, self.loaded, self.requests = {}, [], []
        self.before_completing = lambda: None
        self.logprob_offset = 0
        self.most_tokens, self.unfinished = None, "length"
        self.lock = threading.Lock()

    def __call__(self, path, body, headers):
        with self.lock:
            return getattr(self, path.removeprefix("/v1/"))(body)

    def models(self, body):
        adapters = [{"id": name, "parent": "base", "max_model_len": None} for name in self.adapters]
        return 200, {"data": [{"id": "base", "parent": None, "max_model_len": self.context}, *adapters]}

    def load_lora_adapter(self, body):
        name = body["lora_name"]
        if name in self.adapters:
            return error(400, f"The lora adapter '{name}' has already been loaded.")
        self.adapters[name] = support.plain_model(self.base or body["lora_path"])
        self.loaded.append(name)
        return 200, f"Success: LoRA adapter '{name}' added successfully."

    def unload_lora_adapter(self, body):
        if self.adapters.pop(body["lora_name"], None) is None:
            return error(404, "The lora adapter cannot be found.")
        return 200, "Success: LoRA adapter removed successfully."

    @torch.no_grad()
    def completions(self, body):
        if failure := self.before_completing():
            return failure
        if body["model"] not in self.adapters:
            return error(404, f"The model `{body['model']}` does not exist.")
        self.requests.append(body)
        model, fork, choices = self.adapters[body["model"]], Fork(body["prompt"], []), []
        for index in range(body["n"]):
            draws = np.random.default_rng(body["seed"] + index).random(self.most_tokens or body["max_tokens"])
            ids = support.plain_sample(model, fork, draws, body["temperature"], body["stop_token_ids"])
            logprobs = (support.plain_logprobs(model, fork, ids) + self.logprob_offset).tolist()
            reason = "stop" if ids[-1] in body["stop_token_ids"] else self.unfinished
            choices.append(
                {"index": index, "token_ids": ids, "logprobs": {"token_logprobs": logprobs}, "finish_reason": reason}
            )
        return 200, {"choices": choices}


@contextlib.contextmanager
def vllm(**options):
    fake = FakeVllm(**options)
    with serving(fake) as url:
        yield fake, f"rollout.server={url}"


def test_each_step_samples_from_its_own_adapter_and_none_is_left(train):
    with vllm() as (fake, server):
        trained = train("llama", *SETTINGS, server, "train.learning_rate=0.5", "data.eval=0.25")
    assert all(metrics["rollout/sampler_gap"] < 1e-5 and metrics["grad_norm"] > 0 for metrics in trained.metrics)
    assert len(set(fake.loaded)) == 3 and not fake.adapters and not list(trained.path.glob(".*partial"))
    assert forktune(["evaluate", str(trained.path)]) == 0  # without the server


def test_unloading_does_not_wait_for_a_reward_that_blocks_the_event_loop(monkeypatch, capsys):
    monkeypatch.setattr(vllm_server, "_SECONDS_FOR_UNLOADING", 0.1)
    released = threading.Event()

    async def blocking():
        return released.wait(60)

    with serving(FakeVllm()) as url:
        reward = event_loop.start(blocking())
        vllm_server.VllmServer(url).unload_adapter("mine")
        released.set()
        assert reward.result() and "may still hold the adapter mine" in capsys.readouterr().err


def test_a_tokens_loss_is_weighted_by_the_ratio_to_the_servers_probability_up_to_2(train):
    norms = []
    for offset in (0, 0.1, -1):
        with vllm() as (fake, server):
            fake.logprob_offset = offset
            (metrics,) = train("llama", *SETTINGS, server, "train.steps=1", "rollout.max_sampler_gap=2").metrics
        assert metrics["rollout/sampler_gap"] == pytest.approx(abs(offset), abs=1e-5)
        norms.append(metrics["grad_norm"])
    assert norms == pytest.approx([norms[0], norms[0] * np.exp(-0.1), norms[0] * 2], rel=1e-4)


def test_a_server_gets_its_own_key_and_nothing_of_an_openai_account(monkeypatch):
    for name in ("OPENAI_API_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
        monkeypatch.setenv(name, "made-up")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "Authorization: Bearer made-up\nApi-Key: made-up")
    monkeypatch.setenv("VLLM_API_KEY", "its-own")
    seen = []
    with serving(lambda path, body, headers: seen.append(headers) or (200, "")) as url:
        vllm_server.VllmServer(url).unload_adapter("any")
    assert seen[0].get_all("Authorization") == ["Bearer its-own"] and "made-up" not in str(seen[0])


def test_a_server_on_another_model_is_caught_before_the_first_update(train, tiny):
    with vllm(base=tiny("wider")) as (fake, server), pytest.raises(InputError, match="another model") as raised:
        train("llama", *SETTINGS, server)
    assert raised.value.__notes__ == ["No step had finished."] and not fake.adapters


def test_a_server_that_restarts_gets_the_adapter_again_and_one_that_stays_down_ends_a_saved_run(train, monkeypatch):
    monkeypatch.setattr(vllm_server, "_RETRIES", 3)
    settings = [*SETTINGS, "train.batch_size=2", "train.steps=3"]
    with vllm() as (fake, server):
        expected = train("llama", *settings, server)

    with vllm() as (fake, server):
        failures = iter([error(503, "starting")] * 2)

        def restart_and_later_fail():
            if len(fake.requests) == 2 and (failure := next(failures, None)):
                fake.adapters.clear()
                return failure
            return error(500, "dead") if len(fake.requests) == 4 else None

        fake.before_completing = restart_and_later_fail
        with pytest.raises(RunFailure, match="still fails after 3 more tries") as raised:
            train("llama", *settings, server, "output_dir=out")
    assert "saved at step 2" in raised.value.__notes__[0] and not fake.adapters
    with vllm() as (fake, server):
        close(train("llama", *settings, server, "output_dir=out").weights, expected.weights, 0)


def test_a_stop_string_ends_the_servers_response_where_it_would_end_ours(train):
    settings = [*SETTINGS, "rollout.max_new_tokens=8", "train.steps=1"]
    with vllm() as (fake, server):
        free = [sample["response"] for sample in train("llama", *settings, server).samples]
        stop = next(letter for text in free for letter in text[:3] if letter.isascii() and letter.isalpha())
        stopped = train("llama", *settings, server, f"rollout.stop=['{stop}']")
    assert [sample["response"] for sample in stopped.samples] == ["".join(text.partition(stop)[:2]) for text in free]
    assert stopped.metrics[0]["response/length"] < 7.5 and fake.requests[-1]["stop"] == [stop]


def test_a_response_that_the_server_cuts_or_aborts_does_not_count_as_finished(train):
    with vllm() as (fake, server):
        fake.most_tokens = 1
        (metrics,) = train("llama", *SETTINGS, server, "train.steps=1").metrics
        assert metrics["response/length"] == 1 and metrics["response/finished"] < 0.5
        fake.unfinished = "abort"
        with pytest.raises(RunFailure, match=r"gave up on a response \(abort\)"):
            train("llama", *SETTINGS, server)


def test_a_rank_that_is_too_high_is_explained_at_the_first_try():
    fake, tries = FakeVllm(), []
    fake.load_lora_adapter = lambda body: tries.append(body) or error(500, "LoRA rank 32 is greater than max_lora_rank")
    with serving(fake) as url, pytest.raises(InputError, match=r"rank 32.*--max-lora-rank"):
        event_loop.start(vllm_server.VllmServer(url).load_adapter("mine", Path())).result()
    assert len(tries) == 1


CHOICE = {"index": 0, "finish_reason": "stop", "token_ids": [5, 2], "logprobs": {"token_logprobs": [-1, -2]}}


@pytest.mark.parametrize(
    "reply",
    [
        "<html>",
        iter([b'{"choices": [{"ind']),
        {"choices": []},
        {"choices": [CHOICE | {"logprobs": None}]},
        {"choices": [CHOICE | {"logprobs": {"token_logprobs": [-1]}}]},
        {"choices": [CHOICE | {"logprobs": {"token_logprobs": [-1, float("nan")]}}]},
        {"choices": [CHOICE | {"token_ids": [5, -1]}]},
    ],
    ids=lambda reply: "cut" if isinstance(reply, Iterator) else None,
)
def test_a_malformed_reply_is_named(reply):
    with serving(lambda *_: (200, reply)) as url, pytest.raises(RunFailure, match="malformed reply"):
        event_loop.start(vllm_server.VllmServer(url).complete({"n": 1})).result()


@pytest.mark.parametrize("state", ["busy", "up, with no counts", "engine stuck", "frozen"])
def test_a_busy_server_is_waited_for_and_a_hung_one_is_not(monkeypatch, state):
    monkeypatch.setattr(server_watch, "_SECONDS_BETWEEN_LOOKS", 0.05)
    is_hung = state in ("engine stuck", "frozen")
    monkeypatch.setattr(server_watch, "SECONDS_WITHOUT_PROGRESS", 0.1 if is_hung else 1)
    released, tokens = threading.Event(), itertools.count()

    def answer(path, body, headers):
        if path == "/v1/completions" or state == "frozen":
            released.wait(60 if is_hung else 1.5)
            return 200, {"choices": [CHOICE]}
        count = next(tokens) if state == "busy" else 7
        return 200, "" if state == "up, with no counts" else f'vllm:generation_tokens_total{{engine="0"}} {count}\n'

    with serving(answer) as url:
        reply = event_loop.start(vllm_server.VllmServer(url).complete({"n": 1}))
        failure = reply.exception()
        released.set()
    assert "has made no progress" in str(failure) if is_hung else reply.result()[0].token_ids == [5, 2]


def train_sharded(config, rank):
    run(config)


def test_two_sharded_ranks_share_one_adapter(train, configure):
    with vllm() as (fake, server):
        config = load_config(configure(), [*SETTINGS, server, "train.shard=true", "output_dir=two"])
        assert on_two_ranks(functools.partial(train_sharded, config)) == [0, 0]
        assert len(fake.loaded) == 2 and not fake.adapters
        close(support.Run("two").weights, train("llama", *SETTINGS, server).weights, 1e-6)


def test_a_server_that_is_set_up_wrongly_is_explained(train):
    with vllm(context=8) as (fake, server), pytest.raises(InputError, match="--max-model-len"):
        train("llama", *SETTINGS, server)
    with vllm() as (fake, server), pytest.raises(InputError, match="VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"):
        fake.load_lora_adapter = lambda body: (404, {"detail": "Not Found"})
        train("llama", *SETTINGS, server)
    with serving(lambda *_: (200, "<html>")) as url, pytest.raises(InputError, match="does not answer as vLLM"):
        train("llama", *SETTINGS, f"rollout.server={url}")


@pytest.mark.parametrize(
    ("family", "override", "message"),
    [
        ("llama", "model.lora=null", "only an adapter"),
        ("llava", "model.train_projector=true", "model.train_projector: a server cannot"),
        ("llava", "seed=0", "takes only text"),
        ("gpt2", "seed=0", "no LoRA"),
    ],
)
def test_check_refuses_what_a_server_cannot_do(configure, capsys, family, override, message):
    with vllm() as (_, server):
        assert forktune(["check", configure(family), *SETTINGS, server, override]) == 2
    assert message in capsys.readouterr().err
