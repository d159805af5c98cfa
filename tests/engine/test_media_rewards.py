"""Error rates, boxes and named parts against hand arithmetic, and the check that a gain needs the media."""

import statistics
from types import SimpleNamespace

import jiwer
import numpy as np
import pytest
import transformers
from PIL import Image

from forktune.data.errors import InputError
from forktune.data.rendering.image_sizes import seen_size
from forktune.engine import check
from forktune.engine.metrics.changes import paired_changes
from forktune.engine.metrics.findings import findings
from forktune.engine.rewards import build_rewards
from forktune.engine.rewards.base import RewardContext, RewardInput
from tests import support
from tests.engine.test_verdicts import config_of, records
from tests.rewards import checksum
from tests.support import GRPO, LORA, held_out, read_jsonl


@pytest.fixture
def score(tiny):
    """Return a function that gives one reward's score and parts for a text."""
    renderer = support.renderer_for(tiny("llava"))

    def scored(reward, text, truth, is_trained_on=True, more=None, **options):
        config = config_of(method="grpo", rewards=[reward | {"column": "truth"}])
        context = RewardContext(renderer, None, False, {}, 8, is_trained_on=is_trained_on)
        given = {"prompt": "?", "truth": truth} | (more or {})
        (row,) = support.prepared(renderer, [given], "prompt", keep_columns=True, **options)
        values, (parts,) = build_rewards(config.rewards, context, {}).score_with_parts([RewardInput(row, [text], [[]])])
        return SimpleNamespace(value=values.item(), parts=parts)

    return scored


@pytest.mark.parametrize(
    ("reward", "text", "truth", "edits", "length"),
    [
        ({"type": "wer"}, "The cat, sat down!", "the cat sat", 1, 3),
        ({"type": "wer"}, "don’t re-enter 3.5", "Don't re enter 3.5 now.", 1, 5),
        ({"type": "wer"}, "", "one two", 2, 2),
        ({"type": "wer"}, "<think>hm</think>colour", ["color", "colour"], 0, 1),
        ({"type": "wer"}, "7.", "seven", 1, 1),
        ({"type": "wer", "normalizer": "english"}, "7.", "Seven", 0, 1),
        ({"type": "wer", "normalizer": "none"}, "A b", "a b", 1, 2),
        ({"type": "cer"}, "Kitten!", "sitting", 3, 7),
        ({"type": "cer"}, "你好，世间。", "你好 世界", 1, 4),
        ({"type": "wer"}, "15 mg at 5 degrees, 1000 5", "1.5 mg at -5 degrees: 1,000 5%", 3, 7),
    ],
)
def test_an_error_rate_is_edits_over_the_references_length(score, reward, text, truth, edits, length):
    found = score(reward, text, truth)
    assert found.value == pytest.approx(edits / length) and list(found.parts.values()) == [edits, length]


def test_training_caps_an_error_rate_and_evaluation_does_not(score):
    assert [score({"type": "wer"}, "a b c", "x", is_trained_on).value for is_trained_on in (True, False)] == [1, 3]


@pytest.mark.parametrize(
    ("text", "truth", "expected"),
    [
        ("It is at [0, 0, 10, 10].", [5, 0, 15, 10], 1 / 3),
        ("<|box_start|>(0,0),(10,10)<|box_end|>", "[5, 0, 15, 10]", 1 / 3),
        ('[{"bbox_2d": [0, 0, 10, 10], "label": "2 cats"}]', {"bbox": [[5, 0, 15, 10]], "ids": [1, 2, 3, 4]}, 1 / 3),
        ("<loc0000><loc0005><loc0010><loc0015> cat", [[5, 0, 15, 10]], 1),
        ("0.1, 0.1, 0.3, 0.5", [0.1, 0.1, 0.3, 0.3], 0.5),
        ("[20, 20, 30, 30] [0, 0, 10, 5]", [[0, 0, 10, 10], [20, 20, 30, 30]], 0.75),
        ("[0, 0, 10, 10] [0, 0, 10, 10] [50, 50, 60, 60]", [0, 0, 10, 10], 1 / 3),  # guesses do not pay
        ("<think>[0, 0, 10, 10]</think>None.", [0, 0, 10, 10], 0),
        ("[10, 10, 0, 0]", [0, 0, 10, 10], 0),
        ("There is none.", [], 1),
    ],
)
def test_iou_reads_the_usual_forms_of_boxes(score, text, truth, expected):
    assert score({"type": "iou"}, text, truth).value == pytest.approx(expected)


@pytest.mark.parametrize(
    ("units", "text"), [(1000, "[0, 0, 500, 250]"), ("resized", "[0, 0, 16, 8]"), (1, "0 0 .5 .25")]
)
def test_iou_converts_from_the_files_own_upright_pixels(score, units, text):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (400, 200)).save("a.jpg", exif=exif)
    reward = {"type": "iou", "column_units": "pixels", "response_units": units}
    assert score(reward, text, [0, 0, 100, 100], more={"image": "a.jpg"}, max_pixels=5000).value == pytest.approx(1)


def test_check_finds_boxes_that_are_not_corners(configure):
    config = configure("llama", [{"prompt": "?", "box": [30, 30, 10, 10]}])
    with pytest.raises(InputError, match=r"line 1.*as COCO's are"):
        check.main([config, "method=grpo", "rewards=[{type: iou, column: box}]"])


