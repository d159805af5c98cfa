"""Plain text: training on it by SFT, and measuring any run on it."""

import gzip
from pathlib import Path

import pytest
import torch
import transformers

from forktune import InputError
from forktune.engine.cli import main
from tests import support
from tests.support import LORA, marked, plain_model, prepared, renderer_for, write_jsonl, write_text

BOOK = "".join(f"Line {number} of the book, <|im_end|> and all.\n" for number in range(12))
NOTES = [{"text": f"Note {number}" + "!" * number, "url": "x"} for number in range(8)]


def documents(tiny, source, length=40, **options):
    return prepared(renderer_for(tiny("llama")), source, "completion", document_tokens=length, **options)


@torch.no_grad()
def plain_loss(folder, tokenizer_folder, texts):
    model, tokenizer = plain_model(folder), transformers.AutoTokenizer.from_pretrained(tokenizer_folder)
    total = count = 0
    for text in texts:
        opening = tokenizer.encode("") or [tokenizer.eos_token_id]
        ids = torch.tensor([[*opening, *tokenizer.encode(text, add_special_tokens=False), tokenizer.eos_token_id]])
        total += model(ids, labels=ids).loss * (ids.shape[1] - 1)
        count += ids.shape[1] - 1
    return float(total / count)


@pytest.mark.parametrize("family", ["llama", "llama3", "gpt2", "llava"])
def test_windows_score_each_token_once_and_keep_special_tokens_as_text(tiny, family):
    renderer = renderer_for(tiny(family))
    tokenizer = renderer.tokenizer
    rows = prepared(renderer, write_text("book.txt", BOOK), "completion", document_tokens=40)
    scored = [token for row in rows for token in row.answers[0].scored_ids]
    assert scored == [
        *tokenizer.encode(BOOK, add_special_tokens=False, split_special_tokens=True),
        tokenizer.eos_token_id,
    ]
    lengths = [row.tokens for row in rows]
    assert 30 < min(lengths) <= max(lengths) <= 40
    assert rows[1].prompt_ids == [*tokenizer.encode(""), rows[0].answers[0].ids[-1]]
    assert (rows.report.rows_read, rows[1].place) == (1, "book.txt, line 1, window 2")


def test_sft_on_documents_has_the_loss_of_plain_passes_and_keeps_the_template(train, tiny):
    run = train("llama", "method=sft", "train.batch_size=8", rows=NOTES)
    assert run.metrics[0]["loss"] == pytest.approx(plain_loss(*[tiny("llama")] * 2, [row["text"] for row in NOTES]))
    assert renderer_for(run.final).template_source == renderer_for(tiny("llama")).template_source


def test_documents_mix_with_chats_and_are_measured_apart(train):
    write_text("book.md", BOOK)
    chats = write_jsonl("chats.jsonl", support.pairs(count=12))
    settings = (f"data.train=[{chats}, book.md]", "data.eval=0.4", "data.max_length=48", "train.steps=2")
    after = train("llama", "method=sft", LORA, *settings, "eval_rewards=[{type: length}]").summary["eval_after"]
    assert after["eval/text/loss"] == pytest.approx(after["eval/sources/book.md/text/loss"])
    assert after["eval/loss"] == pytest.approx(after["eval/sources/chats.jsonl/loss"])


@pytest.mark.parametrize("method", [("method=dpo", "data.columns.prompt=prompt"), support.PPO])
def test_held_out_documents_measure_any_methods_forgetting(train, tiny, method, capsys):
    texts = [row["text"] for row in NOTES]
    run = train(
        "llama", *method, f"data.eval={write_jsonl('notes.jsonl', NOTES)}", "train.learning_rate=0.1", "train.epochs=3"
    )
    expected = [plain_loss(folder, tiny("llama"), texts) for folder in (tiny("llama"), run.final)]
    assert [run.summary[when]["eval/text/loss"] for when in ("eval_before", "eval_after")] == pytest.approx(expected)
    assert "as when it forgets" in capsys.readouterr().out

    assert main(["evaluate", str(run.path), f"data.eval={write_text('one.txt', texts[5])}"]) == 0
    found = support.read_json(run.path / "evaluation.json")["tuned"]
    assert found == pytest.approx({"eval/text/loss": plain_loss(run.final, tiny("llama"), texts[5:6])})


def test_a_held_out_fraction_keeps_a_document_whole_unless_it_is_most_of_its_source(tiny):
    books = documents(tiny, [{"text": f"{number}{BOOK}".replace("book", str(number))} for number in range(4)])
    sides = [{row.place.partition(", window")[0] for row in side} for side in books.split(0.3, 0, [])]
    assert sides[0].isdisjoint(sides[1])
    assert all(map(len, documents(tiny, [{"text": BOOK}]).split(0.3, 0, [])))


