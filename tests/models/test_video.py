"""Each family's videos against plain passes, for which transformers samples the frames of a whole decoded file."""

import base64
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from forktune.data.errors import InputError
from forktune.engine import generate
from forktune.models.sampling.interface import Request, SamplingParams
from forktune.models.scoring.plan import Distribution
from tests import support
from tests.fake_vllm import vllm
from tests.models.test_families import assert_held_prompts_give, plain_logits
from tests.models.test_scoring import EVERYTHING, assert_same_gradients, policy_for
from tests.support import GRPO, LORA, close, plain_model
from tests.twins import QWEN_VIDEOS, TWINS, template

pytestmark = pytest.mark.slow

FAMILIES = (
    "smolvlm",
    "qwen2_vl_whole",
    "qwen2_5_vl",
    "qwen3_vl",
    "qwen3_5",
    "qwen2_5_omni",
    "llava_onevision",
    "internvl",
)


def rows_of_videos():
    """They have 4 frames, none but an image, 7 frames, and 32 that are over half a second apart."""
    rows = support.pairs(count=4)
    rows[1] |= support.media("llava", 9)
    for number, seconds, size in ((0, 1.5, (24, 32)), (2, 3.6, (40, 16)), (3, 21, (16, 16))):
        rows[number]["videos"] = [support.video(number, seconds, size)]
    return rows


