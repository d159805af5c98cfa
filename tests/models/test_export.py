"""What final/ and an export hold beside the weights: stop tokens, a classifier's head, and the base's own files."""

import http.server
import io
import json
import os
import shutil
import threading
from pathlib import Path

import pytest
import sentencepiece
import torch
import transformers
from safetensors.torch import load_file

from forktune.engine import export
from forktune.models.files.locate import ModelLocation
from forktune.models.io import original_files
from tests import support
from tests.support import LORA, bot, close, pairs, plain_model, user

CHATML = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|system|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def exported(run, *options):
    export.main([str(run.path), f"{run.path}-export", *options])
    return Path(f"{run.path}-export")


@pytest.mark.parametrize("settings", [[LORA], []], ids=["lora", "whole"])
def test_final_stops_where_a_new_template_ends_its_turns(train, settings, capsys):
    run = train("llama", *settings, f"model.chat_template={support.write_text('new.jinja', CHATML)}")
    for folder in (run.final, exported(run)):
        assert transformers.GenerationConfig.from_pretrained(folder).eos_token_id == [2, 3]
    assert ("peft reads only the base's generation config" in capsys.readouterr().err) == bool(settings)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", []),
        ("llama3", [LORA]),  # tied, and its template writes a line break after the turn
        ("qwen3_moe", [LORA]),
        ("gemma3", [LORA]),
        ("pads_with_end", []),
    ],
)
def test_a_reward_export_scores_as_we_do_in_a_sequence_classifier(train, family, settings):
    rows = support.held_out()
    run = train(family, "method=reward", *settings, f"data.eval={support.write_jsonl('held.jsonl', rows)}")
    folder = exported(run)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    classifier, info = transformers.AutoModelForSequenceClassification.from_pretrained(folder, output_loading_info=True)
    assert not info["missing_keys"]

    for side in ("chosen", "rejected"):
        chats = [[user(row["prompt"]), bot(row[side])] for row in rows]
        inputs = tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt")
        if family == "gemma3":  # its processor, not its template, adds the first token
            inputs = tokenizer(tokenizer.apply_chat_template(chats, tokenize=False), padding=True, return_tensors="pt")
        with torch.no_grad():
            scores = classifier(**inputs).logits[:, 0]
        assert scores.std() > 1e-3
        close(float(scores.mean()), run.summary["eval_after"][f"eval/rewards/{side}"])

    # The other way to use it: the language model, and the head's own file.
    head = load_file(folder / "reward_head.safetensors")["weight"][0]
    ids = inputs["input_ids"][:1, inputs["attention_mask"][0].bool()]
    close(plain_model(folder)(ids, output_hidden_states=True).hidden_states[-1][0, -1] @ head, scores[0])
    prompt = chats[0][:1]
    original = transformers.AutoTokenizer.from_pretrained(run.final)
    assert tokenizer.apply_chat_template(prompt, add_generation_prompt=True) == original.apply_chat_template(
        prompt, add_generation_prompt=True
    )


def test_a_reward_export_without_a_template_or_a_spare_token_takes_one_text_at_a_time(train):
    row = support.held_out(count=1)
    run = train("gpt2", "method=reward", f"data.eval={support.write_jsonl('held.jsonl', row)}")
    folder = exported(run)
    inputs = transformers.AutoTokenizer.from_pretrained(folder)("Say 8!!!yes 8yy</s>", return_tensors="pt")
    score = transformers.AutoModelForSequenceClassification.from_pretrained(folder)(**inputs).logits.item()
    close(score, run.summary["eval_after"]["eval/rewards/chosen"])


def test_a_reward_export_serves_as_a_reward_like_its_run(train):
    run = train("llama3", "method=reward", LORA)
    online = (*support.GRPO, "train.steps=1")
    by_run, by_export = (
        train("llama3", *online, f"rewards=[{{type: classifier, name: '{name}'}}]").metrics[0]["reward/mean"]
        for name in (run.path, exported(run))
    )
    close(by_export, by_run)


def test_a_family_without_a_classifier_exports_its_head_as_a_file(train):
    folder = exported(train("llava", "method=reward", LORA))
    assert (folder / "reward_head.safetensors").exists()
    assert "SequenceClassification" not in (folder / "README.md").read_text()


@pytest.fixture
def published(tiny):
    """A model with its files as transformers 4 wrote them."""
    folder = Path(shutil.copytree(tiny("llama"), "published")).absolute()
    config = json.loads((folder / "config.json").read_text())
    del config["rope_parameters"], config["dtype"]
    (folder / "config.json").write_text(json.dumps(config | {"rope_theta": 500.0, "torch_dtype": "bfloat16"}))
    template = (folder / "chat_template.jinja").read_text()
    (folder / "chat_template.jinja").unlink()
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    settings = special | {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "special_tokens_map.json").write_text(json.dumps(special))
    return folder


