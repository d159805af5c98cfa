"""Whisper against transformers' own passes, `generate` and speech pipeline."""

import shutil
from pathlib import Path

import datasets
import pytest
import soundfile
import torch
import transformers
from transformers.models.whisper.modeling_whisper import WhisperEncoder

import forktune
from forktune.data.errors import InputError
from forktune.engine import check, export, generate
from forktune.models.options import Trainable
from tests import support
from tests.models.test_scoring import assert_same_gradients, policy_for
from tests.support import LORA, close, plain_model, prepared, renderer_for

START = "<|startoftranscript|><|{}|><|transcribe|><|notimestamps|>"


def pairs(count=4, first=0):
    numbers = range(first, first + count)
    answers = [{"chosen": "yes" + "!" * n, "rejected": "no" * (1 + n % 3)} for n in numbers]
    return [
        {"audio": support.clip(n, 0.3 + n / 10), "language": "en"} | own
        for n, own in zip(numbers, answers, strict=True)
    ]


def samples_of(row):
    return soundfile.read(row["audio"], dtype="float32")[0]


def plain_logprobs(model, folder, row, text):
    processor = transformers.WhisperProcessor.from_pretrained(folder)
    features = processor(samples_of(row), sampling_rate=16_000, return_tensors="pt").input_features
    ids = processor.tokenizer.encode(f"{START.format('en')} {text}<|endoftext|>", add_special_tokens=False)
    logits = model(input_features=features, decoder_input_ids=torch.tensor([ids])).logits[0, 3:-1]
    return logits.log_softmax(-1)[range(len(logits)), ids[4:]]


@pytest.mark.parametrize("recompute", [False, True])
def test_log_probs_and_gradients_are_those_of_plain_passes_with_each_clip_encoded_once(tiny, recompute, failed_checks):
    folder, rows = tiny("whisper"), pairs()
    plain = plain_model(folder).requires_grad_()
    expected = torch.cat(
        [plain_logprobs(plain, folder, row, row[side]) for row in rows for side in ("chosen", "rejected")]
    )
    weights = torch.linspace(-1, 1, len(expected))
    (expected @ weights).backward()

    forks = support.forks_of(folder, rows)
    trainable = Trainable(language_model=True, towers=True)
    policy = policy_for(folder, forks[0], "auto", trainable, rolls_out=True, gradient_checkpointing=recompute)
    keys_of = []
    projection = policy.scorer.model.get_decoder().layers[0].encoder_attn.k_proj
    with (
        support.counted(WhisperEncoder, "forward") as encoder,
        projection.register_forward_pre_hook(lambda _, inputs: keys_of.append(len(inputs[0]))),
    ):
        scores = policy.score(forks)
    assert [len(call.args[1]) for call in encoder.call_args_list] == [sum(keys_of)] == [4]
    close(scores.logprobs[scores.mask], expected)
    (scores.logprobs[scores.mask] @ weights).backward()
    assert_same_gradients(policy, plain)
    assert failed_checks == []


def test_the_scorer_takes_whisper_and_leaves_its_own_passes_alone(tiny):
    folder, rows = tiny("whisper"), pairs(2)
    model = plain_model(folder)
    found = forktune.Scorer(model, transformers.AutoProcessor.from_pretrained(folder))(rows)
    expected = [
        [plain_logprobs(model, folder, row, row[side]).sum() for side in ("chosen", "rejected")] for row in rows
    ]
    close(found, torch.tensor(expected))


def test_a_row_needs_no_prompt_and_is_written_as_whisper_writes(tiny):
    renderer, audio = renderer_for(tiny("whisper"), 64), support.clip(0)
    rows = [
        {"audio": audio, "sentence": " Ja. ", "locale": "de-AT"},
        {"audio": audio, "transcription": "好", "language": "Mandarin Chinese"},
        {"audio_filepath": audio, "text": "", "lang": "en"},
    ]
    assert [support.marked(renderer, row) for row in prepared(renderer, rows, "completion")] == [
        [START.format("de") + "⟦ Ja.<|endoftext|>⟧"],
        [START.format("zh") + "⟦好<|endoftext|>⟧"],
        [START.format("en") + "⟦<|endoftext|>⟧"],
    ]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"language": None}, r"Set model\.processor\.language"),
        ({"language": "Klingon"}, 'no language "Klingon"'),
        ({"prompt": "Transcribe."}, r"reads no prompt.*data\.ignore=\[prompt\]"),
        ({"chosen": "<|0.00|>Yes"}, r"own token <\|0\.00\|>"),
        ({"audio": ["0.wav", "0.wav"]}, "hears one clip"),
        ({"audio": None, "file_name": "0.wav"}, r"data\.columns\.audios="),
    ],
)
def test_what_whisper_cannot_take_is_refused(tiny, change, message):
    with pytest.raises(InputError, match=message):
        prepared(renderer_for(tiny("whisper"), 64), [pairs(1)[0] | change])


