"""Scores of what the model writes, the changes' intervals, and what a run says about them."""

import functools
import html
import re
import statistics

import numpy as np
import pytest

from forktune import InputError, load_config, run
from forktune.engine.cli import main as forktune
from forktune.engine.metrics.changes import Change, paired_changes
from forktune.engine.metrics.findings import findings
from tests import support
from tests.engine.ranks import on_two_ranks
from tests.rewards import checksum
from tests.support import CHECKSUM, GRPO, LORA, SGD, bot, close, forks_of, pairs, read_json, read_jsonl, user

SCORED = (f"eval_rewards=[{CHECKSUM}]", "train.eval_max_new_tokens=4")


def opening_of(run):
    page = (run.path / "report.html").read_text()
    return [html.unescape(text) for text in re.findall(r'<p class="\w+">(.*?)</p>', page.partition("<h2>")[0])[1:]]


def test_a_run_whose_reward_accuracy_rises_while_its_answers_get_worse_is_reported_as_worse(train, capsys):
    rows = [{"prompt": f"Scene {n}", "chosen": "dog", "rejected": "cat", "objects": ["cat"]} for n in range(32)]
    made_up = "eval_rewards=[{type: hallucination, column: objects, vocabulary: [dog, cat]}]"
    trained = train("llama", made_up, SCORED[1], "data.eval=0.25", "loss.sft_weight=5", "train.epochs=3", rows=rows)
    changes = trained.summary["eval_changes"]
    assert (changes["eval/rewards/accuracies"]["tuned"], changes["eval/rewards/accuracies"]["verdict"]) == (1, "better")
    assert (
        changes["eval/generated/hallucination"]
        == Change(0, 1, 1, 1, 1, trained.summary["rows_held_out"], "worse")._asdict()
    )
    verdict, of_answers, of_accuracy, *_ = opening_of(trained)
    assert verdict == "The model's answers got worse." and verdict in capsys.readouterr().out
    assert "from 0% to 100%, which is worse" in of_answers and "from the 50% of chance to 100%" in of_accuracy
    better, worse = (trained.path / "report.html").read_text().split("<h2>The rows that got most ")[1:]
    assert "No row got better in the hallucination score of its answers." in better
    assert re.search(r'expected</h4><div class="text">cat<.*?tuned</h4><div class="text">dog<', worse, re.S)


@pytest.mark.parametrize(
    "case",
    [("llava", "method=mdpo"), ("qwen2_audio", "method=sft"), ("llama", "method=kto"), ("llama", *GRPO)],
    ids=str,
)
def test_each_rows_answer_is_the_likeliest_and_its_figures_average_to_the_runs(train, tiny, case):
    family = case[0]
    unseen = pairs(family, 12)[8:]
    held_out = support.write_jsonl("held.jsonl", unseen)
    trained = train(*case, LORA, *SCORED, f"data.eval={held_out}", "train.steps=1")
    assert forktune(["evaluate", str(trained.path)]) == 0
    rows = read_jsonl(trained.path / "evaluation.jsonl")
    for stage, folder, metrics in (("start", tiny(family), "eval_before"), ("tuned", trained.final, "eval_after")):
        texts = [support.likeliest_text(folder, fork, 4) for fork in forks_of(folder, unseen)]
        assert [row[stage].pop("response") for row in rows] == texts
        assert [row[stage]["eval/generated/checksum"] for row in rows] == checksum(texts)
        keys = {key for row in rows for key in row[stage]}
        assert len(keys) > 3
        for key in keys:
            mean = statistics.fmean(row[stage][key] for row in rows if key in row[stage])
            assert mean == pytest.approx(trained.summary[metrics][key], abs=1e-4), key


@pytest.mark.parametrize("family", ["llama", "llava"])
def test_a_chat_that_is_scored_on_every_turn_is_answered_at_its_last(train, family):
    media = {"images": [support.picture(99)]} if family == "llava" else {}
    chats = [{"messages": [user("Hi"), bot("Hello"), user(f"And {n}?"), bot("Yes")], **media} for n in range(3)]
    at_start = {}
    for turns in ("all", "last"):
        trained = train(family, "method=sft", f"data.train_on={turns}", *SCORED, eval_data=chats)
        records = read_jsonl(trained.path / "held-out-scores.jsonl")[:3]
        at_start[turns] = [(record["prompt"], record["expected"], record["response"]) for record in records]
        assert len({record["prompt_id"] for record in records}) == 3
    assert at_start["all"] == at_start["last"]