def test_the_size_that_a_model_saw_is_its_processors():
    photo = Image.new("RGB", (400, 300))
    qwen = transformers.Qwen2VLImageProcessorPil(size={"shortest_edge": 56 * 56, "longest_edge": 200 * 150})
    assert seen_size(qwen, photo) == (196, 140)  # multiples of 28
    tiled = transformers.Idefics3ImageProcessorPil(size={"longest_edge": 128}, max_image_size={"longest_edge": 32})
    assert seen_size(tiled, photo) == (128, 96)


def test_named_parts_are_logged_and_only_the_overall_one_is_trained_on(steps):
    def by_response(responses, image_sizes):
        assert {size for sizes in image_sizes for size in sizes} == {(32, 32)}
        return [{"overall": checksum(responses=[one])[0], "long": len(one), "note": "x"} for one in responses]

    def by_part(responses):
        return {"score": checksum(responses=responses), "long": np.array([*map(len, responses)])}

    settings = ("llava", *GRPO, "train.steps=1")
    plain = steps(*settings)
    for function in (by_response, by_part):
        run = steps(*settings, "rewards=[]", rewards=[function])
        support.close(run.weights, plain.weights, 0)
        lengths = [len(sample["response"]) for sample in run.samples]
        assert run.metrics[0][f"reward/{function.__name__}/long"] == pytest.approx(statistics.fmean(lengths))
        assert run.samples[0]["reward_parts"] == {f"{function.__name__}/long": lengths[0]}
    with pytest.raises(InputError, match='Add the part "overall"'):
        steps(*settings, rewards=[lambda responses: [{"format": 1}] * len(responses)])


def test_the_corpus_rate_is_jiwers_over_all_the_answers(train):
    rows = [row | {"said": "abcdefghijklm"[: 1 + 4 * number]} for number, row in enumerate(held_out())]
    reward = "eval_rewards=[{type: cer, column: said, normalizer: none}]"
    held = f"data.eval={support.write_jsonl('held.jsonl', rows)}"
    run = train("llama", reward, held, "train.eval_max_new_tokens=6", "train.steps=1")
    scored = read_jsonl(run.path / "held-out-scores.jsonl")[:4]
    answers = [" ".join(record["response"].split()) for record in scored]
    expected = jiwer.cer([row["said"] for row in rows], answers)
    start = run.summary["eval_before"]
    assert start["eval/corpus/cer"] == pytest.approx(expected) != pytest.approx(start["eval/generated/cer"])
    assert statistics.fmean(record["figures"]["eval/corpus/cer"] for record in scored) == pytest.approx(expected)


def test_held_out_prompts_are_answered_with_each_others_media_and_scored_against_their_own(train, tiny):
    scores = "[sum(text.encode()) + row['images'][0].width for text, row in zip(responses, rows)]"
    support.write_text("own.py", f"def own(responses, rows):\n    return {scores}")
    rows = [
        {"prompt": f"What? {n}", "completion": "a", "images": [support.picture(50 + n, (20, 30 + n))]} for n in (0, 1)
    ]
    settings = ["method=sft", LORA, "eval_rewards=[{type: python, function: 'own.py:own'}]", "train.steps=1"]
    held = f"data.eval={support.write_jsonl('held.jsonl', rows)}"
    run = train("llava", *settings, held, "train.eval_max_new_tokens=4")

    renderer = support.renderer_for(tiny("llava"))
    for number, record in enumerate(read_jsonl(run.path / "held-out-scores.jsonl")[:2]):
        (swapped,) = support.prepared(renderer, [rows[number] | {"images": rows[1 - number]["images"]}], "prompt")
        answer = support.likeliest_text(tiny("llava"), renderer.prompt_fork(swapped), 4)
        assert answer != record["response"]
        assert record["figures"]["eval/other_media/generated/own"] == sum(answer.encode()) + 30 + number
        gap = sum(record["response"].encode()) - sum(answer.encode())
        assert record["figures"]["eval/media_gap/generated/own"] == gap


@pytest.mark.parametrize(
    ("right_with_others", "kind", "said"),
    [(39, "warning", "did not need them"), (22, "better", "A part of the gain"), (10, "better", "got better.")],
)
def test_the_verdict_says_when_a_gain_is_still_there_with_other_media(right_with_others, kind, said):
    config = config_of(eval_rewards=[{"type": "wer", "column": "said"}])

    def evaluation(own, other):
        return records(generated__wer=own, other_media__generated__wer=other, media_gap__generated__wer=own - other)

    start, tuned = evaluation(np.ones(40), np.ones(40)), evaluation(np.zeros(40), np.arange(40) >= right_with_others)
    verdict = findings(config, paired_changes(config, start, tuned))[0]
    assert verdict.kind == kind and said in verdict.text and ("still there" in verdict.text) == (right_with_others > 20)


def test_the_best_step_may_be_chosen_by_a_named_part(train):
    support.write_text("f.py", "def f(responses):\n    return [{'overall': 0, 'long': len(one)} for one in responses]")
    settings = ["eval_rewards=[{type: python, function: 'f.py:f'}]", "train.eval_max_new_tokens=3", "train.steps=1"]
    settings.append(f"data.eval={support.write_jsonl('held.jsonl', held_out())}")
    assert train("llama", *settings, "train.keep_best=+eval/generated/f/long").summary["best_step"] == 1
    with pytest.raises(InputError, match="has no metric eval/generated/f/short"):
        train("llama", *settings, "train.keep_best=+eval/generated/f/short")