@pytest.mark.parametrize("stages", [[[LORA]], [[]], [[], [LORA]], [[LORA], []]], ids=str)
def test_an_export_has_the_published_files_through_any_chain_of_runs(train, published, stages):
    start = published
    for settings in stages:
        run = train("llama", f"model.name={start}", *settings)
        start = run.path
    folder = exported(run)
    for name in ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"):
        assert (folder / name).read_bytes() == (published / name).read_bytes()
    expected = json.loads((published / "config.json").read_text()) | {"torch_dtype": "float32", "dtype": "float32"}
    assert json.loads((folder / "config.json").read_text()) == expected
    assert "the base model's own" in (folder / "README.md").read_text()


def test_what_a_run_changed_is_not_put_back(train, published):
    template = support.write_text("new.jinja", CHATML)
    folder = exported(train("llama", f"model.name={published}", f"model.chat_template={template}"))
    assert "chat_template" not in json.loads((folder / "tokenizer_config.json").read_text())
    assert transformers.AutoTokenizer.from_pretrained(folder).chat_template == CHATML

    folder = exported(train("llava", LORA, "model.processor={do_normalize: false}"))
    assert transformers.AutoProcessor.from_pretrained(folder).image_processor.do_normalize is False
    assert "needs transformers 5 or later, which wrote the files of its processor" in (folder / "README.md").read_text()


def test_a_full_run_exports_after_its_base_is_gone(train, published):
    run = train("llama", f"model.name={published}")
    shutil.rmtree(published)
    folder = exported(run)
    assert transformers.AutoConfig.from_pretrained(folder).rope_parameters["rope_theta"] == 500
    assert "needs transformers 5 or later" in (folder / "README.md").read_text()


def test_a_checkpoint_with_only_a_sentencepiece_model_trains(train, tiny):
    plain_model(tiny("llama")).save_pretrained("old")
    pieces = io.BytesIO()
    texts = [text for row in pairs() for text in row.values()]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts), model_writer=pieces, model_type="bpe", vocab_size=40, minloglevel=2
    )
    Path("old/tokenizer.model").write_bytes(pieces.getvalue())
    support.write_text("old/tokenizer_config.json", '{"tokenizer_class": "LlamaTokenizer"}')
    run = train("llama", "model.name=./old")
    theirs = sentencepiece.SentencePieceProcessor(model_proto=pieces.getvalue()).encode("Say 1!")
    assert support.forks_of(run.final, pairs())[1].prompt == theirs
    assert (exported(run) / "tokenizer.model").read_bytes() == pieces.getvalue()


def test_a_gated_model_says_how_to_get_access(configure):
    class Gate(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(401)
            self.send_header("X-Error-Code", "GatedRepo")
            self.send_header("Content-Length", "0")
            self.end_headers()

        do_HEAD = do_GET

    with http.server.HTTPServer(("127.0.0.1", 0), Gate) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(Path("hf").absolute())}
        done = support.command("forktune", "check", configure("llama"), "model.name=makers/model", env=environment)
        hub.shutdown()
    assert done.returncode == 2
    assert "https://huggingface.co/makers/model" in done.stderr and "hf auth login" in done.stderr


@pytest.mark.parametrize("change", [{"vocab_size": 120}, {"num_labels": 1}], ids=str)
def test_a_restored_config_reads_as_the_exported_one(change):
    published = {"model_type": "llama", "vocab_size": 100, "num_labels": 2}
    support.write_text("original/config.json", json.dumps(published))
    transformers.AutoConfig.from_pretrained("original", **change).save_pretrained("out")
    original_files._restore_config(*(ModelLocation(name, None, None, False) for name in ("original", "out")))
    config = transformers.AutoConfig.from_pretrained("out")
    assert {name: getattr(config, name) for name in change} == change


def test_a_flat_config_stays_flat():
    support.write_text("original/config.json", json.dumps({"model_type": "qwen2_5_vl", "vocab_size": 100}))
    config = transformers.AutoConfig.from_pretrained("original")
    config.text_config.vocab_size = 120
    config.save_pretrained("out")
    assert original_files._restore_config(*(ModelLocation(name, None, None, False) for name in ("original", "out")))
    assert support.read_json(Path("out/config.json")) == {"model_type": "qwen2_5_vl", "vocab_size": 120}
