"""check, evaluate, generate, export, report and the forktune command."""

import gc
import html
import json
import shutil
import weakref
from pathlib import Path

import pytest
import yaml

from forktune.engine import load_config
from forktune.engine.cli import main as forktune
from forktune.engine.rollouts import source
from forktune.engine.rollouts.local_sampler import LocalSampler
from tests import support
from tests.support import GRPO, LORA, MODPO, PPO, close, forks_of, held_out, pairs, plain_model, summed_logprobs

HOSTILE = "<script>alert(1)</script>\x1b[2J[bold]``` {{ 7 * 7 }}"


def test_check_shows_the_data_without_loading_weights(tiny, configure, capsys):
    shutil.copytree(tiny("llava"), "model", ignore=shutil.ignore_patterns("*.safetensors"))
    rows = [
        {"question": "Why?", "chosen": "x" * n, "rejected": "xx", "image": support.picture(0), "id": n}
        for n in (5, 1, 2, 3, 4)
    ]
    support.write_jsonl("held.jsonl", [rows[0], rows[0] | {"question": "How?", "image": support.picture(1)}])
    settings = ["model.name=./model", "data.eval=held.jsonl", "--devices", "8"]
    assert forktune(["check", configure("llava", rows), *settings]) == 0
    shown = capsys.readouterr().out
    for expected in (
        *(
            "5 rows read, 4 used, 1 skipped",
            "1 skipped: the answers are equal",
            "unused columns: id",
            "question (as prompt)",
        ),
        *(
            "format: chosen and rejected",
            "longer in 75% of pairs",
            "1 row(s) of held.jsonl are left out",
            "<image>×16Why?",
        ),
        *("chosen, 6 tokens: ⟦x×5</s>⟧", "Suggested data.max_length: 30,", "each of 8 GPU(s)"),
    ):
        assert expected in shown


@pytest.mark.parametrize(
    "case",
    [
        ("llama",),
        ("llava", "method=mdpo", LORA, "model.train_projector=true"),
        ("llama", *MODPO, LORA),
        ("llama", "method=reward", LORA),
        ("llama", "method=sft"),
        ("qwen2_audio", *PPO, LORA),
        ("llama", *GRPO),
    ],
    ids=str,
)
def test_evaluate_repeats_the_runs_own_figures_and_generate_and_export_work(train, case):
    run = train(*case, "data.eval=0.5")
    assert forktune(["evaluate", str(run.path)]) == 0
    found = json.loads((run.path / "evaluation.json").read_text())
    assert found["start"] == pytest.approx(run.summary["eval_before"], abs=1e-4)
    assert found["tuned"] == pytest.approx(run.summary["eval_after"], abs=1e-4)
    assert forktune(["generate", run.final, "--data", "run0.jsonl", "--max-new-tokens", "2"]) == 0
    assert len(support.read_jsonl(run.path / "generations.jsonl")) == 8
    assert forktune(["export", str(run.path), "out"]) == 0
    assert Path("out/reward_head.safetensors").exists() == ("method=reward" in case)


def test_evaluate_takes_other_data_and_refuses_what_it_would_ignore(train, capsys):
    run = train("llama", LORA)
    assert forktune(["evaluate", str(run.path)]) == forktune(["evaluate", str(run.path), "train.epochs=2"]) == 2
    assert "data.eval=FILE" in (said := capsys.readouterr().err) and "would ignore it" in said
    assert forktune(["evaluate", str(run.path), f"data.eval={support.write_jsonl('new.jsonl', held_out())}"]) == 0
    found = json.loads((run.path / "evaluation.json").read_text())["tuned"]["eval/logps/chosen"]
    close(found, summed_logprobs(run.final, forks_of(run.final, held_out()))[:, 0].mean().item())


@pytest.mark.parametrize(("family", "flag"), [("llava", "--image"), ("qwen2_audio", "--audio")])
def test_generate_gives_each_models_likeliest_tokens(train, tiny, family, flag):
    run, row = train(family, LORA, "train.epochs=2"), pairs(family, 1)[0]
    file = row.get("images", row.get("audios"))[0]
    assert (
        forktune(
            [
                "generate",
                str(run.path),
                "--prompt",
                row["prompt"],
                flag,
                file,
                "--max-new-tokens",
                "5",
                "--out",
                "a.jsonl",
            ]
        )
        == 0
    )
    (found,), (fork,) = support.read_jsonl("a.jsonl"), forks_of(run.final, [row])
    for stage, folder in (("start", tiny(family)), ("tuned", run.final)):
        model, answer = plain_model(folder), []
        while len(answer) < 5 and 2 not in answer:
            answer.append(int(support.plain_pass(model, fork, answer).logits[0, -1].argmax()))
        assert found[stage] == support.renderer_for(folder).text(answer)
    assert found["start"] != found["tuned"]


