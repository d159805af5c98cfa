"""`chat`, and the other commands on a plain model."""

import io
from pathlib import Path

import pytest
import torch
import transformers

from forktune.engine.cli import main as forktune
from forktune.engine.commands import chatting
from forktune.models.sampling import static_batching
from tests import episodes, support
from tests.support import LORA, bot, pairs, plain_model, user, write_jsonl

SHORT = ("--max-new-tokens", "4")


@pytest.fixture
def chat(monkeypatch, capsys):
    """Return a function that pipes lines in. It gives the status, the output, and the prompts that were answered."""

    def piped(lines, *arguments):
        monkeypatch.setattr("sys.stdin", io.StringIO("".join(f"{line}\n" for line in lines)))
        capsys.readouterr()
        with support.counted(static_batching, "draw") as drawn:
            status = forktune(["chat", *map(str, arguments)])
        requests = dict.fromkeys(call.args[0][0].request for call in drawn.call_args_list)
        return status, capsys.readouterr(), [request.prompt for request in requests]

    return piped


def test_it_answers_as_transformers_does_with_the_history_and_the_runs_system_prompt(chat, train):
    run = train("llama", LORA, "data.system=Be brief.")
    status, printed, prompts = chat(["Why?", "", "/etc is?", "/clear", "How?", "/exit", "No."], run.path, *SHORT)
    model, tokenizer = plain_model(run.final), transformers.AutoTokenizer.from_pretrained(run.final)
    system = {"role": "system", "content": "Be brief."}
    history, answers = [system], []
    for text, prompt in zip(["Why?", "/etc is?", "How?"], prompts, strict=True):
        history = [*([system] if text == "How?" else history), user(text)]
        ids = tokenizer.apply_chat_template(history, add_generation_prompt=True)["input_ids"]
        assert prompt.prompt == ids
        written = model.generate(input_ids=torch.tensor([ids]), max_new_tokens=4, do_sample=False)[0, len(ids) :]
        answers.append(tokenizer.decode(written, skip_special_tokens=True))
        history.append(bot(answers[-1]))
    assert (status, printed.out) == (0, "".join(f"{chatting.printable(answer)}\n" for answer in answers))


def test_an_answer_is_printed_as_it_is_written_and_a_split_character_whole(chat, tiny, monkeypatch):
    pieces = []
    monkeypatch.setattr(chatting, "print", lambda text, **_: pieces.append(text), raising=False)
    with episodes.speaking(support.renderer_for(tiny("llama")), lambda *_: "aé\x1b"):
        chat(["Why?"], tiny("llama"))
    assert [*filter(None, pieces)] == ["a", "é", "\\x1b"]


@pytest.mark.parametrize(
    ("family", "command"), [("llava", "/image"), ("qwen2_audio", "/audio"), ("paligemma", "/image")]
)
def test_media_go_with_the_next_line(chat, tiny, family, command):
    row = pairs(family, 1)[0]
    (file,), (fork,) = row.get("images", row.get("audios")), support.forks_of(tiny(family), [row])
    status, printed, (prompt,) = chat([f"{command} '{file}'", row["prompt"]], tiny(family), *SHORT)
    assert (status, prompt.prompt) == (0, fork.prompt)
    support.close(prompt.media, fork.media)
    assert printed.out == chatting.printable(support.likeliest_text(tiny(family), fork, 4)) + "\n"


def test_a_tool_is_called_and_its_result_stays_in_the_history(chat, tiny):
    renderer = support.renderer_for(tiny("llama"))
    tool = ("--tool", f"{support.ROOT}/tests/episodes.py:add")
    with episodes.speaking(renderer, lambda turn, _: [episodes.calling("add", '{"a": 20, "b": 22}'), "Done."][turn]):
        status, printed, prompts = chat(["Add.", "Again."], tiny("llama"), episodes.WITH_TOOLS, *tool)
    assert (status, printed.out.splitlines()[1:3]) == (0, ["tool: 42", "Done."])
    assert all(text in renderer.text(prompts[2].prompt) for text in ("Add two numbers.", "42", "Done.", "Again."))


def test_a_piped_mistake_stops_the_chat_and_a_typed_one_does_not(chat, tiny, monkeypatch):
    lines = ["/image missing.png", "Why?"]
    status, printed, prompts = chat(lines, tiny("llava"), *SHORT)
    assert (status, prompts) == (2, []) and "line 1: image" in printed.err
    monkeypatch.setattr("sys.stdin.isatty", lambda: True)
    monkeypatch.setattr(chatting, "_typed_lines", lambda: lines)
    with support.counted(chatting.Chat, "answer") as answered:
        assert forktune(["chat", tiny("llava"), *SHORT]) == 0 and answered.call_count == 1


def test_generate_evaluate_and_a_greedy_sample_take_a_plain_model(tiny, configure):
    model, rows = tiny("llama"), pairs(count=3)
    data, forks = write_jsonl("rows.jsonl", rows), support.forks_of(model, rows)
    likeliest = [support.likeliest_text(model, fork, 4) for fork in forks]
    assert forktune(["generate", model, "--data", data, *SHORT]) == 0
    assert [record["answer"] for record in support.read_jsonl("generations.jsonl")] == likeliest

    scored = ["eval_rewards=[{type: length}]", "train.eval_max_new_tokens=4"]
    assert forktune(["evaluate", model, f"data.eval={data}", *scored]) == 0
    assert [record["response"] for record in support.read_jsonl("evaluation.jsonl")] == likeliest
    chosen = support.summed_logprobs(model, forks)[:, 0].sum() / sum(len(fork.answers[0]) for fork in forks)
    assert support.read_json("evaluation.json")["metrics"]["eval/loss"] == pytest.approx(-float(chosen))
    assert forktune(["evaluate", model]) == forktune(["evaluate", model, f"data.eval={data}", "loss.beta=1"]) == 2

    sample = ["sample", configure(rows=rows), "greedy.jsonl", "rollout.max_new_tokens=4", "--greedy", "--include-cut"]
    assert forktune([*sample, "rollout.temperature=2"]) == 2 and not Path("greedy.jsonl").exists()
    assert forktune(sample) == 0
    assert [row["completion"] for row in support.read_jsonl("greedy.jsonl")] == [*filter(str.strip, likeliest)]
