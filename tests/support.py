"""Generated rows, views of a run's folder, and the plain computations that results are checked against."""

import base64
import collections
import contextlib
import itertools
import json
import pkgutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import av
import numpy as np
import peft
import pytest
import soundfile
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file

from forktune.data.fork import Answer
from forktune.data.formats import templated
from forktune.data.formats.options import ReadOptions
from forktune.data.prepared import prepare
from forktune.data.rendering.options import RenderOptions
from forktune.data.sources import opening
from forktune.engine.distributed.updater import Updater
from forktune.models import attempt
from forktune.models.files import locate
from forktune.models.io.processors import build_renderer, load_processor
from forktune.models.options import Trainable
from forktune.models.sampling.continuous_batching import Capacity, ContinuousBatch
from forktune.models.sampling.interface import Stops
from forktune.models.sampling.paged_cache import PagedCache
from forktune.models.sampling.paged_decoder import PagedDecoder
from forktune.models.sampling.samples import new_samples
from forktune.models.sampling.static_batching import decode_static_batch
from tests.tiny import MEDIA_FAMILIES

ROOT = Path(__file__).parents[1]
TEMPLATES = ROOT / "tests/templates"
FROZEN = Trainable()
LORA = "model.lora={r: 4}"
SGD = ("train.optimizer=sgd", "train.max_grad_norm=null", "train.schedule=constant")
PPO = ("method=ppo", "rewards=[{type: length}]", "rollout.max_new_tokens=6", "ppo={epochs: 2, minibatch_size: 2}")
# A length reward would tie in nearly every group, and leave no gradient.
CHECKSUM = f"{{type: python, function: '{ROOT}/tests/rewards.py:checksum'}}"
VARIED_REWARD = f"rewards=[{CHECKSUM}]"
GRPO = (
    "method=grpo",
    VARIED_REWARD,
    "rollout={max_new_tokens: 6, samples_per_prompt: 3}",
    "kl={coef: 0.2, target: 6.0}",
    "ppo.minibatch_size=8",
)
MODPO = ("method=modpo", "rewards=[{type: length}]", "loss.weights=[0.7, 0.3]")


def write_text(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text, encoding="utf-8", newline="")
    return str(name)


def write_jsonl(name, rows):
    return write_text(name, "".join(json.dumps(row) + "\n" for row in rows))


def read_json(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_text(encoding="utf-8").split("\n") if line]


def picture(seed, size=(40, 24)):
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size, 3), dtype=np.uint8)).save(f"{seed}.png")
    return str(Path(f"{seed}.png").absolute())


def base64_picture(seed):
    return base64.b64encode(Path(picture(seed)).read_bytes()).decode()


def clip(seed, seconds=0.5):
    time = np.arange(int(16_000 * seconds)) / 16_000
    soundfile.write(f"{seed}.wav", 0.5 * np.sin(2 * np.pi * (200 + 370 * seed) * time), 16_000)
    return str(Path(f"{seed}.wav").absolute())


def write_video(name, frames, fps=10, codec="libx264", options=None, container_options=None, display=None):
    with av.open(name, "w", options=container_options or {}) as container:
        stream = container.add_stream(codec, fps, options or {})
        for number, frame in enumerate(frames):
            if number == 0:
                stream.height, stream.width = frame.shape[:2]
                stream.pix_fmt = "rgb8" if codec == "gif" else "yuv420p"
                if display:
                    stream.set_display_rotation(display[0], hflip=display[1])
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode())
    return str(Path(name).absolute())


def video(seed, seconds=2, size=(24, 32)):
    frames = np.random.default_rng(seed).integers(0, 256, (round(10 * seconds), *size, 3), dtype=np.uint8)
    return write_video(f"{seed}.mp4", frames)


def all_frames(path):
    """Decode a whole video from its start, to [frames, height, width, 3]."""
    with av.open(path) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


def media(family, *seeds):
    """Return the column that gives a row one image or audio clip for each seed, all of different sizes."""
    if family == "qwen2_audio":
        return {"audios": [clip(seed, 0.3 + seed % 7 / 10) for seed in seeds]}
    return {"images": [picture(seed, (24 + seed % 3 * 16, 56 - seed % 4 * 10)) for seed in seeds]}


def pairs(family="llama", count=8):
    """Rows of uneven lengths. For a media family they have 1, 0, 3, 1, 1, 0, 3, 1, ... images or audio."""
    rows = [
        {"prompt": f"Say {n}" + "!" * (n % 5), "chosen": f"yes {n}" + "y" * (n % 3), "rejected": "no" * (1 + n % 4)}
        for n in range(count)
    ]
    for n, row in enumerate(rows if family in MEDIA_FAMILIES else ()):
        row |= media(family, *range(3 * n, 3 * n + (1, 0, 3, 1)[n % 4]))
    return rows


def held_out(family="llama", count=4):
    """As `pairs`, with none of the prompts or media of its first eight."""
    return pairs(family, 8 + count)[8:]