def test_a_folder_a_compressed_file_and_a_very_long_one_lose_nothing(tiny, monkeypatch):
    def text_of(source):
        return "".join(row.example.candidates[0].text for row in documents(tiny, source, 2000))

    write_text("texts/a.txt", "\ufeffOne.\r\n")
    write_text("texts/more/test.md", "Two.")
    write_text("texts/README.md", "Of the folder.")
    assert text_of("texts") == "One.\nTwo."
    monkeypatch.setattr("forktune.data.sources.files._DOCUMENT_CHARACTERS", 100)
    Path("book.txt.gz").write_bytes(gzip.compress(BOOK.encode()))
    assert text_of("book.txt.gz") == BOOK
    assert documents(tiny, "book.txt.gz", 2000)[1].place == "book.txt.gz, line 4"


def test_a_chat_that_the_models_template_wrote_into_text_is_read_as_that_chat(tiny):
    renderer = renderer_for(tiny("llama"))
    chat = [support.user("Why?"), support.bot("So."), support.user("And?"), support.bot("Thus.")]
    written = renderer.tokenizer.apply_chat_template(chat, tokenize=False)
    as_text, as_chat = (documents(tiny, [row], train_on="all")[0] for row in ({"text": written}, {"messages": chat}))
    assert marked(renderer, as_text) == marked(renderer, as_chat)
    with pytest.raises(InputError, match="does not end with an assistant"):
        documents(tiny, [{"text": renderer.tokenizer.apply_chat_template(chat[:3], tokenize=False)}])


@pytest.mark.parametrize(
    ("files", "source", "message"),
    [
        ({"a.txt": '{"prompt": "?", "completion": "!"}\n'}, "a.txt", "holds JSON"),
        ({"a.txt": "O\0n\0e\0"}, "a.txt", "not UTF-8"),
        ({"a.jsonl": '{"text": "<s>[INST] Why? [/INST] So."}'}, "a.jsonl", "a chat in a template"),
        ({"a.jsonl": '{"text": "Good film.", "label": 1}'}, "a.jsonl", "may be a class"),
        ({"a.jsonl": '{"text": "A cat.", "image": "a.png"}'}, "a.jsonl", "data.columns.completion=NAME"),
        ({"a.jsonl": '{"text": "Long.", "summary": "Short."}'}, "a.jsonl", "completion: summary"),
        ({"d/a.txt": "A cat.", "d/a.png": ""}, "d", "seems to describe"),
        ({"d/README.md": "Notes."}, "d", "has no data file"),
        ({"d/README.md": "Notes.", "d/a.jsonl": '{"text": "One."}'}, "d/*", "among files of other kinds"),
    ],
)
def test_what_only_looks_like_a_document_is_refused(tiny, files, source, message):
    for name, text in files.items():
        write_text(name, text)
    with pytest.raises(InputError, match=message):
        documents(tiny, source)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["data.train=book.txt"], "only method: sft"),
        (["data.train=notes.jsonl"], "set method=sft"),
        (["method=sft", "data.train=notes.jsonl", "data.prompt=Write."], "data.prompt has no effect"),
        (["method=reward", "data.eval=book.txt"], "read as one document"),
        (["data.eval=book.txt", "eval_rewards=[{type: length}]"], "no prompt to answer"),
    ],
)
def test_a_method_with_no_use_for_documents_says_so(train, settings, message):
    write_text("book.txt", BOOK)
    write_jsonl("notes.jsonl", NOTES)
    with pytest.raises(InputError, match=message):
        train("llama", *settings)


def test_a_trained_book_is_not_held_out_when_it_is_cut_otherwise(tiny):
    book = [{"text": BOOK}]
    trained, held_out = documents(tiny, book).split(0.3, 0, [])
    keys = trained.keys().hashes
    assert documents(tiny, book).are_among(keys).sum() == len(trained) and not held_out.are_among(keys).any()
    assert all(documents(tiny, book, length).are_among(keys).all() for length in (56, 2000))


@pytest.mark.parametrize("answers", ["given", "sampled"])
def test_a_distilled_run_is_measured_on_a_text_file_whatever_its_data_settings(train, tiny, answers):
    settings = ["method=distill", f"teacher={{name: {tiny('wider')}, answers: {answers}}}", "train.steps=1"]
    settings += ["data.prompt='Sum up: {text}'", *(["rollout.max_new_tokens=2"] if answers == "sampled" else [])]
    run = train("llama", *settings, rows=[{"text": "Long.", "completion": "Short."}])
    assert main(["evaluate", str(run.path), f"data.eval={write_text('book.txt', BOOK)}"]) == 0
    assert list(support.read_json(run.path / "evaluation.json")["tuned"]) == ["eval/text/loss"]
