"""`rollout.server`, against a stand-in."""

import functools
import itertools
import os
import random
import signal
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from forktune import InputError, load_config, run
from forktune.data.fork import Fork
from forktune.engine import event_loop
from forktune.engine.cli import main as forktune
from forktune.engine.errors import RunFailure
from forktune.engine.rollouts import server_watch, vllm_server
from forktune.engine.rollouts.source import RolloutSource
from tests import support
from tests.engine.ranks import on_ranks, on_two_ranks
from tests.episodes import Game, PictureGame, SoundGame, lasting
from tests.fake_vllm import FakeVllm, error, vllm
from tests.servers import serving
from tests.support import LORA, SGD, VARIED_REWARD, close

SETTINGS = ("method=rloo", LORA, *SGD, VARIED_REWARD, "rollout={max_new_tokens: 3, samples_per_prompt: 2}")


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
    with (
        vllm(tiny("wider"), ignores_adapters=True) as (fake, server),
        pytest.raises(InputError, match="another model") as raised,
    ):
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
        event_loop.start(vllm_server.VllmServer(url).complete("base", [1], {"n": 1})).result()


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
        reply = event_loop.start(vllm_server.VllmServer(url).complete("base", [1], {"n": 1}))
        failure = reply.exception()
        released.set()
    assert "has made no progress" in str(failure) if is_hung else reply.result().choices[0].token_ids == [5, 2]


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
        ("llava", "model.train_projector=true", "model.train_projector: a server cannot"),
        ("gpt2", "seed=0", "no LoRA"),
    ],
)
def test_check_refuses_what_a_server_cannot_do(configure, capsys, family, override, message):
    with vllm() as (_, server):
        assert forktune(["check", configure(family), *SETTINGS, server, override]) == 2
    assert message in capsys.readouterr().err


def assert_samples_from_the_policy(metrics):
    assert all(line["rollout/sampler_gap"] < 1e-5 for line in metrics) and metrics[0]["grad_norm"] > 0


@pytest.mark.parametrize(
    ("family", "lora", "game"),
    [("llava", LORA, None), ("llava", LORA, PictureGame), ("qwen2_audio", "model.lora=null", SoundGame)],
)
def test_the_server_sees_the_media_of_rows_and_of_observations(train, tiny, family, lora, game):
    with vllm(tiny(family), context=4096) as (fake, server):
        episodes = {"environment": lasting(game)} if game else {}
        settings = [*SETTINGS, lora, server, "train.learning_rate=0.05", "train.batch_size=2", "train.steps=2"]
        assert_samples_from_the_policy(train(family, *settings, **episodes).metrics)
    assert max(len(request.get("content_parts", ())) for request in fake.requests) >= (3 if game else 1)


def test_a_server_that_makes_other_tokens_of_a_picture_is_refused(train, tiny):
    with vllm(tiny("llava")) as (fake, server), pytest.raises(InputError, match="--mm-processor-kwargs"):
        processed = fake._processed
        fake._processed = lambda ids, parts: processed([1, *ids], parts)
        train("llava", *SETTINGS, server)
    with vllm(tiny("llava")) as (fake, server), pytest.raises(InputError, match="--enable-scale-out"):
        fake.generate = lambda body: error(403, "Scale-out endpoints are disabled.")
        train("llava", *SETTINGS, server)


def test_an_episodes_next_turn_does_not_wait_for_the_slowest_tool(train):
    others_done = threading.Event()

    class Waiting(lasting(Game)):
        numbers = itertools.count()

        def step(self, text):
            if next(self.numbers) == 0:
                assert others_done.wait(20)
            elif self.turns == 2:
                others_done.set()
            return super().step(text)

    with vllm() as (_, server):
        (metrics,) = train("llama", *SETTINGS, server, "train.steps=1", environment=Waiting).metrics
    assert (metrics["episode/failed"], metrics["episode/turns"]) == (0, 3)


WHOLE = (*SETTINGS, "model.lora=null", "train.learning_rate=0.05")


def test_whole_weights_are_sent_for_each_step_and_the_servers_own_come_back(train, tiny):
    with vllm(tiny("llama")) as (fake, server):
        trained = train("llama", *WHOLE, server)
    assert_samples_from_the_policy(trained.metrics)
    assert len({request["cache_salt"] for request in fake.requests}) == 2
    assert (len(fake.loaded), fake.source) == (3, tiny("llama")) and not list(trained.path.glob(".*partial"))