def prompt_inputs(processor, row):
    parts = [{"type": "image", "path": path} for path in row.get("images", [])]
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    for path in row.get("videos", []):
        frames = support.all_frames(path)
        metadata = transformers.video_utils.VideoMetadata(len(frames), fps=10, duration=len(frames) / 10)
        metadata.frames_indices = transformers.Qwen3VLVideoProcessor(max_frames=32).sample_frames(metadata).tolist()
        parts.append({"type": "video", "video": frames[metadata.frames_indices]})
        options["processor_kwargs"] = {"do_sample_frames": False, "video_metadata": [metadata]}
        options["processor_kwargs"]["fps"] = metadata.sampled_fps  # only Qwen-Omni reads it
    if isinstance(processor, transformers.SmolVLMProcessor):  # as the template that it takes for a video does
        options["chat_template"] = template("<image>", video="<video>")
    return dict(
        processor.apply_chat_template([support.user([*parts, {"type": "text", "text": row["prompt"]}])], **options)
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_log_probs_gradients_and_samples_are_those_of_plain_passes(tiny, family, failed_checks, monkeypatch):
    TWINS[family].skip_unless_installed()
    # It would enlarge each frame to its published size.
    monkeypatch.setitem(transformers.Qwen2_5OmniProcessor.videos_kwargs, "size", QWEN_VIDEOS["size"])
    folder, rows = tiny(family), rows_of_videos()
    forks = support.forks_of(folder, rows)
    plain, processor = plain_model(folder), transformers.AutoProcessor.from_pretrained(folder)
    prompts = [prompt_inputs(processor, row) for row in rows]
    assert [fork.prompt for fork in forks] == [prompt["input_ids"][0].tolist() for prompt in prompts]
    expected = torch.cat(
        [
            plain_logits(plain, prompt, answer).log_softmax(-1)[range(len(answer)), answer]
            for prompt, fork in zip(prompts, forks, strict=True)
            for answer in support.answer_ids(fork)
        ]
    )
    weights = torch.linspace(-1, 1, len(expected))
    (expected @ weights).backward()
    for layout in ("padded", "shared"):
        policy = policy_for(folder, forks[0], layout, EVERYTHING, rolls_out=True)
        scores = policy.score(forks)
        close(scores.logprobs[scores.mask], expected)
        (scores.logprobs[scores.mask] @ weights).backward()
        assert_same_gradients(policy, plain)
    policy.scorer.zero_grad()
    assert_held_prompts_give(policy, forks, expected, weights)
    assert_same_gradients(policy, plain)

    policy = policy_for(folder, forks[0], "auto", support.FROZEN, rolls_out=True)  # with the tower's cache
    banned = list(policy.scorer.media_ids)
    params = SamplingParams(4, Distribution(banned_ids=tuple(banned)), greedy=True)
    with torch.no_grad():
        for slots in (None, 3):
            sampled = support.decoded(policy, [Request(fork, 1, (0,)) for fork in forks], params, (), slots, pages=400)
            for prompt, (found,) in zip(prompts, sampled, strict=True):
                logits = plain_logits(plain, prompt, found.ids)[:-1]
                logits[:, banned] = -torch.inf
                close(torch.tensor(found.logprobs), logits.log_softmax(-1).amax(-1))
    assert failed_checks == []


@pytest.mark.parametrize(("family", "time"), [("qwen3_vl", "<3.5 seconds>"), ("smolvlm", "Frame from 00:03:")])
def test_the_prompt_has_the_frames_real_times(tiny, family, time):
    TWINS[family].skip_unless_installed()
    (fork,) = support.forks_of(tiny(family), rows_of_videos()[2:3])
    assert time in support.renderer_for(tiny(family)).text(fork.prompt)


def test_qwen_places_a_video_by_its_real_seconds(tiny):
    TWINS["qwen2_5_vl"].skip_unless_installed()
    (fork,) = support.forks_of(tiny("qwen2_5_vl"), rows_of_videos()[3:])
    assert fork.media["second_per_grid_ts"].item() == pytest.approx(2 * 21 / 32)


def test_a_model_whose_frames_take_the_place_of_its_images_refuses_both_in_one_row(tiny):
    TWINS["smolvlm"].skip_unless_installed()
    with pytest.raises(InputError, match="either images or videos"):
        support.forks_of(tiny("smolvlm"), [rows_of_videos()[0] | support.media("llava", 5)])


def test_mdpo_with_a_reversed_video_is_mdpo_with_that_video_given(steps):
    TWINS["qwen2_5_vl"].skip_unless_installed()
    frames = [[support.picture(4 * row + number, (16, 24)) for number in range(4)] for row in range(4)]
    rows = [row | {"videos": [own]} for row, own in zip(support.pairs(count=4), frames, strict=True)]
    given = [row | {"rejected_videos": [own[::-1]]} for row, own in zip(rows, frames, strict=True)]
    settings = ("qwen2_5_vl", "method=mdpo", "train.steps=2")
    reversed_by_us = steps(*settings, "corruption.video=reverse", rows=rows).metrics
    assert reversed_by_us == steps(*settings, rows=given).metrics
    assert abs(reversed_by_us[1]["rewards/corrupted_margins"]) > 1e-4


@pytest.mark.parametrize("method", [["method=sft"], ["method=reward"], ["method=kto"], support.PPO])
def test_every_kind_of_method_has_a_gradient_on_video(steps, method):
    TWINS["smolvlm"].skip_unless_installed()
    assert steps("smolvlm", LORA, *method, "train.steps=1", rows=rows_of_videos()[:3]).metrics[0]["grad_norm"] > 0


def test_a_run_on_video_is_evaluated_played_in_its_report_and_asked_again(train, capsys):
    TWINS["qwen3_vl"].skip_unless_installed()
    rows = [row | {"videos": [support.video(number)]} for number, row in enumerate(support.pairs(count=6))]
    broken = rows[0] | {"videos": [support.write_text("broken.mp4", "no video")]}
    held_out = f"data.eval={support.write_jsonl('held.jsonl', rows[4:])}"
    settings = (LORA, *GRPO, held_out, "train.steps=1", "data.on_bad_row=skip", "data.video={fps: 3, max_frames: 5}")
    run = train("qwen3_vl", *settings, rows=[*rows[:4], broken])
    assert [skip["reason"] for skip in support.read_jsonl(run.path / "skipped.jsonl")] == ["malformed"]
    assert "eval/other_media/reward/mean" in run.summary["eval_after"]

    played = (run.path / "report.html").read_text().partition('src="data:video/webm;base64,')[2].partition('"')[0]
    Path("played.webm").write_bytes(base64.b64decode(played))
    assert np.shape(support.all_frames("played.webm")) == (5, 24, 32, 3)
    generate.main([str(run.path), "--prompt", "What?", "--video", "0.mp4", "--max-new-tokens", "2", "--out", "a.jsonl"])
    assert support.read_jsonl("a.jsonl")[0]["videos"] == rows[0]["videos"]


def test_a_server_sees_the_frames_that_were_sampled(train, tiny):
    TWINS["qwen2_vl_whole"].skip_unless_installed()
    rows = [row for row in rows_of_videos() if "videos" in row][:2]
    with vllm(tiny("qwen2_vl_whole")) as (fake, server):
        (metrics,) = train("qwen2_vl_whole", *GRPO, LORA, server, rows=rows).metrics
    assert metrics["rollout/sampler_gap"] < 1e-5
    assert [part["type"] for request in fake.requests for part in request["content_parts"]] == ["video_url"] * 2
