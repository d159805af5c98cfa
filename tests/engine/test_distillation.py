"""Distillation against plain passes of the student and the teacher."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers

from forktune import load_config, run
from forktune.data.errors import InputError
from forktune.data.fork import Fork
from forktune.engine.cli import main as forktune
from forktune.engine.rollouts.trajectory import trajectories_of
from tests import support
from tests.engine.ranks import on_two_ranks
from tests.episodes import Game, PictureGame, lasting, sampled_turns
from tests.servers import serving
from tests.steps import loop_for
from tests.support import LORA, SGD, VARIED_REWARD, Run, bot, close, plain_model, user

SAMPLED = ("method=distill", "rollout.max_new_tokens=6", "data.shuffle=false")
ONE_STEP = (*SGD, "train.learning_rate=0.1", "train.steps=1")
HINT = "teacher.prompt='{prompt} Hint: {clue}'"


def rows_of(family, count=4):
    return [
        {key: row[key] for key in row if key not in ("chosen", "rejected")} | {"clue": f"h{number}" * number or "-"}
        for number, row in enumerate(support.pairs(family, count))
    ]


def loop_with(tiny, family, *overrides, rows=None, **code):
    config = load_config(support.config_writer(tiny)(family, rows or rows_of(family)), [*ONE_STEP, *overrides])
    loop = loop_for(config, **code)
    loop.updater.set_learning_rate(0.1)
    return loop


def asked(folder, *messages):
    """The teacher's prompt, by transformers alone."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return Fork(tokenizer.apply_chat_template(list(messages), add_generation_prompt=True)["input_ids"], [])


class Pair:
    """Two plain models, compared over the tokens that both tokenizers have."""

    def __init__(self, student, teacher, temperature=1.0):
        self.student, self.teacher, self.temperature = plain_model(student), plain_model(teacher), temperature
        own, theirs = (transformers.AutoTokenizer.from_pretrained(one).get_vocab() for one in (student, teacher))
        self.to_teacher = {own[token]: theirs[token] for token in own if token in theirs and token != "<image>"}

    def logprobs(self, context, teachers_context, ids):
        """Return [tokens, shared vocabulary] for each."""
        own = support.plain_pass(self.student, context, ids).logits[0, -len(ids) - 1 : -1]
        with torch.no_grad():
            mapped = [self.to_teacher[token] for token in ids]
            theirs = support.plain_pass(self.teacher, teachers_context, mapped).logits[0, -len(ids) - 1 : -1]
        own, theirs = own[:, list(self.to_teacher)], theirs[:, list(self.to_teacher.values())]
        return (own / self.temperature).log_softmax(-1), (theirs / self.temperature).log_softmax(-1)

    def of_tokens(self, context, teachers_context, ids):
        columns = [list(self.to_teacher).index(token) for token in ids]
        return [one[range(len(ids)), columns] for one in self.logprobs(context, teachers_context, ids)]

    def assert_update(self, loop, loss):
        loss.backward()
        moved = 0
        for name, weight in self.student.named_parameters():
            if f"model.{name}" in loop.updater.parameters:
                close(loop.updater.parameters[f"model.{name}"], weight - 0.1 * weight.grad, 1e-5)
                moved = max(moved, weight.grad.abs().max())
        assert moved > 1e-2


def kl(log_first, log_second):
    return (log_first.exp() * (log_first - log_second)).sum(-1)


def jsd(log_p, log_q):
    log_m = (0.3 * log_q.exp() + 0.7 * log_p.exp()).log()
    return 0.3 * kl(log_q, log_m) + 0.7 * kl(log_p, log_m)


FORMULAS = {"{name: reverse_kl}": kl, "{name: forward_kl}": lambda p, q: kl(q, p), "{name: jsd, beta: 0.3}": jsd}