@pytest.mark.parametrize("method", [["method=dpo"], ["method=mdpo"], ["method=kto"], ["method=reward"], support.PPO])
def test_each_kind_of_method_has_a_gradient(steps, method):
    assert steps("whisper", LORA, *method, "train.steps=1", rows=pairs()).metrics[0]["grad_norm"] > 0


def test_a_step_of_grpo_samples_as_it_scores_and_encodes_a_clip_once_in_each(steps):
    settings = ("method=grpo", support.VARIED_REWARD, "rollout={max_new_tokens: 6, samples_per_prompt: 5}")
    settings += ("model.train_encoder=true", "train.micro_batch_tokens=8", "train.steps=1")
    steps("whisper", *settings, rows=pairs())  # for the start-up's own passes
    with support.counted(WhisperEncoder, "forward") as encoder:
        (metrics,) = steps("whisper", *settings, rows=pairs()).metrics
    assert sum(len(call.args[1]) for call in encoder.call_args_list) == 2 * 4
    assert metrics["grad_norm"] > 0
    assert steps("whisper", *settings, "ppo.epochs=2", rows=pairs()).metrics[0]["rollout/sampler_gap"] < 1e-5


def test_a_hub_style_file_trains_and_the_export_transcribes_alike_in_the_pipeline(train, configure, tiny, capsys):
    rows = pairs(6)
    clips = [{"bytes": Path(row["audio"]).read_bytes(), "path": f"{n}.wav"} for n, row in enumerate(rows)]
    table = {"audio": clips, "sentence": [row["chosen"] for row in rows], "path": [one["path"] for one in clips]}
    datasets.Dataset.from_dict(table).to_parquet("speech.parquet")
    settings = ["method=sft", "data={train: speech.parquet, eval: 0.5}", "model.processor={language: german}"]
    settings += ["eval_rewards=[{type: wer, column: sentence}]", "train.eval_max_new_tokens=5", "train.steps=3"]
    check.main([str(configure("whisper")), *settings])
    run = train("whisper", *settings, "model.lora={r: 4, encoder: true}", "model.dtype=bfloat16")
    assert run.metrics[-1]["loss"] < run.metrics[0]["loss"] and "eval/corpus/wer" in run.summary["eval_after"]
    assert "│ speech.parquet, row " in capsys.readouterr().out  # in place of the prompt

    export.main([str(run.path), "out", "--dtype", "float32"])
    with torch.no_grad():
        exported, tuned, start = (
            plain_logprobs(plain_model(folder), "out", rows[0], "yes") for folder in ("out", run.final, tiny("whisper"))
        )
    close(exported, tuned)
    assert (exported - start).abs().max() > 0.05
    options = ["--max-new-tokens", "6", "--out", "ours.jsonl", "--tuned-only", "model.dtype=float32"]
    generate.main([str(run.path), "--audio", rows[0]["audio"], *options])
    pipeline = transformers.pipeline("automatic-speech-recognition", "out")
    never = {"suppress_tokens": [1, 2, 7, *range(257, 267)]}  # a trained Whisper writes none of its own tokens anyway
    theirs = pipeline(samples_of(rows[0]), generate_kwargs={"max_new_tokens": 6, "num_beams": 1, **never})["text"]
    assert support.read_jsonl("ours.jsonl")[0]["tuned"] == theirs.removeprefix(" ") != ""
    assert pipeline.model.generation_config.language == "de"


def test_a_teacher_is_told_the_students_language_and_task(steps, tiny):
    shutil.copytree(tiny("whisper"), "teacher")
    settings = ("method=distill", "teacher={name: ./teacher, answers: given}", "train.steps=1")
    run = steps("whisper", *settings, "model.processor={language: de, task: translate}", rows=pairs())
    assert run.metrics[0]["distill/kl"] == pytest.approx(0, abs=1e-6)


def test_a_run_whose_rows_gave_the_language_is_given_one_for_a_new_clip(train):
    run = train("whisper", LORA, "train.steps=1", rows=pairs())
    options = ["--audio", "0.wav", "--max-new-tokens", "2", "--out", "a.jsonl", "--tuned-only"]
    generate.main([str(run.path), *options, "model.processor.language=de"])
    assert len(support.read_jsonl("a.jsonl")) == 1