def test_a_server_that_loses_the_whole_weights_ends_a_saved_run(train, tiny):
    with vllm(tiny("llama")) as (fake, server), pytest.raises(RunFailure, match="no longer has these") as raised:
        fake.before_completing = lambda: vars(fake).update(version="default") if len(fake.requests) == 4 else None
        train("llama", *WHOLE, server)
    assert "saved at step 1" in raised.value.__notes__[0]
    with vllm() as (fake, server), pytest.raises(InputError, match="VLLM_SERVER_DEV_MODE=1"):
        fake.update_weight_version = lambda body: (404, {"detail": "Not Found"})
        train("llama", *WHOLE, server)


LAGGED = (*SETTINGS, "rollout.lag=1", "train.batch_size=2", "train.steps=4", "train.learning_rate=0.5")


@pytest.mark.parametrize("episodes", [{}, {"environment": Game}], ids=["answers", "episodes"])
def test_under_a_lag_the_server_samples_a_step_while_the_one_before_trains(train, monkeypatch, episodes):
    monkeypatch.setattr("forktune.engine.rollouts.source._STEPS_BETWEEN_FRESH", 4)
    sampling_step_2 = threading.Event()
    support.at_update(monkeypatch, 1, lambda: sampling_step_2.wait(20) or pytest.fail("the server was idle"))
    with vllm() as (fake, server):
        step_1 = []
        fake.before_completing = lambda: sampling_step_2.set() if step_1 else None
        counting = [lambda responses: step_1.append(1) or [0] * len(responses)]
        trained = train("llama", *LAGGED, server, "rollout.max_sampler_gap=1e-4", rewards=counting, **episodes)
    assert {(one["step"], one["version"]) for one in trained.samples} == {(1, 0), (2, 0), (3, 1), (4, 3)}
    assert [line.get("rollout/stale_gap", 0) > 1e-4 for line in trained.metrics] == [False, True, True, False]
    assert ["rollout/sampler_gap" in line for line in trained.metrics] == [True, False, False, True]
    assert not fake.adapters


def test_a_stale_tokens_loss_is_weighted_by_its_ratio_to_the_old_weights(train, tiny):
    settings = [*LAGGED, "model.lora=null", "train.learning_rate=0.02", "train.steps=2", "train.save_every=1"]
    with vllm(tiny("llama")) as (fake, server):
        replies, sampled = [], fake.completions
        fake.completions = lambda body: replies.append((body["prompt"], sampled(body))) or replies[-1][1]
        trained = train(
            "llama",
            *settings,
            server,
            "rewards=[]",
            rewards=[lambda completion_ids: [one[0] / 100 for one in completion_ids]],
        )
    model = support.plain_model(tiny("llama"))
    after_step_1 = load_file(trained.path / "checkpoints/step-1/weights.safetensors")
    model.load_state_dict({name.removeprefix("model."): weight for name, weight in after_step_1.items()})
    terms = []
    for prompt, (_, reply) in replies[2:]:
        for choice, other in itertools.permutations(reply["choices"]):
            logprobs = support.plain_logprobs(model, Fork(prompt, []), choice["token_ids"])
            ratios = (logprobs.detach() - torch.tensor(choice["logprobs"]["token_logprobs"])).exp()
            advantage = (choice["token_ids"][0] - other["token_ids"][0]) / 100
            terms.append(-advantage * ratios.clamp(max=2) * logprobs)
    torch.cat(terms).mean().backward()
    assert trained.metrics[1]["rollout/stale_gap"] > 0.01
    close(trained.weights, {f"model.{name}": one - 0.02 * one.grad for name, one in model.named_parameters()}, 1e-6)


def test_a_lagged_run_that_is_killed_goes_on_with_the_rows_that_were_being_sampled(configure, monkeypatch):
    file = configure()

    def rows_by_step(name):
        return [(one["step"], one["place"]) for one in support.Run(name).samples if one["split"] == "train"]

    with vllm() as (_, server):
        settings = [*LAGGED, server, "train.save_every=1", "data.eval=0.25", "train.eval_every=1"]
        settings.append("rollout.max_sampler_gap=0.2")
        run(load_config(file, [*settings, "output_dir=whole"]))

        def killed(rank):
            support.at_update(monkeypatch, 3, lambda: os.kill(os.getpid(), signal.SIGKILL))
            run(load_config(file, [*settings, "output_dir=out"]))

        assert on_ranks(1, killed) == [-signal.SIGKILL]
        run(load_config(file, [*settings, "output_dir=out"]))
    assert rows_by_step("out") == rows_by_step("whole") and not list(Path("out").glob(".*partial"))
    assert {(one["step"], one.get("version")) for one in support.Run("out").samples} >= {(2, 0), (3, 2), (4, 2)}
    assert forktune(["evaluate", "out"]) == 0


