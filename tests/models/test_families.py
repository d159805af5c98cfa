"""Every family against plain passes, whose inputs come from transformers' own processor and from nothing of ours."""

import dataclasses
import json
from pathlib import Path
from unittest.mock import Mock

import pytest
import soundfile
import torch
import transformers
from PIL import Image

from forktune.data.errors import InputError
from forktune.data.fork import Answer, Fork
from forktune.engine import check, export, generate, load_config
from forktune.engine.distributed.micro_batches import MicroBatcher
from forktune.engine.distributed.process_group import ProcessGroup
from forktune.models.sampling.interface import Request, SamplingParams
from forktune.models.scoring.plan import Distribution
from forktune.models.scoring.scores import Scores
from forktune.models.scoring.sequence_parallel import IdleFork
from tests import support
from tests.engine.ranks import on_ranks
from tests.episodes import PictureGame, SoundGame, lasting
from tests.models.test_scoring import EVERYTHING, assert_same_gradients, policy_for
from tests.steps import loop_for
from tests.support import GRPO, LORA, close, plain_model
from tests.twins import TWINS

pytestmark = pytest.mark.slow

PER_TOKEN = {"input_ids": None, "attention_mask": 1, "token_type_ids": 0, "mm_token_type_ids": 0}


@pytest.fixture(params=TWINS)
def family(request):
    TWINS[request.param].skip_unless_installed()
    return request.param


def rows_of(family):
    """For each kind of media that the family takes, the rows have 1, 0, 2 and 1 items, of different sizes."""
    rows = support.pairs(count=4)
    rows[2]["rejected"] = "a longer answer"
    kinds = TWINS[family].media
    for number, (row, count) in enumerate(zip(rows, (1, 0, 2, 1), strict=True)):
        seeds = range(3 * number, 3 * number + count)
        if "image" in kinds and (len(kinds) == 1 or number != 3):
            row |= support.media("llava", *seeds)
        if "audio" in kinds and (len(kinds) == 1 or number != 0):
            row |= support.media("qwen2_audio", *seeds)
    return rows


def prompt_inputs(processor, row):
    parts = [{"type": "audio", "audio": soundfile.read(path, dtype="float32")[0]} for path in row.get("audios", [])]
    if isinstance(processor, transformers.VoxtralProcessor):  # it takes only files, and no options
        parts = [{"type": "audio", "path": path} for path in row.get("audios", [])]
        return dict(processor.apply_chat_template([support.user([*parts, {"type": "text", "text": row["prompt"]}])]))
    parts += [{"type": "image", "image": Image.open(path)} for path in row.get("images", [])]
    content = [*parts, {"type": "text", "text": row["prompt"]}] if hasattr(processor, "tokenizer") else row["prompt"]
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    return dict(processor.apply_chat_template([support.user(content)], **options))


def plain_logits(model, prompt, answer):
    """Return the logits at the prompt's last token, and after each of the answer's."""
    inputs = dict(prompt)
    for name in PER_TOKEN.keys() & prompt.keys():
        more = answer if name == "input_ids" else [PER_TOKEN[name]] * len(answer)
        inputs[name] = torch.cat([prompt[name], torch.tensor([more], dtype=prompt[name].dtype)], dim=1)
    return model(**inputs, use_cache=False).logits[0, -len(answer) - 1 :].float()


def plain_logprobs(model, folder, rows, forks):
    processor = transformers.AutoProcessor.from_pretrained(folder)
    logprobs = []
    for row, fork in zip(rows, forks, strict=True):
        prompt = prompt_inputs(processor, row)
        assert fork.prompt == prompt["input_ids"][0].tolist()
        for answer in support.answer_ids(fork):
            logprobs.append(plain_logits(model, prompt, answer).log_softmax(-1)[range(len(answer)), answer])
    return torch.cat(logprobs)


def test_log_probs_and_gradients_are_those_of_plain_passes(tiny, family, failed_checks):
    folder, rows = tiny(family), rows_of(family)
    forks = support.forks_of(folder, rows)
    plain = plain_model(folder)
    expected = plain_logprobs(plain, folder, rows, forks)
    weights = torch.linspace(-1, 1, len(expected))
    (expected @ weights).backward()
    for layout, recompute in (("auto", True), ("padded", False)):
        policy = policy_for(folder, forks[0], layout, EVERYTHING, rolls_out=True, gradient_checkpointing=recompute)
        assert policy.plan.layout == (TWINS[family].layout if layout == "auto" else layout)
        assert policy.plan.logits == "chunked"
        scores = policy.score(forks)
        close(scores.logprobs[scores.mask], expected)
        (scores.logprobs[scores.mask] @ weights).backward()
        assert_same_gradients(policy, plain)
        if policy.plan.reuses_prefix_kv:
            policy.scorer.zero_grad()
            assert_held_prompts_give(policy, forks, expected, weights)
            assert_same_gradients(policy, plain)
    assert failed_checks == []