@pytest.mark.parametrize("loss", FORMULAS)
@pytest.mark.parametrize("more", [(), ("rollout.samples_per_prompt=3", "train.micro_batch_tokens=20")])
def test_a_step_on_samples_is_that_of_plain_passes(tiny, loss, more, monkeypatch):
    monkeypatch.setattr("forktune.models.scoring.head._CHUNK_LOGITS", {"cpu": 3000})
    loop = loop_with(
        tiny, "llama", *SAMPLED, f"teacher.name={tiny('gemma2')}", f"loss={loss}", "rollout.temperature=0.7", *more
    )
    groups = next(loop.source)
    metrics = loop.method.step(groups, loop.updater, 1).metrics

    pair = Pair(tiny("llama"), tiny("gemma2"), temperature=0.7)
    both = [pair.logprobs(one.prompt.fork, one.prompt.fork, one.turns[0].ids) for one in trajectories_of(groups)]
    expected = torch.cat([FORMULAS[loss](*one) for one in both]).mean()
    assert metrics["loss"] == pytest.approx(expected.item(), rel=1e-4)
    assert metrics["distill/kl"] == pytest.approx(torch.cat([kl(*one) for one in both]).mean().item(), rel=1e-4)
    assert metrics["rollout/sampler_gap"] < 1e-4
    pair.assert_update(loop, expected)


@pytest.mark.parametrize(
    ("student", "teacher"), [("llama", None), ("qwen2_audio", "llama"), ("llava", "llama"), ("idefics3", "wider")]
)
def test_a_teacher_reads_its_own_prompt_in_place_of_the_students_media(tiny, student, teacher):
    named = [f"teacher.name={tiny(teacher)}", "teacher.media=false"] if teacher else []
    loop = loop_with(tiny, student, *SAMPLED, HINT, *named)
    pair = Pair(tiny(student), tiny(teacher or student))
    groups = next(loop.source)
    metrics = loop.method.step(groups, loop.updater, 1).metrics

    terms = []
    for row, (one,) in zip(rows_of(student), groups, strict=True):
        question = asked(tiny(teacher or student), user(f"{row['prompt']} Hint: {row['clue']}"))
        terms.append(kl(*pair.logprobs(one.prompt.fork, question, one.turns[0].ids)))
    assert metrics["loss"] == pytest.approx(torch.cat(terms).mean().item(), rel=1e-4)
    pair.assert_update(loop, torch.cat(terms).mean())


@pytest.mark.parametrize("lora", [(), (LORA,)])
def test_the_starting_model_stays_the_teacher_while_the_student_moves(tiny, lora):
    loop = loop_with(tiny, "llama", *SAMPLED, HINT, "train.steps=2", *lora)
    loop.step(1)
    groups = next(loop.source)
    teacher = loop.method.teacher
    views = [teacher.view.of_samples(group) for group in groups]
    start = plain_model(tiny("llama"))
    for (view,), states in zip(views, teacher.states(views), strict=True):
        ids = view.turns[0].ids
        close(
            teacher.logits(states, torch.arange(len(ids)) == 0),
            support.plain_pass(start, view.prompt.fork, ids).logits[0, -len(ids) - 1 : -1].detach(),
        )


def test_columns_give_the_teacher_its_prompt_a_hint_and_its_own_picture(tiny):
    rows = [
        {"prompt": "A?", "teacher_prompt": "B?"},
        {
            "prompt": "C?",
            "privileged_context": "D.",
            "images": [support.picture(1)],
            "teacher_images": [support.picture(2)],
        },
    ]
    loop = loop_with(tiny, "llava", *SAMPLED, rows=rows)
    first, second = (loop.method.teacher.view.of_samples(group).prompt for group in next(loop.source))
    assert (first.row.example.prompt_text, second.row.example.prompt_text) == ("B?", "C?\n\nD.")
    (expected,) = support.forks_of(
        tiny("llava"), [{"prompt": "C?\n\nD.", "images": rows[1]["teacher_images"], "chosen": "a", "rejected": "b"}]
    )
    assert second.fork.prompt == expected.prompt
    close(second.fork.media, expected.media)