def test_eval_rewards_change_no_weight_and_may_be_given_afterwards(train):
    rows = [row | {"right": "a"} for row in pairs()]
    matching = ["eval_rewards=[{type: match, column: right}, {type: length}]", SCORED[1]]
    plain = train("llama", "data.eval=0.5", rows=rows)
    scored = train("llama", "data.eval=0.5", *matching, rows=rows)
    close(scored.weights, plain.weights, 0)
    assert opening_of(plain)[-2].startswith("Nothing has scored what the model writes")
    assert forktune(["evaluate", str(plain.path), *matching]) == forktune(["report", str(plain.path)]) == 0
    assert read_json(plain.path / "evaluation.json")["tuned"] == pytest.approx(scored.summary["eval_after"], abs=1e-4)
    assert opening_of(plain)[:3] == opening_of(scored)[:3]
    assert forktune(["evaluate", str(plain.path), *matching, "seed=3"]) == 2


def test_held_out_prompts_need_no_answers_but_do_need_the_rewards_column(train, capsys):
    matching = ["eval_rewards=[{type: match, column: answer}]", SCORED[1]]
    prompts = [{"prompt": "1 + 1?", "answer": 2}, {"prompt": "1 + 2?", "answer": 3}]
    figures = train("llama", *matching, eval_data=prompts).summary["eval_after"]
    assert set(figures) == {"eval/generated/match", "eval/generation/length", "eval/generation/finished"}
    assert "only eval_rewards measure it" in capsys.readouterr().err
    numbered = [row | {"id": number} for number, row in enumerate(prompts)]  # a number is not always a rating
    assert train("llama", *matching, eval_data=numbered).summary["eval_after"] == figures
    with pytest.raises(InputError, match='eval_data, row 3: eval_rewards need a value in the column "answer"'):
        train("llama", *matching, eval_data=[*prompts, {"prompt": "?"}])
    with pytest.raises(InputError, match=r"eval_data, row 1: .*chosen"):  # a file of pairs with faults is no such file
        train("llama", *matching, eval_data=[*prompts, pairs()[0] | {"answer": 1}])
    files = support.write_jsonl("with.jsonl", pairs()), support.write_jsonl("without.jsonl", prompts)
    with pytest.raises(InputError, match=r"(?s)without\.jsonl.*Another source of data\.eval has answers"):
        train("llama", *SCORED, "data.eval=[{}, {}]".format(*files))
    with pytest.raises(InputError, match="eval_rewards: there is no held-out data"):
        train("llama", *matching)


def test_a_reward_model_is_scored_by_the_answers_that_it_picks_and_scores_each_row_of_a_file(train):
    trained = train("llama", "method=reward", LORA, *SCORED, "data.eval=0.5", "train.steps=1", "output_dir=out")
    trained = train("llama", "method=reward", LORA, *SCORED, "data.eval=0.5", "train.steps=2", "output_dir=out")
    records = read_jsonl(trained.path / "held-out-scores.jsonl")
    start, tuned = ([record for record in records if record["step"] == step] for step in (0, 2))
    assert [record["response"] for record in start] == [record["candidates"][0]["response"] for record in start]

    texts = [[one["response"] for one in record["candidates"]] for record in start]
    rows = [
        {"prompt": record["prompt"], "completion": text}
        for record, own in zip(start, texts, strict=True)
        for text in own
    ]
    file = support.write_jsonl("answers.jsonl", rows)
    assert forktune(["evaluate", "out", f"data.eval={file}", "eval_rewards=[{type: match, column: absent}]"]) == 2
    assert forktune(["evaluate", "out", f"data.eval={file}"]) == 0
    rewards = np.array([row["tuned"]["eval/reward"] for row in read_jsonl("out/evaluation.jsonl")]).reshape(-1, 4)
    picked = [own[pick] for own, pick in zip(texts, rewards.argmax(1), strict=True)]
    assert [record["response"] for record in tuned] == picked and rewards.argmax(1).any()
    assert trained.summary["eval_after"]["eval/generated/checksum"] == statistics.fmean(checksum(picked))


def run_on_a_rank(config, rank):
    run(config)