def test_three_ranks_that_share_a_row_give_what_plain_passes_do(tiny):
    """No twin's heads divide by three. These families each have something that must be sliced in its own way."""
    names = ["qwen3_moe", "gpt_oss", "phi4_mini", "gemma4_text", "qwen3_vl", "gemma4_12b"]
    cases = [(tiny(name), rows_of(name)) for name in names if not TWINS[name].missing]

    def work(rank):
        ranks = ProcessGroup(sequence_parallel=3).sequence_group
        for folder, rows in cases:
            forks, plain = support.forks_of(folder, rows), plain_model(folder)
            expected = plain_logprobs(plain, folder, rows, forks)
            weights = torch.linspace(-1, 1, len(expected))
            (expected @ weights).backward()
            policy = policy_for(folder, forks[0], "shared", sequence_group=ranks, gradient_checkpointing=True)
            if rank == 1:
                scores = policy.score(forks)
                close(scores.logprobs[scores.mask], expected)
                (scores.logprobs[scores.mask] @ weights).backward()
            else:
                policy.score([IdleFork([0], support.answers([0]))]).logprobs.sum().backward()
            for weight in policy.scorer.parameters():
                if weight.grad is not None:
                    torch.distributed.all_reduce(weight.grad)
            assert_same_gradients(policy, plain)

    assert on_ranks(3, work) == [0, 0, 0]


def assert_held_prompts_give(policy, forks, expected, weights):
    """Score each answer in a pass of its own, with its backward pass."""
    start = 0
    for fork in forks:
        for part in MicroBatcher(processes=None, budget=1).divide(fork, policy):
            logprobs = policy.score([part]).logprobs[0]
            close(logprobs, expected[start : start + len(logprobs)])
            (logprobs @ weights[start : start + len(logprobs)]).backward()
            start += len(logprobs)


@torch.no_grad()
def test_greedy_samples_are_those_of_plain_passes(tiny, family, failed_checks):
    folder, rows = tiny(family), rows_of(family)
    forks = support.forks_of(folder, rows)
    policy = policy_for(folder, forks[0], "auto", support.FROZEN, rolls_out=True)
    banned = policy.scorer.media_ids
    params = SamplingParams(10, Distribution(banned_ids=banned), greedy=True)
    requests = [Request(fork, 2, (0,)) for fork in forks]
    sampled = support.decoded(policy, requests, params, stops=())
    assert policy.plan.continuous_batching == (policy.plan.shared and family != "phi4_mini")  # whose rows become long
    if policy.plan.continuous_batching:
        in_slots = support.decoded(policy, requests, params, stops=(), rows=3)
        for found, expected in zip(in_slots, sampled, strict=True):
            assert [one.ids for one in found] == [one.ids for one in expected]
            close(found[1].logprobs, expected[1].logprobs)

    plain = plain_model(folder)
    processor = transformers.AutoProcessor.from_pretrained(folder)
    for row, completions in zip(rows, sampled, strict=True):
        prompt = prompt_inputs(processor, row)
        answer = []
        for _ in range(params.max_new_tokens):
            logits = plain_logits(plain, prompt, answer)[-1]
            logits[list(banned)] = -torch.inf
            answer.append(int(logits.argmax()))
        assert [completion.ids for completion in completions] == [answer, answer]
    assert failed_checks == []


def test_it_trains_in_bfloat16_with_checkpointing_and_exports_what_it_trained(train, tiny, family, failed_checks):
    rows = rows_of(family)
    settings = (family, LORA, "model.dtype=bfloat16", "train.gradient_checkpointing=true")
    online = train(*settings, *GRPO, "train.steps=1", rows=rows)
    assert online.metrics[0]["grad_norm"] > 0 and online.metrics[0]["kl/mean"] == 0
    trained = train(*settings, "train.steps=3", rows=rows)
    assert trained.summary["layout"] == TWINS[family].layout
    losses = [metrics["loss"] - metrics.get("router_loss", 0) for metrics in trained.metrics]
    assert losses[0] == pytest.approx(0.693147, abs=1e-5) and losses[-1] < losses[0]
    assert failed_checks == []

    generate.main([str(trained.path), "--data", support.write_jsonl("row.jsonl", rows[2:3]), "--max-new-tokens", "2"])
    assert len(support.read_jsonl(trained.path / "generations.jsonl")) == 1

    export.main([str(trained.path), "out"])
    assert json.loads(Path("out/config.json").read_text())["architectures"]
    forks = support.forks_of(tiny(family), rows)
    with torch.no_grad():
        exported = plain_logprobs(plain_model("out"), "out", rows, forks)
        close(exported, plain_logprobs(plain_model(trained.final), trained.final, rows, forks), 2e-4)
        assert (exported - plain_logprobs(plain_model(tiny(family)), "out", rows, forks)).abs().max() > 0.05


def test_sound_is_refused_by_a_model_whose_processor_alone_would_take_it(tiny):
    TWINS["gemma4_31b"].skip_unless_installed()
    row = support.pairs(count=1)[0] | support.media("qwen2_audio", 0)
    with pytest.raises(InputError, match="audio"):
        support.forks_of(tiny("gemma4_31b"), [row])