def test_a_teacher_that_ends_its_turns_otherwise_is_asked_about_its_own_end(tiny):
    """Its template also drops reasoning, so each turn of the chat has a context of its own."""
    chat = [user("Hi"), bot("One"), user("And?"), bot("Two!", weight=3)]
    settings = ("method=distill", f"teacher={{name: {tiny('reasoning')}, answers: given}}")
    Path("student").mkdir()
    shutil.copytree(tiny("reasoning"), "student", dirs_exist_ok=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained("student")
    tokenizer.chat_template = transformers.AutoTokenizer.from_pretrained(tiny("llama")).chat_template
    tokenizer.save_pretrained("student")
    loop = loop_with(
        tiny, "reasoning", *settings, f"model.name={Path('student').absolute()}", rows=[{"messages": chat}]
    )
    metrics = loop.method.step(next(loop.source), loop.updater, 1).metrics

    pair = Pair("student", tiny("reasoning"))
    own_end, their_end = tokenizer.convert_tokens_to_ids(["</s>", "<|close|>"])
    pair.to_teacher |= {own_end: their_end, their_end: own_end}
    terms = [
        kl(*pair.logprobs(asked("student", *chat[:at]), asked(tiny("reasoning"), *chat[:at]), ids))
        for at in (1, 3)
        for ids in [[*tokenizer.encode(chat[at]["content"], add_special_tokens=False), own_end]]
    ]
    expected = (terms[0].sum() + 3 * terms[1].sum()) / (4 + 3 * 5)
    assert metrics["loss"] == pytest.approx(expected.item(), rel=1e-4)
    pair.assert_update(loop, expected)


@pytest.mark.parametrize(("family", "game"), [("llama", Game), ("llava", PictureGame)])
def test_an_online_method_adds_the_teachers_term_even_in_tied_groups_of_episodes(tiny, family, game):
    def pays_the_first_row(prompts, completion_ids):
        return [
            sum(ids) * prompt[0]["content"].startswith("Say 0")
            for prompt, ids in zip(prompts, completion_ids, strict=True)
        ]

    unpaid = type(
        "Unpaid", (lasting(game),), {"step": lambda self, text: (lasting(game).step(self, text)[0], 0, self.turns == 3)}
    )
    rollout = "rollout={max_new_tokens: 4, samples_per_prompt: 2, mask_truncated: false}"
    settings = ("method=dapo", rollout, "data.shuffle=false", "train.batch_size=2", HINT, "teacher.weight=0.5")
    rows = [{"prompt": row["prompt"], "clue": row["clue"]} for row in rows_of("llama")]
    loop = loop_with(tiny, family, *settings, rows=rows, environment=unpaid, rewards=[pays_the_first_row])
    with sampled_turns() as turns:
        groups = next(loop.source)
    assert [group.is_tied for group in groups] == [False, True]
    metrics = loop.method.step(groups, loop.updater, 1).metrics

    pair, terms, log_ratios = Pair(tiny(family), tiny(family)), [], []
    bos = [1] * (family == "llava")  # its processor adds one
    for (row, number), own in turns.items():
        rewards = torch.tensor([one.total_reward for one in groups[row]])
        advantage = (rewards[number] - rewards.mean()) / (rewards.std() + 1e-6)
        opening = asked(tiny(family), user(f"{groups[row].prompt.row.example.prompt_text} Hint: {rows[row]['clue']}"))
        for context, completion in own:
            hinted = Fork(bos + opening.prompt + context.prompt[len(own[0][0].prompt) :], [], context.media)
            log_p, log_q = pair.of_tokens(context, hinted, completion.ids)
            terms.append(-(advantage + 0.5 * (log_q - log_p.detach())) * log_p)
            log_ratios.append(log_p.detach() - log_q)
    assert metrics["distill/kl"] == pytest.approx(torch.cat(log_ratios).mean().item(), abs=1e-4)
    pair.assert_update(loop, torch.cat(terms).mean())


def as_vllm(folder, spelling=str):
    model, tokenizer = plain_model(folder), transformers.AutoTokenizer.from_pretrained(folder)

    @torch.no_grad()
    def answer(path, body, headers):
        if path.endswith("/models"):
            return 200, {"data": [{"id": "big", "root": "big", "parent": None, "max_model_len": 512}]}
        ids = body["prompt"]
        assert (body["model"], body["max_tokens"]) == ("big", 1)
        logprobs = support.plain_logprobs(model, Fork(ids[:1], []), ids[1:]).tolist()
        entries = [
            {str(token): {"logprob": logprob, "rank": 1, "decoded_token": spelling(tokenizer.decode(token))}}
            for token, logprob in zip(ids[1:], logprobs, strict=True)
        ]
        return 200, {"choices": [{"index": 0, "text": "", "prompt_logprobs": [None, *entries]}]}

    return serving(answer)


def test_a_teacher_behind_a_server_teaches_by_the_sampled_tokens(tiny):
    with as_vllm(tiny("wider")) as address:
        loop = loop_with(tiny, "llama", *SAMPLED, f"teacher={{name: {tiny('wider')}, server: '{address}'}}")
        groups = next(loop.source)
        metrics = loop.method.step(groups, loop.updater, 1).metrics
    assert loop.method.models.teacher is None
    pair = Pair(tiny("llama"), tiny("wider"))
    both = [pair.of_tokens(one.prompt.fork, one.prompt.fork, one.turns[0].ids) for one in trajectories_of(groups)]
    log_p, log_q = (torch.cat(part) for part in zip(*both, strict=True))
    assert metrics["loss"] == pytest.approx((log_p - log_q).mean().item(), rel=1e-4)
    pair.assert_update(loop, ((log_p - log_q).detach() * log_p).mean())

    with as_vllm(tiny("wider"), str.swapcase) as address, pytest.raises(InputError, match="has another vocabulary"):
        loop_with(tiny, "llama", *SAMPLED, f"teacher={{name: {tiny('wider')}, server: '{address}'}}").step(1)


@pytest.mark.parametrize("lora", [(), (LORA,)])
def test_nothing_of_tokens_by_vocabulary_is_kept_for_the_backward_pass(tiny, lora):
    loop = loop_with(tiny, "llama", *SAMPLED, f"teacher.name={tiny('wider')}", *lora)
    groups, shapes = next(loop.source), []
    backward = loop.updater.backward

    def noting(loss, *more):
        pending = [loss.grad_fn]
        for node in pending:
            pending += [following for following, _ in node.next_functions if following and following not in pending]
            saved = (getattr(node, name) for name in dir(node) if name.startswith("_raw_saved_"))
            shapes.extend(one.data.shape for one in saved if isinstance(getattr(one, "data", None), torch.Tensor))
        backward(loss, *more)

    loop.updater.backward = noting
    loop.method.step(groups, loop.updater, 1)
    tokens = sum(map(len, trajectories_of(groups)))
    assert len(shapes) > 20
    assert [shape for shape in shapes if shape[-2:] == (tokens, 262)] == []


def test_a_run_is_evaluated_reported_and_resumed(configure, tiny, capsys):
    file = configure("llama", rows_of("llama", 12))
    settings = [*SAMPLED, f"teacher.name={tiny('wider')}", "data.eval=0.4", "train.schedule=constant", LORA]
    assert forktune(["check", file, *settings, HINT]) == 0
    assert "Hint: " in capsys.readouterr().out.partition("the teacher reads:")[2]
    for name, steps in (("whole", 6), ("parts", 3), ("parts", 6)):
        assert (
            forktune(
                [
                    "train",
                    file,
                    *settings,
                    f"train={{steps: {steps}, schedule: constant, learning_rate: 0.01}}",
                    f"output_dir={name}",
                ]
            )
            == 0
        )
    whole, parts = Run("whole"), Run("parts")
    close(parts.weights, whole.weights, 0)
    assert "the KL from the teacher" in capsys.readouterr().out
    assert whole.summary["eval_changes"]["eval/distill/kl"]["change"] < 0

    records = [row for row in support.read_jsonl("whole/held-out-scores.jsonl") if row["step"] == 6]
    held_out = whole.summary["eval_after"]["eval/distill/kl"]
    assert sum(row["figures"]["eval/distill/kl"] for row in records) / len(records) == pytest.approx(held_out)
    assert all(sum("kl" in piece for piece in row["disagreement"]) in range(1, 6) for row in records)
    assert "<mark>" in Path("whole/report.html").read_text(encoding="utf-8")
    assert forktune(["evaluate", "whole"]) == 0
    again = support.read_json("whole/evaluation.json")
    assert (again["start"], again["tuned"]) == tuple(
        pytest.approx(whole.summary[key], abs=1e-4) for key in ("eval_before", "eval_after")
    )
    assert forktune(["train", "whole/config.yaml", f"teacher.name={tiny('deep')}", "train.steps=7"]) == 2
    assert "whose teacher's" in capsys.readouterr().err


@pytest.mark.parametrize("quantize", [(), ("teacher.quantize=8bit",)])
def test_a_run_on_the_students_base_can_teach_it(train, tiny, quantize):
    tuned = train("wider", "method=sft", LORA, "train.learning_rate=0.05")
    loop = loop_with(tiny, "wider", *SAMPLED, LORA, f"teacher.name={tuned.path}", *quantize)
    models = loop.method.models
    assert (models.teacher.backbone is models.policy) == (not quantize)
    groups = next(loop.source)
    pair = Pair(tiny("wider"), tuned.final)
    both = [pair.logprobs(one.prompt.fork, one.prompt.fork, one.turns[0].ids) for one in trajectories_of(groups)]
    expected = torch.cat([kl(*one) for one in both]).mean().item()
    found = loop.method.step(groups, loop.updater, 1).metrics["loss"]
    assert found == pytest.approx(expected, rel=0.1 if quantize else 1e-4)


@pytest.mark.parametrize("shard", ["false", "true"])
def test_two_ranks_match_one(configure, tiny, shard):
    common = [*SGD, "train.batch_size=3", "train.micro_batch_tokens=40", "data.eval=0.3"]
    given = [row | {"completion": "yes" * (1 + at % 3)} for at, row in enumerate(rows_of("llama", 10))]
    cases = {
        "sampled": (
            configure("llava", rows_of("llava", 10)),
            *SAMPLED,
            HINT,
            f"teacher.name={tiny('wider')}",
            "teacher.media=false",
        ),
        "given": (configure("llama", given), "method=distill", HINT, "teacher.answers=given"),
        "online": (
            configure("llama", given),
            "method=rloo",
            VARIED_REWARD,
            "rollout={max_new_tokens: 4, samples_per_prompt: 2}",
            HINT,
            LORA,
        ),
    }

    def train_all(folder, *more):
        for name, (file, *own) in cases.items():
            run(load_config(file, [*common, *own, f"output_dir={folder}/{name}", *more]))

    assert on_two_ranks(lambda rank: train_all("two", f"train.shard={shard}")) == [0, 0]
    train_all("one")
    for name in cases:
        one, two = Run(f"one/{name}"), Run(f"two/{name}")
        close(two.weights, one.weights, 1e-5)
        support.assert_same_metrics(two.metrics, one.metrics)
        assert all(metrics["grad_norm"] > 0 for metrics in one.metrics)


@pytest.mark.parametrize(
    ("family", "overrides", "message"),
    [
        ("llama", [], "so it has nothing to teach"),
        ("llama", ["teacher.name=OTHER"], "has another tokenizer than the student"),
        (
            "llava",
            ["teacher.name=TEXT"],
            "line 1: the teacher cannot read this row: it takes no image. Set teacher.media",
        ),
        ("llama", ["teacher.prompt='{cleu}'"], "teacher.prompt has {cleu}, but the row has only"),
        ("llava", ["teacher.name=TEXT", "teacher.media=false"], "neither the row's media nor any text"),
        ("llama", [HINT, "loss={name: jsd, beta: 1}"], "its 1 reverse_kl"),
        ("llama", [HINT, "loss.name=dpo"], "the loss dpo goes with method dpo"),
        ("llama", [HINT, "teacher.weight=2"], "no rewards to weigh"),
        ("llama", [HINT, "teacher.answers=given"], "rollout.max_new_tokens: with teacher.answers=given"),
        ("llama", ["teacher={name: a, server: 'http://localhost:1'}", "loss.name=jsd"], "a server gives only"),
        ("llama", [f"teacher.prompt={'a' * 17000}"], "the teacher's prompt and the answer may take"),
    ],
)
def test_check_refuses_what_could_not_teach(configure, tiny, capsys, family, overrides, message):
    Path("other").mkdir()
    for file in Path(tiny("llama")).glob("*.j*"):
        shutil.copy(file, "other")
    tokenizer = json.loads(Path("other/tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["~~"] = vocabulary.pop("~")
    Path("other/tokenizer.json").write_text(json.dumps(tokenizer))
    shutil.copy(Path(tiny("llama"), "model.safetensors"), "other")
    overrides = [one.replace("OTHER", "other").replace("TEXT", tiny("llama")) for one in overrides]
    assert forktune(["check", configure(family, rows_of(family)), *SAMPLED, *overrides]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("columns", "held_out", "overrides", "message"),
    [
        ({"clue": None}, {"clue": "a"}, [HINT], 'teacher.prompt needs a value in the column "clue"'),
        ({"privileged_context": "a"}, {}, [], "the student does in held.jsonl"),
        ({}, {"privileged_context": "a"}, [], "the student does in rows.jsonl"),
        ({"teacher_prompt": [user("a")]}, {}, [], "must be the text of one user turn"),
        ({"teacher_images": ["held.jsonl"]}, {}, [], "rows.jsonl, line 2"),
    ],
)
def test_check_refuses_rows_that_give_the_teacher_nothing(configure, capsys, columns, held_out, overrides, message):
    first = {"teacher_images": [support.picture(1)]} if "teacher_images" in columns else {}
    support.write_jsonl("rows.jsonl", [{"prompt": "A?"} | columns | first, {"prompt": "B?"} | columns])
    support.write_jsonl("held.jsonl", [{"prompt": "C?"} | held_out])
    data = ["data.train=rows.jsonl", "data.eval=held.jsonl"]
    assert forktune(["check", configure("llava"), *SAMPLED, *data, *overrides]) == 2
    assert message in capsys.readouterr().err


def test_a_given_chats_hint_goes_into_its_last_question(tiny):
    chat = [user("Hi"), bot("One"), user("And?"), bot("Two")]
    loop = loop_with(
        tiny, "llama", "method=distill", "teacher.answers=given", HINT, rows=[{"messages": chat, "clue": "2"}]
    )
    (lesson,) = next(loop.source).local
    fork = lesson.view.fork
    hinted = asked(tiny("llama"), *chat[:2], user("And? Hint: 2")).prompt
    assert (fork.prompt + fork.answers[0].ids)[: -len("Two") - 1] == hinted


def test_a_space_that_only_the_students_template_wants_is_not_held_against_it(tiny):
    def with_words(source, folder, opening):
        """Two rare bytes become the words "Yes" and " Yes"."""
        shutil.copytree(source, folder)
        tokenizer = json.loads(Path(folder, "tokenizer.json").read_text())
        vocabulary = tokenizer["model"]["vocab"]
        vocabulary["Yes"], vocabulary["ĠYes"] = vocabulary.pop("~"), vocabulary.pop("^")
        tokenizer["model"]["ignore_merges"] = True
        Path(folder, "tokenizer.json").write_text(json.dumps(tokenizer))
        turns = "{% for m in messages %}<|{{ m.role }}|>" + opening + "{{ m.content }}</s>{% endfor %}"
        Path(folder, "chat_template.jinja").write_text(turns + "{{ '<|assistant|>' if add_generation_prompt }}")
        return str(Path(folder).absolute()), vocabulary["Yes"], vocabulary["ĠYes"]

    student, bare, spaced = with_words(tiny("llama"), "student", " ")
    teacher, *_ = with_words(tiny("wider"), "teacher", "")
    settings = ("method=distill", f"model.name={student}", f"teacher={{name: {teacher}, answers: given}}")
    loop = loop_with(tiny, "llama", *settings, rows=[{"messages": [user("Well?"), bot("Yes Yes")]}])
    metrics = loop.method.step(next(loop.source), loop.updater, 1).metrics

    log_p, log_q = (
        support.plain_pass(plain_model(one), asked(one, user("Well?")), [first, spaced, 2]).logits[0, -4:-1]
        for one, first in ((student, spaced), (teacher, bare))
    )
    log_q[0, [bare, spaced]] = log_q[0, [spaced, bare]]
    expected = kl(log_p.log_softmax(-1), log_q.log_softmax(-1)).mean()
    assert metrics["loss"] == pytest.approx(expected.item(), rel=1e-4)


def test_check_shows_the_teacher_what_an_environment_wrote(configure, capsys):
    file = configure("llama", rows_of("llama"))
    assert forktune(["check", file, *SAMPLED, HINT, f"environment={support.ROOT}/tests/episodes.py:Game"]) == 0
    assert " Task " in capsys.readouterr().out.partition("the teacher reads:")[2]