def labelled(family="llama", count=8):
    """Three good answers to each bad one."""
    return [
        {key: value for key, value in row.items() if key not in ("chosen", "rejected")}
        | {"completion": row["rejected" if n % 4 == 2 else "chosen"], "label": n % 4 != 2}
        for n, row in enumerate(pairs(family, count))
    ]


def ranked(family="llama", count=8):
    """Rows of four answers with a tie, of two, and of three."""
    ranks = ([2, 1, 4, 2], [2, 1], [3, 1, 2])
    return [
        {key: value for key, value in row.items() if key not in ("chosen", "rejected")}
        | {"answers": [{"answer": "abcd"[k] * (1 + (n + k) % 4), "rank": rank} for k, rank in enumerate(ranks[n % 3])]}
        for n, row in enumerate(pairs(family, count))
    ]


def config_writer(tiny, stem="run"):
    numbers = itertools.count()

    def config_file(family="llama", rows=None):
        name = f"{stem}{next(numbers)}"
        data = write_jsonl(f"{name}.jsonl", pairs(family) if rows is None else rows)
        settings = "{batch_size: 4, learning_rate: 1e-2}"
        return write_text(
            f"{name}.yaml", f"model: {{name: {tiny(family)}}}\ndata: {{train: {data}}}\ntrain: {settings}"
        )

    return config_file


def renderer_for(folder, max_length=2048):
    location = locate.find(str(folder))
    return build_renderer(location, load_processor(location, {}), RenderOptions(), max_length)


def prepared(renderer, source, need="pair", skip_bad=False, **options):
    source = opening.open_source(source) if isinstance(source, str) else opening.from_rows(source, "rows")
    options |= {"transcribes": renderer.transcribes}
    options = ReadOptions(need, placeholders=renderer.placeholders, template=templated.facts_of(renderer), **options)
    return prepare(source, options, renderer, skip_bad=skip_bad)


def answer_ids(row_or_fork):
    return [answer.ids for answer in row_or_fork.answers]


def answers(*id_lists):
    return [Answer(ids) for ids in id_lists]


def forks_of(folder, rows):
    renderer = renderer_for(folder)
    return [fork for row in prepared(renderer, rows) for fork in renderer.forks(row)]


def plain_model(folder, **options):
    """Load a model or an adapter with transformers and peft alone."""
    if (Path(folder) / "adapter_config.json").exists():
        base = plain_model(peft.PeftConfig.from_pretrained(str(folder)).base_model_name_or_path)
        return peft.PeftModel.from_pretrained(base, str(folder), **options).eval()
    config = transformers.AutoConfig.from_pretrained(folder)
    if config.model_type == "qwen2_5_omni":
        return transformers.Qwen2_5OmniThinkerForConditionalGeneration.from_pretrained(folder, **options).eval()
    if config.model_type == "whisper":
        return transformers.WhisperForConditionalGeneration.from_pretrained(folder, **options).eval()
    multimodal = type(config) in transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING
    kind = transformers.AutoModelForMultimodalLM if multimodal else transformers.AutoModelForCausalLM
    return kind.from_pretrained(folder, **options).eval()


def plain_pass(model, fork, answer, **options):
    """One prompt and one answer, alone, through the model's own forward."""
    answer = getattr(answer, "ids", answer)
    ids, config = torch.tensor([fork.prompt + answer]), model.config
    if config.model_type == "paligemma":
        options["token_type_ids"] = torch.tensor([[0] * len(fork.prompt) + [1] * len(answer)])
    if name := {"gemma3": "token_type_ids", "qwen2_vl": "mm_token_type_ids"}.get(config.model_type):
        options[name] = (ids == config.image_token_id) + 2 * (ids == getattr(config, "video_token_id", -1))
    return model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False, **fork.media, **options)


def plain_logprobs(model, fork, answer):
    """Return the log-prob of every token of an `Answer`, or of a list of ids."""
    answer = getattr(answer, "ids", answer)
    logits = plain_pass(model, fork, answer).logits[0, -len(answer) - 1 : -1]
    return logits.float().log_softmax(-1)[range(len(answer)), answer]


def without_placeholders(model, logits):
    for kind in ("image", "video", "audio"):
        if (token := getattr(model.config, f"{kind}_token_id", None)) is not None:
            logits = logits.index_fill(-1, torch.tensor(token), -torch.inf)
    return logits


@torch.no_grad()
def plain_sample(model, fork, draws, temperature, stops):
    """One token at a time, with no cache, no batch and no padding."""
    answer = []
    for draw in draws:
        logits = without_placeholders(model, plain_pass(model, fork, answer).logits[0, -1].double()) / temperature
        answer.append(int((logits.softmax(-1).cumsum(-1) <= draw).sum()))
        if answer[-1] in stops:
            break
    return answer


@torch.no_grad()
def likeliest_text(folder, fork, tokens):
    model, answer = plain_model(folder), []
    while len(answer) < tokens and 2 not in answer:  # the tiny models' end of turn
        answer.append(int(without_placeholders(model, plain_pass(model, fork, answer).logits[0, -1]).argmax()))
    return renderer_for(folder).response_text([token for token in answer if token != 2])


