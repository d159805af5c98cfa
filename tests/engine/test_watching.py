"""What a run shows while it goes on, and the rollouts in its report."""

import base64
import hashlib
import html
import itertools
import re
from pathlib import Path

import pytest

from forktune.engine.cli import main as forktune
from forktune.engine.reports import embedding
from forktune.engine.trainer import live
from tests import support
from tests.support import GRPO

HOSTILE = '</script><img src=x onerror="alert(1)">\x1b[2J'


def test_the_terminal_has_each_reward_the_cut_share_the_speed_evaluations_and_a_sample(train, capsys):
    rewards = f"rewards=[{support.CHECKSUM}, {{type: length}}]"
    run = train("llama", *GRPO, rewards, "data.eval=0.25", "train.eval_every=1", "train.steps=2")
    said, first = capsys.readouterr().err, run.metrics[0]
    each = f"checksum {first['reward/checksum']:.3g}, length {first['reward/length']:.3g}"
    cut = 1 - first["response/finished"]
    assert re.search(rf"step 1/2  reward \S+ \({each}\)  length \d  cut {cut:.0%}  [\d,]+ tokens/s", said)
    assert f"Held out at step 1: eval/reward/mean {first['eval/reward/mean']:.3g}" in said.replace("−", "-")
    assert said.count("A sample of step") == 1 and "  > Say" in said


def test_the_report_is_current_while_the_run_goes_on_and_after_it_fails(train, monkeypatch):
    monkeypatch.setattr(live, "_SECONDS_BETWEEN_REPORTS", 0)
    monkeypatch.setattr(live, "_TIME_SHARE_OF_REPORTS", 1e9)
    shown = []

    def look(step=None, metrics=None):
        shown.append(int(re.search(r"in progress, at step (\d+)", Path("out/report.html").read_text())[1]))
        if step == 2:
            monkeypatch.setattr(live, "_SECONDS_BETWEEN_REPORTS", 1e9)
        if step == 4:
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        train("llama", "train.steps=9", "output_dir=out", on_step=look)
    look()
    assert shown == [0, 1, 2, 2, 3]


def test_samples_have_the_advantages_that_they_trained_with(steps):
    samples = steps("llama", *GRPO, "kl={coef: 0}", "ppo.advantage=centered").samples
    for _, (*group,) in itertools.groupby(samples, lambda one: (one["step"], one["place"])):
        mean = sum(one["reward"] for one in group) / 3
        assert [one["advantage"] for one in group] == pytest.approx([one["reward"] - mean for one in group], abs=1e-4)


def test_a_report_on_many_long_samples_is_small_has_the_extremes_and_runs_only_its_own_script(train):
    run = train("llama", *GRPO, "train.steps=1")
    image = support.picture(0, (64, 64))

    def sample(step, number):
        chat = [support.bot(HOSTILE * 50), support.user("Go on.")] * (40 if number == 3 else 1)
        reward = {(37, 21): 99.0, (38, 5): -99.0}.get((step, number), number % 8 / 8)
        described = {
            "step": step,
            "split": "train",
            "place": f"row {number // 8}",
            "prompt": HOSTILE,
            "images": [image],
        }
        return described | {"response": "", "messages": chat, "reward": reward, "rewards": {HOSTILE: reward}}

    support.write_jsonl(run.path / "samples.jsonl", (sample(step, n) for step in range(1, 101) for n in range(64)))
    (metrics,) = run.metrics
    support.write_jsonl(run.path / "metrics.jsonl", (metrics | {"step": step} for step in range(1, 101)))
    assert forktune(["report", str(run.path)]) == 0
    page = (run.path / "report.html").read_text()
    assert len(page) < 3e6 < (run.path / "samples.jsonl").stat().st_size / 5
    assert all(text in page for text in ("of the 6,400 training", "reward 99", "reward -99", "turns are left out"))
    assert "<img src=x" not in page and HOSTILE in html.unescape(page)
    (script,) = re.findall("<script>(.*?)</script>", page, re.S)
    assert f"script-src 'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'" in page


def test_media_past_the_pages_room_are_named_and_left_out():
    embedder = embedding.Embedder(None, room=5000)
    found = [embedder(support.picture(seed), "image") for seed in range(9)]
    assert 0 < sum(len(url or "") for url, _ in found) <= 5000 and "keep this page small" in found[-1][1]