def test_two_sharded_ranks_give_the_rows_of_one(train, configure):
    settings = [LORA, *SGD, *SCORED, "train.eval_temperature=1", "data.eval=0.4"]
    config = load_config(configure(), [*settings, "train.shard=true", "output_dir=two"])
    assert on_two_ranks(functools.partial(run_on_a_rank, config)) == [0, 0]
    one, two = (read_jsonl(f"{path}/held-out-scores.jsonl") for path in (train("llama", *settings).path, "two"))
    assert [row["response"] for row in two] == [row["response"] for row in one] and len(one) == 6
    close([row["figures"] for row in two[3:]], [row["figures"] for row in one[3:]])


CONFIG = load_config({"model": {"name": "any"}, "eval_rewards": [{"type": "length"}]})


def change_of(old, new, prompts=None):
    def records(values):
        ids = prompts or range(len(values))
        return [{"prompt_id": n, "figures": {"eval/generated/length": v}} for n, v in zip(ids, values, strict=True)]

    return paired_changes(CONFIG, records(old), records(new))["eval/generated/length"]


def test_the_interval_is_that_of_the_paired_differences():
    random = np.random.default_rng(1)
    old = 100 * random.normal(size=400)  # unpaired, this spread would hide the change
    differences = 0.3 + random.normal(size=400)
    change = change_of(old, old + differences)
    half_width = 1.96 * differences.std() / 20
    expected = (differences.mean() - half_width, differences.mean() + half_width)
    assert (change.low, change.high) == pytest.approx(expected, abs=0.01) and change.verdict == "better"
    assert change_of(old, old + differences - differences.mean()).verdict == "noise"


@pytest.mark.parametrize("key", ["eval/rewards/accuracies", "eval/rewards/corrupted_accuracies"])
def test_an_accuracy_that_starts_at_0_through_ties_and_ends_below_chance_is_worse(key):
    start = [{"prompt_id": n, "figures": {key: 0}} for n in range(100)]
    tuned = [{"prompt_id": n, "figures": {key: float(n < 30)}} for n in range(100)]
    assert paired_changes(CONFIG, start, tuned)[key].verdict == "worse"


def test_few_prompts_are_noise_however_many_rows_they_have():
    assert change_of([0] * 20, [1] * 5 + [0] * 15).verdict == "noise"
    assert change_of([0] * 20, [-1] * 7 + [0] * 13).verdict == "worse"
    assert change_of([0] * 40, [1] * 40, prompts=[0, 1] * 20).verdict == "noise"


@pytest.mark.parametrize(
    ("key", "start", "tuned", "verdict", "warning"),
    [
        ("logps/chosen", -10, -30, "worse", "chosen log-prob went from −10 to −30"),
        ("logps/chosen", -10, -11, "noise", None),
        ("generation/length", 20, 40, "higher", "answer length went from 20 to 40 tokens"),
        ("generation/length", 20, 21, "higher", None),
        ("generation/finished", 0.2, 0.3, "noise", "cut at train.eval_max_new_tokens"),
        ("media_reliance", 0.01, 0.02, "noise", "next to no use of its media"),
        ("media_reliance", 1, 3, "better", None),
    ],
)
def test_what_looks_wrong_is_named(key, start, tuned, verdict, warning):
    changes = {
        "eval/loss": Change(1, 0, -1, -1, -1, 50, "better"),
        f"eval/{key}": Change(start, tuned, 0, 0, 0, 50, verdict),
    }
    warnings = [text for kind, text in findings(CONFIG, changes) if kind == "warning"]
    assert [warning in text for text in warnings] == [True] if warning else not warnings


def test_a_report_has_no_empty_column_and_explains_every_figure(train):
    without_held_out = (train("llama", "method=rloo", *GRPO[1:3]).path / "report.html").read_text()
    assert (
        "<h4>tuned" in without_held_out and "<h4>start" not in without_held_out and "Set data.eval" in without_held_out
    )
    assert not re.search("kl/mean by|clip_fraction by|value_loss by|<table", without_held_out)
    page = (train("llava", "method=mdpo", "loss.sft_weight=1", "data.eval=0.5").path / "report.html").read_text()
    meanings = re.findall(r'class="meaning"><td colspan="4">(.*?)<', page) + re.findall(r"</svg>\s*<p>(.*?)<", page)
    assert len(meanings) > 20 and all(meanings) and "<h4>expected" in page