@pytest.mark.parametrize("lora", [LORA, "model.lora=null"])
def test_evaluate_gives_the_same_answers_through_a_server_for_a_run_of_any_method(train, tiny, lora):
    scored = ("data.eval=0.25", f"eval_{VARIED_REWARD}", "train.eval_max_new_tokens=3")
    trained = train("llama", lora, *scored)
    with vllm(tiny("llama")) as (fake, server):
        assert forktune(["evaluate", str(trained.path), server]) == 0
    found = support.read_json(trained.path / "evaluation.json")
    assert found["start"] == pytest.approx(trained.summary["eval_before"], abs=1e-4)
    assert found["tuned"] == pytest.approx(trained.summary["eval_after"], abs=1e-4)
    assert len(fake.loaded) == (1 if lora == LORA else 2) and not fake.adapters and fake.source == tiny("llama")


def test_sample_uses_a_server_that_has_its_model_and_refuses_one_that_only_has_its_name(configure, tiny, capsys):
    command = ["sample", configure()]
    settings = ["rollout={max_new_tokens: 3, samples_per_prompt: 2}"]
    with vllm(tiny("llama")) as (fake, server):
        assert forktune([*command, "a.jsonl", *settings, server, "--include-cut"]) == 0
        assert len(fake.requests) == 8 and len(support.read_jsonl("a.jsonl")) >= 8 and not fake.loaded
        fake.whole = support.plain_model(tiny("wider"))
        assert forktune([*command, "b.jsonl", *settings, server]) == 2
    assert "samples from another model" in capsys.readouterr().err and not Path("b.jsonl").exists()


def test_another_runs_whole_weights_are_neither_sampled_from_nor_replaced(configure, train, tiny, capsys):
    with vllm(tiny("llama")) as (fake, server):
        fake.before_completing = lambda: vars(fake).update(version="forktune-other", source="theirs")
        with pytest.raises(RunFailure, match="no longer has these"):
            train("llama", *WHOLE, server)
        assert forktune(["sample", configure(), "a.jsonl", server]) == 1
        with pytest.raises(RunFailure, match="the weights of another run"):
            train("llama", *SETTINGS, server)
    assert (fake.version, fake.source) == ("forktune-other", "theirs")
    assert "the weights of another run" in capsys.readouterr().err


def test_a_lagged_batch_does_not_change_the_held_out_tasks(train):
    class Drawing:
        def reset(self):
            time.sleep(0.01)
            return f" Task {random.randrange(10**6)}."

        def step(self, text):
            time.sleep(0.01)
            return "Again.", random.random(), False

    settings = [*LAGGED, "rollout.max_turns=4", "train.steps=3", "data.eval=0.25", "train.eval_every=1"]
    with vllm() as (_, server):
        trained = train("llama", *settings, server, environment=Drawing)
    by_step = [
        [one["prompt"] for one in trained.samples if (one["split"], one["step"]) == ("eval", step)] for step in range(4)
    ]
    assert "Task" in by_step[0][0] and by_step[1:] == by_step[:1] * 3


def test_a_rank_that_fails_before_the_weights_are_sent_loses_no_step(configure, monkeypatch):
    load = RolloutSource._load

    def failing(self, batch):
        if batch.step == 3 and os.environ["RANK"] == "1":
            raise InputError("an image has gone")
        return load(self, batch)

    monkeypatch.setattr(RolloutSource, "_load", failing)
    with vllm() as (_, server):
        command = ["train", configure(), *SETTINGS, server, "train.shard=true", "train.steps=4", "output_dir=out"]
        assert on_two_ranks(lambda rank: sys.exit(forktune(command))) == [1, 2]
    assert Path("out/checkpoints/step-2").exists()


def test_a_reward_models_candidates_may_come_from_a_server(train, tiny):
    trained = train(
        "llama", "method=reward", LORA, "data.eval=0.25", f"eval_{VARIED_REWARD}", "train.eval_max_new_tokens=3"
    )
    with vllm(tiny("llama")) as (fake, server):
        assert forktune(["evaluate", str(trained.path), server]) == 0 and fake.requests


def test_a_student_can_sample_on_a_server(train, tiny):
    settings = ["method=distill", f"teacher.name={tiny('wider')}", LORA, "rollout.max_new_tokens=3", "data.eval=0.5"]
    with vllm() as (_, server):
        trained = train("llama", *settings, server)
    assert all(metrics["rollout/sampler_gap"] < 1e-5 and metrics["grad_norm"] > 0 for metrics in trained.metrics)
    assert trained.summary["eval_after"]["eval/distill/kl"] > 0