@pytest.mark.parametrize("name", ["gemma4_e2b", "gemma3n"])
def test_a_clip_that_gemmas_processor_would_cut_is_skipped(tiny, name):
    TWINS[name].skip_unless_installed()
    rows = [support.pairs(count=1)[0] | {"audios": [support.clip(seconds, seconds)]} for seconds in (29, 31)]
    assert len(support.prepared(support.renderer_for(tiny(name)), rows)) == 1


@pytest.mark.parametrize("needer", ["AutoProcessor.from_pretrained", "LlavaForConditionalGeneration.__init__"])
def test_check_names_a_package_that_the_model_or_its_processor_lacks(configure, monkeypatch, needer):
    config_file = configure("llava")
    advice = "\nIt requires the timm library but it was not found. You can install it with pip:\n`pip install timm`."
    monkeypatch.setattr(f"transformers.{needer}", Mock(side_effect=ImportError(advice)))
    with pytest.raises(InputError, match=r"\(It requires the timm library but it was not found\). The `vision` extra"):
        check.main([str(config_file)])


@pytest.mark.parametrize("name", ["llava", "idefics3", "gemma3", "qwen2_audio", "qwen2_5_vl", "gemma4_e2b"])
@pytest.mark.parametrize("layout", ["shared", "padded"])
@torch.no_grad()
def test_answers_with_media_of_their_own_are_scored_as_their_chats_are_in_plain_passes(tiny, name, layout):
    if name in TWINS:
        TWINS[name].skip_unless_installed()
    folder, kind = tiny(name), "audio" if name == "qwen2_audio" else "image"
    processor, plain = transformers.AutoProcessor.from_pretrained(folder), plain_model(folder)

    def turn(seed):
        (path,) = support.media(name, seed)[f"{kind}s"]
        value = soundfile.read(path, dtype="float32")[0] if kind == "audio" else Image.open(path)
        return support.user([{"type": kind, kind: value}, {"type": "text", "text": "And this?"}])

    def inputs(*chat):
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        return dict(processor.apply_chat_template(list(chat), **options))

    def media_in(given):
        return {key: tensor for key, tensor in given.items() if key not in PER_TOKEN}

    opening = inputs(turn(0))
    prompt, reply = opening["input_ids"][0].tolist(), [40, 41]
    answers, expected = [Answer(reply)], [plain_logits(plain, opening, reply)]
    for seed in (1, 2):
        chat = inputs(turn(0), support.bot([{"type": "text", "text": "A guess."}]), turn(seed))
        between = chat["input_ids"][0, len(prompt) :].tolist()
        answer = Answer(between + reply, [False] * len(between) + [True] * 2, media=media_in(inputs(turn(seed))))
        answers.insert(2 * (seed - 1), answer)
        expected.insert(2 * (seed - 1), plain_logits(plain, chat, reply))

    fork = Fork(prompt, answers, media_in(opening))
    policy = policy_for(folder, fork.with_answers([]), layout, support.FROZEN)
    close(policy.score([fork]).logprobs, torch.stack(expected).log_softmax(-1)[:, range(2), reply])
    if layout == "shared" and name in ("llava", "idefics3", "qwen2_audio"):  # the prompt is there once
        assert policy.scorer.lay_out([fork], policy.plan).ids.numel() == len(prompt) + sum(map(len, answers))


@pytest.mark.parametrize("name", [name for name, twin in TWINS.items() if twin.media])
def test_an_episode_with_media_is_sampled_and_scored_alike_from_a_prompt_that_is_computed_once(tiny, name):
    """The trainer's padded layout is the model's own pass over each whole episode."""
    TWINS[name].skip_unless_installed()
    game = lasting({"image": PictureGame, "audio": SoundGame}[TWINS[name].media[0]])
    rows = [{key: row[key] for key in row if key not in ("chosen", "rejected")} for row in rows_of(name)[:1]]
    settings = ["method=grpo", "rollout={samples_per_prompt: 3, max_new_tokens: 3}"]
    loop = loop_for(load_config(support.config_writer(tiny)(name, rows), settings), environment=game)
    (group,) = next(loop.source)
    policy, distribution = loop.method.models.policy, loop.method.distribution
    assert all(answer.media for answer in group.fork.answers)

    def logprobs(forks, plan):
        scores = Scores.joined([policy.scorer([fork], plan, distribution) for fork in forks])
        return scores.logprobs[scores.mask]

    with torch.no_grad():
        expected = logprobs([group.fork], dataclasses.replace(policy.plan, shared=False))
        close(torch.cat([one.sampler_logprobs for one in group]), expected)
        close(logprobs([group.fork], policy.plan), expected)
        close(logprobs(MicroBatcher(processes=None, budget=1).divide(group.fork, policy), policy.plan), expected)
    if policy.plan.shared and "gemma" not in name:  # where an image attends both ways, an answer gets a copy
        assert policy.scorer.lay_out([group.fork], policy.plan).ids.numel() == group.fork.tokens