@pytest.mark.parametrize("family", ["gpt2", "llava", "paligemma", "qwen2_audio"])
def test_an_export_of_stacked_adapters_gives_the_tuned_models_log_probs_with_transformers_alone(train, family):
    projector, rows = ["model.train_projector=true"] * (family != "gpt2"), held_out(family)
    start = train(family, "method=sft", "model.lora={r: 2, alpha: 7}", *projector).final
    run = train(family, f"model.name={start}", LORA, *projector, eval_data=rows)
    assert forktune(["export", str(run.path), "out"]) == 0 and not list(Path("out").glob("adapter*"))
    close(
        summed_logprobs("out", forks := forks_of("out", rows))[:, 0].mean().item(),
        run.summary["eval_after"]["eval/logps/chosen"],
    )
    close(*(support.plain_pass(plain_model(folder), forks[0], [40]).logits for folder in ("out", run.final)))
    assert yaml.safe_load(Path("out/README.md").read_text().split("---")[1])["tags"] == ["forktune", "dpo"]
    assert forktune(["export", str(run.path), "out"]) == 2


@pytest.mark.parametrize(
    ("family", "embedded"), [("llava", '<img src="data:image'), ("qwen2_audio", '<audio controls src="data:audio')]
)
def test_users_text_stays_text_in_the_report_and_the_terminal(train, family, embedded, capsys):
    run = train(family, "train.eval_samples=1", eval_data=[held_out(family)[0] | {"prompt": HOSTILE}])
    page, shown = (run.path / "report.html").read_text(), capsys.readouterr().out
    assert (
        html.escape(HOSTILE) in page
        and "<script" not in page
        and embedded in page
        and "http" not in page.replace("http-equiv", "")
    )
    assert "\x1b" not in shown and "\\x1b[2J[bold]" in shown


def test_a_report_on_a_run_in_progress(train):
    run = train("llama", *PPO)
    (run.path / "summary.json").unlink()
    with (run.path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 3, "lo')
    assert forktune(["report", str(run.path)]) == 0
    page = (run.path / "report.html").read_text()
    assert "in progress, at step 2" in page and "kl/mean by step" in page


def test_recipes_and_schema(capsys):
    assert forktune(["schema"]) == 0
    assert json.loads(capsys.readouterr().out)["$defs"]["Train"]["properties"]["batch_size"]["default"] == 8
    assert forktune(["recipes"]) == 0 and "ppo-clip" in capsys.readouterr().out
    assert [forktune(["recipes", "grpo"]) for _ in range(2)] == [0, 2]
    assert load_config("grpo.yaml") == load_config("grpo")


def test_an_adapter_is_not_merged_onto_a_base_that_has_changed(train, capsys):
    base = train("llama", "output_dir=base")
    adapter = train("llama", LORA, "model.name=base")
    notes = Path(support.write_text(f"{base.final}/notes.txt", "mine"))
    train("llama", "output_dir=base", "train.steps=3")
    shutil.rmtree("base/snapshots")
    assert forktune(["export", str(adapter.path), "out"]) == 2 and "moved or changed" in capsys.readouterr().err
    assert notes.read_text() == "mine"


def test_evaluate_does_not_pass_off_other_rows_or_rewards_as_the_runs(train):
    assert forktune(["evaluate", str(train("llama", "data.eval=0.25").path), "seed=3"]) == 2
    assert forktune(["evaluate", str(train("llama", "data.eval=0.25", train_data=pairs()).path)]) == 2
    run = train("llama", *PPO, "data.eval=0.25", rewards=[lambda responses: list(map(len, responses))])
    assert forktune(["evaluate", str(run.path)]) == 2
    assert forktune(["evaluate", str(run.path), "rewards=[{type: length}]"]) == 0


def test_generate_needs_no_reference(train, tiny):
    shutil.copytree(tiny("dropout"), "reference")
    run = train("llama", "model.reference=./reference")
    shutil.rmtree("reference")
    assert forktune(["generate", str(run.path), "--prompt", "Why?", "--max-new-tokens", "2"]) == 0


def test_generate_holds_the_media_of_two_batches(train, monkeypatch):
    trained = train("llava", "train.steps=1", rows=pairs("llava"))
    support.write_jsonl("prompts.jsonl", [pairs("llava")[0] | {"prompt": f"Row {number}"} for number in range(8)])
    monkeypatch.setattr(source, "_MEDIA_PROMPTS_A_CALL", 1)
    forks, seen, sample = weakref.WeakSet(), [], LocalSampler.sample

    def noting(self, requests, params):
        gc.collect()
        seen.append(len(forks))
        forks.update(request.prompt for request in requests)
        return sample(self, requests, params)

    monkeypatch.setattr(LocalSampler, "sample", noting)
    assert forktune(["generate", str(trained.path), "--data=prompts.jsonl", "--tuned-only", "--max-new-tokens=1"]) == 0
    assert seen == [0] * 8  # of the batches before, none is left


def test_generate_ends_at_the_runs_stop_strings(train):
    def answer(run, out):
        assert forktune(["generate", str(run.path), "--prompt", "Say 0", "--max-new-tokens", "12", "--out", out]) == 0
        return support.read_jsonl(Path(out))[0]["start"]

    whole = answer(train("llama", *support.PPO, "train.steps=1"), "whole.jsonl")
    stop = json.dumps(next(letter for letter in whole if letter != "\ufffd"))
    stopped = answer(train("llama", *support.PPO, "train.steps=1", f"rollout.stop=[{stop}]"), "stopped.jsonl")
    assert whole.startswith(stopped) and len(stopped) < len(whole)