@torch.no_grad()
def summed_logprobs(folder, forks):
    """Return [forks, answers] from a saved model or adapter."""
    model = plain_model(folder)
    return torch.tensor([[plain_logprobs(model, fork, answer).sum() for answer in fork.answers] for fork in forks])


def close(found, expected, tolerance=1e-4):
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)


def command(*arguments, **options):
    return subprocess.run([sys.executable, "-m", *map(str, arguments)], capture_output=True, text=True, **options)


class Run:
    def __init__(self, path):
        self.path = Path(path).absolute()
        self.final = str(self.path / "final")

    @property
    def metrics(self):
        return read_jsonl(self.path / "metrics.jsonl")

    @property
    def samples(self):
        return read_jsonl(self.path / "samples.jsonl")

    @property
    def summary(self):
        return json.loads((self.path / "summary.json").read_text())

    @property
    def weights(self):
        """The trained weights of the last checkpoint, with any head."""
        folder = self.path / "checkpoints" / f"step-{self.summary['steps']}"
        if (folder / "weights.safetensors").exists():
            return load_file(folder / "weights.safetensors")
        parts = collections.defaultdict(list)  # FSDP divides the first axis, and the files sort by rank
        for file in sorted(folder.glob("shard-*")):
            for name, part in load_file(file).items():
                parts[name].append(part)
        return {name: torch.cat(of_name) for name, of_name in parts.items() if "/" not in name}


def counted(kind, method):
    """Return a context in which a class's method still works, and records its calls."""
    return patch.object(kind, method, autospec=True, side_effect=getattr(kind, method))


@contextlib.contextmanager
def objections():
    """Yield a list that gets the reason of each start-up check that fails, whatever is then printed."""
    reasons = []

    def noted(reason, error=None, make=attempt.Objection):
        reasons.append(reason)
        return make(reason, error)

    with patch.object(attempt, "Objection", noted):
        yield reasons


def template(name):
    return (TEMPLATES / f"{name}.jinja").read_text(encoding="utf-8")


def user(content, **more):
    return {"role": "user", "content": content, **more}


def bot(content, **more):
    return {"role": "assistant", "content": content, **more}


def call(name, arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def marked(renderer, row):
    """Return each of a row's answers after its prompt, as text with the scored spans in ⟦ ⟧."""
    texts = []
    for fork in row.forks:
        for answer in fork.answers:
            flags = [False] * len(fork.prompt) + (answer.loss_mask or [True] * len(answer))
            runs = itertools.groupby(zip(fork.prompt + answer.ids, flags, strict=True), key=lambda pair: pair[1])
            spans = [(scored, renderer.text([token for token, _ in run], special=True)) for scored, run in runs]
            texts.append("".join(f"⟦{text}⟧" if scored else text for scored, text in spans))
    return texts


def before_each_call(monkeypatch, name, action):
    """Have the function with this dotted name call `action` first."""
    function = pkgutil.resolve_name(name)

    def preceded(*args, **kwargs):
        action()
        return function(*args, **kwargs)

    monkeypatch.setattr(name, preceded)


def cached_bytes():
    return sum(path.stat().st_size for path in Path(".cache").rglob("*") if path.is_file())


def assert_same_run(found, expected):
    close(found.weights, expected.weights, 0)
    assert found.metrics == expected.metrics
    assert all(metrics["grad_norm"] > 0 for metrics in found.metrics)
    assert [(s["step"], s["response"]) for s in found.samples] == [(s["step"], s["response"]) for s in expected.samples]


def at_update(monkeypatch, number, action):
    """Call `action` just before an update. What it returns takes the place of the loss."""
    step, calls = Updater.step, itertools.count(1)

    def interrupted(self, loss):
        if next(calls) == number:
            loss = action() or loss
        return step(self, loss)

    monkeypatch.setattr(Updater, "step", interrupted)


def assert_same_metrics(found, stored):
    for new, old in zip(found, stored, strict=True):
        assert {key: new[key] for key in old} == pytest.approx(old, rel=1e-3, abs=1e-4)


def decoded(policy, requests, params, stops, rows=None, pages=100):
    """Sample from a paged cache with so many `rows`, or else in one static batch."""
    groups = [new_samples(request, params) for request in requests]
    if rows is None:
        decode_static_batch(policy.scorer, groups, params, Stops(stops))
    else:
        decoder = PagedDecoder(policy, PagedCache(policy))
        decoder.grow_to(pages, states=2 * rows)
        ContinuousBatch(decoder, Capacity(rows, prefill_tokens=512), params, Stops(stops)).finish(groups)
    return [[sample.completion() for sample in group] for group in groups]


@contextlib.contextmanager
def kept_for_backward():
    """Yield a dict that gets the bytes of each storage that autograd keeps."""
    storages, sizes = [], {}

    def note(tensor):
        storages.append(tensor.untyped_storage())  # so that no other takes its address
        sizes[storages[-1].data_ptr()] = storages[-1].nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        yield sizes


def with_tiny_models(code, tiny):
    """For an example of the manual that loads its model with transformers."""
    return code.replace("HuggingFaceTB/SmolVLM-256M-Instruct", tiny("idefics3"))
