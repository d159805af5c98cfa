"""Nothing stale is ever used: by a cache, by resuming, or by a command on a run."""

import errno
import json
import os
import random
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file, save_file

from forktune import InputError, load_config, run
from forktune.data.rendering.renderer import Renderer
from forktune.engine.cli import main as forktune
from forktune.engine.errors import RunFailure
from forktune.engine.reports.samples import side_by_side
from forktune.engine.store.folder import RunFolder
from forktune.migration import fingerprints as migrated_fingerprints
from forktune.models.files import fingerprints, locate
from forktune.models.loaded_model import LoadedModel
from forktune.models.scoring.scorer import ScoringModel
from tests import support
from tests.support import LORA, PPO, Run, assert_same_run, at_update, close, counted, pairs, write_jsonl, write_text


def rewrite(path, content):
    """Put other bytes in a file, and its old date back."""
    status = Path(path).stat()
    Path(path).write_bytes(content)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def nudge_weights(path, part, seed=0):
    weights, generator = load_file(path), torch.Generator().manual_seed(seed)
    nudged = {
        name: value + 0.05 * torch.randn(value.shape, generator=generator) if part in name else value
        for name, value in weights.items()
    }
    assert any(part in name for name in weights)
    save_file(nudged, "nudged.safetensors", {"format": "pt"})
    rewrite(path, Path("nudged.safetensors").read_bytes())


class Inputs:
    """A MODPO run from an adapter on a vision model, which uses every cache. Each method changes one input in place."""

    def __init__(self, tiny, adapter, seed):
        self.rng = random.Random(seed)
        for name in ("model", "reference"):
            shutil.copytree(tiny("llava"), name)
        shutil.copytree(tiny("classifier"), "judge")
        shutil.copytree(adapter, "adapter", ignore=shutil.ignore_patterns("base_*", "*token*", "*proc*", "chat_*"))
        settings = json.loads(Path("adapter/adapter_config.json").read_text())
        write_text("adapter/adapter_config.json", json.dumps(settings | {"base_model_name_or_path": "./model"}))
        self.rows = pairs("llava", 2)
        write_jsonl("rows.jsonl", self.rows)
        rewards = [{"type": "classifier", "name": "./judge", "target": "good"}]
        self.config = {
            "method": "modpo",
            "model": {"name": "./adapter", "lora": {"r": 2}, "reference": self.rng.choice([None, "./reference"])},
            "data": {"train": "rows.jsonl"},
            "rewards": rewards,
            "loss": {"weights": [0.5, 0.5]},
            "train": {"learning_rate": 0.01, "layout": "padded"},
        }

    def data_bytes(self):
        self.rng.choice(self.rows)[self.rng.choice(["prompt", "chosen", "rejected"])] += self.rng.choice("abc")
        rewrite("rows.jsonl", Path(write_jsonl("new.jsonl", self.rows)).read_bytes())

    def media_bytes(self):
        rewrite(self.rows[0]["images"][0], Path(support.picture(self.rng.randrange(100, 10**6), (24, 56))).read_bytes())

    def template(self):
        path = Path("model/chat_template.jinja")
        rewrite(path, self.rng.choice([b"Hark. ", b"Look. "]) + path.read_bytes())

    def adapter(self):
        nudge_weights("adapter/adapter_model.safetensors", "lora_B", self.rng.randrange(10**6))

    def tower(self):
        nudge_weights("model/model.safetensors", "vision_tower", self.rng.randrange(10**6))

    def dtype(self):
        self.config["model"]["dtype"] = "float32" if self.config["model"].get("dtype") == "bfloat16" else "bfloat16"

    def reference(self):
        self.config["model"]["reference"] = "./reference"
        nudge_weights("reference/model.safetensors", "language_model", self.rng.randrange(10**6))

    def reward_model(self):
        nudge_weights("judge/model.safetensors", "", self.rng.randrange(10**6))

    def image_settings(self):
        settings = json.loads(Path("model/processor_config.json").read_text())
        settings["image_processor"]["image_mean"] = [self.rng.random()] * 3
        rewrite("model/processor_config.json", json.dumps(settings).encode())

    CHANGES = (data_bytes, media_bytes, template, adapter, tower, dtype, reference, reward_model, image_settings)

    def train(self, cache, monkeypatch):
        monkeypatch.setenv("FORKTUNE_CACHE", str(Path(cache).absolute()))
        shutil.rmtree("out", ignore_errors=True)
        run(load_config(self.config, ["output_dir=out"]))
        return Run("out").metrics, Run("out").weights


# With the first of these seeds, one row changes and its neighbour would round differently in a batch of its own.
@pytest.mark.parametrize("seed", range(3, 3 + int(os.environ.get("FORKTUNE_TEST_SEEDS", 1))))
def test_after_any_one_change_a_warm_cache_equals_an_empty_one(train, tiny, monkeypatch, seed):
    inputs = Inputs(tiny, train("llava", "method=sft", LORA, "train.steps=1").final, seed)
    earlier, _ = inputs.train("warm", monkeypatch)
    assert {path.name for path in Path("warm").iterdir()} == {"rows", "scores", "towers"}
    for number, change in enumerate(inputs.rng.sample(Inputs.CHANGES, len(Inputs.CHANGES))):
        change(inputs)
        metrics, weights = inputs.train("warm", monkeypatch)
        expected_metrics, expected_weights = inputs.train(f"empty-{number}", monkeypatch)
        assert metrics == expected_metrics != earlier, change.__name__
        close(weights, expected_weights, 0)
        earlier = metrics


def test_a_full_tune_from_an_adapter_with_a_trained_tower_neither_reads_nor_spoils_the_bases_outputs(train):
    rows, one_step = pairs("llava", 1), "train.steps=1"
    start = train("llava", LORA, "model.train_encoder=true", one_step, rows=rows).final
    expected = train("llava", f"model.name={start}", one_step, rows=rows)
    shutil.rmtree(".cache")
    of_base = train("llava", one_step, rows=rows)
    assert_same_run(train("llava", f"model.name={start}", one_step, rows=rows), expected)
    shutil.rmtree(".cache/scores")
    assert_same_run(train("llava", one_step, rows=rows), of_base)


def test_a_damaged_score_is_computed_again_once(train, capsys):
    expected = train("llama", LORA)
    damaged = next(Path(".cache/scores").glob("*/*"))
    damaged.write_bytes(damaged.read_bytes().replace(b"[-", b"[+", 1))
    with counted(LoadedModel, "as_frozen") as passes:
        for _ in range(2):
            assert_same_run(train("llama", LORA), expected)
    assert passes.call_count == 1 and capsys.readouterr().err.count("is damaged") == 1


@pytest.mark.parametrize("disturbance", ["deleted", "rewritten by check", "limited to nothing"])
def test_a_job_goes_on_whatever_happens_to_its_cache(configure, monkeypatch, disturbance):
    rows = [pair | {"image": f"data:x;base64,{support.base64_picture(n)}"} for n, pair in enumerate(pairs(count=4))]
    rows[0]["image"] = support.picture(0)
    file, settings = configure("llava", rows), [LORA, "train.batch_size=1", "data.eval=0.25", "train.eval_samples=1"]
    run(load_config(file, [*settings, "output_dir=whole"]))
    shutil.rmtree(".cache")

    def disturb():
        if disturbance == "deleted":
            shutil.rmtree(".cache")
        else:
            Path(rows[0]["image"]).touch()  # which makes the cached rows look out of date
            assert forktune(["check", file, *settings]) == 0

    if disturbance == "limited to nothing":
        monkeypatch.setenv("FORKTUNE_CACHE_GB", "0")
    else:
        at_update(monkeypatch, 1, disturb)
    run(load_config(file, [*settings, "output_dir=out"]))
    assert_same_run(Run("out"), Run("whole"))
    assert (support.cached_bytes() == 0) == (disturbance == "limited to nothing")


def test_a_warm_cache_that_is_read_only_is_used(train, configure, monkeypatch, capsys):
    file = configure("llava")
    run(load_config(file, [LORA, "output_dir=first"]))

    def refusing(function, writes=lambda *args: True):  # permissions would not stop root
        def refuse(path, *args, **kwargs):
            if "/.cache" in str(path) and writes(*args):
                raise OSError(errno.EROFS, "Read-only file system", str(path))
            return function(path, *args, **kwargs)

        return refuse

    for name in ("mkdir", "utime", "unlink", "rename", "replace"):
        monkeypatch.setattr(os, name, refusing(getattr(os, name)))
    monkeypatch.setattr(os, "open", refusing(os.open, lambda flags, *more: flags & (os.O_WRONLY | os.O_RDWR)))
    monkeypatch.setattr(Path, "open", refusing(Path.open, lambda mode="r", *more: "w" in mode))
    with counted(Renderer, "row") as checked, counted(LoadedModel, "as_frozen") as passes:
        run(load_config(file, [LORA, "output_dir=second"]))
    assert_same_run(Run("second"), Run("first"))
    assert not checked.called and not passes.called and "Warning" not in capsys.readouterr().err
    assert train("llava", LORA, rows=pairs("llava", 2)).summary["rows_used"] == 2
    assert capsys.readouterr().err.count("cannot be written (Read-only file system)") == 1


@pytest.mark.parametrize(
    ("family", "key", "file", "named"),
    [
        ("llama", "model.reference=./{}", "model.safetensors", "reference model's weights"),
        ("classifier", "rewards=[{{type: classifier, name: ./{}, target: 1}}]", "model.safetensors", "r's weights"),
        ("classifier", "rewards=[{{type: classifier, name: ./{}, target: 1}}]", "chat_template.jinja", "chat template"),
    ],
)
def test_resuming_refuses_a_changed_reference_or_reward_model_but_lets_it_move(train, tiny, family, key, file, named):
    settings = ("llama", *PPO, "output_dir=out")
    shutil.copytree(tiny(family), "other")
    train(*settings, key.format("other"), "train.steps=1")
    shutil.copytree("other", "moved")
    if file.endswith(".jinja"):
        write_text(f"other/{file}", "{{ messages[-1].content }}")
    else:
        nudge_weights(f"other/{file}", "")
    with pytest.raises(InputError, match=f"{named} had other content"):
        train(*settings, key.format("other"), "train.steps=2")
    assert train(*settings, key.format("moved"), "train.steps=2").summary["steps"] == 2


def test_resuming_refuses_other_class_pictures(train, tiny):
    Path("classes/owl").mkdir(parents=True)
    shutil.copy(support.picture(0), "classes/owl/0.png")
    reward = f"rewards=[{{type: clip, name: {tiny('clip')}, images: classes}}]"
    settings = ("llama", *PPO, reward, "data.train={templates: ['A {class}?'], classes: classes}", "output_dir=out")
    train(*settings)
    shutil.copy(support.picture(1), "classes/owl/0.png")
    with pytest.raises(InputError, match="reward clip's pictures had other content"):
        train(*settings, "train.steps=2")


def test_a_hub_snapshot_that_gained_files_resumes(train, tiny, monkeypatch):
    commit = "c" * 40
    snapshot = shutil.copytree(tiny("llama"), Path("hub/models--lab--tiny/snapshots", commit))
    write_text("hub/models--lab--tiny/refs/main", commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(Path("hub").absolute()))
    settings = ("llama", "model.name=lab/tiny", "output_dir=out")
    train(*settings, "train.steps=1")
    for name in ("pytorch_model.bin", "consolidated.safetensors", "convert.py"):  # as another tool would fetch them
        write_text(snapshot / name, "not loaded")
    assert train(*settings, "train.steps=2").summary["steps"] == 2


def test_a_models_fingerprint_follows_its_shards_and_its_code_and_accepts_the_first_releases(tiny):
    support.plain_model(tiny("llama")).save_pretrained("model", max_shard_size="50KB")
    config = json.loads(Path("model/config.json").read_text()) | {"auto_map": {"AutoModel": "net.Net"}}
    files = {"config.json": json.dumps(config), "net.py": "from .layers import Layer\n", "layers.py": "", "tool.py": ""}
    for name, text in files.items():
        write_text(f"model/{name}", text)
    location = locate.find("./model", trust_remote_code=True)
    assert location.fingerprint(migrated_fingerprints.of_model) != location.fingerprint()
    assert location.has_fingerprint(location.fingerprint(migrated_fingerprints.of_model))
    seen = [fingerprints.of_model(Path("model"))]
    for name in ("tool.py", "layers.py", sorted(Path("model").glob("model-*"))[-1].name):
        write_text(f"model/{name}", "# changed")
        seen.append(fingerprints.of_model(Path("model")))
    assert seen[0] == seen[1] and len(set(seen)) == 3


def test_a_run_that_was_extended_and_stopped_exports_the_step_that_it_names(train, monkeypatch, capsys):
    settings = ("llama", "data.eval=0.25", "output_dir=out", "train.eval_every=1")
    finished = train(*settings, "train.steps=2")
    weights, figure = finished.weights, finished.summary["eval_after"]["eval/loss"]
    at_update(monkeypatch, 2, lambda: float("nan"))
    with pytest.raises(RunFailure, match="saved at step 3"):
        train(*settings, "train.steps=9")
    assert forktune(["export", "out", "exported"]) == 0
    said, card = capsys.readouterr().err, Path("exported/README.md").read_text()
    assert "model of step 2, where the run last finished" in said and "stopped after step 3" in said
    assert "after step 2." in card and f"{figure:.4g}" in card
    assert yaml.safe_load(card.partition("```yaml")[2].partition("```")[0])["train"]["steps"] == 2
    close({f"model.{key}": value for key, value in load_file("exported/model.safetensors").items()}, weights, 0)


def test_after_the_data_moved_the_report_still_has_the_tuned_answers(train):
    write_jsonl("here/rows.jsonl", [pair | {"image": f"{n}.png"} for n, pair in enumerate(pairs())])
    for n in range(8):
        shutil.move(support.picture(n), "here")
    settings = ("llava", LORA, "data.eval=0.25", "output_dir=out")
    train(*settings, "data.train=here/rows.jsonl", "train.steps=1")
    Path("here").rename("there")
    resumed = train(*settings, "data.train=there/rows.jsonl", "train.steps=2")
    tuned = [sample["response"] for sample in resumed.samples if sample["step"] == 2]
    assert [pair.after["response"] for pair in side_by_side(RunFolder("out"), 9, step=2)] == tuned and all(tuned)
    assert '<img src="data:image' in Path("out/report.html").read_text()


def test_a_known_row_beside_a_new_one_gets_the_reference_scores_of_an_empty_cache(train, monkeypatch):
    rows, settings, forward = (
        pairs(count=6),
        ("llama", "train.layout=padded", "train.batch_size=6"),
        ScoringModel.forward,
    )

    def rounding_by_the_pass(self, forks, *more, **named):  # as a GPU's kernels do, chosen by the shapes
        scores = forward(self, forks, *more, **named)
        return scores._replace(logprobs=scores.logprobs * (1 + 1e-6 * len(forks)))

    monkeypatch.setattr(ScoringModel, "forward", rounding_by_the_pass)
    train(*settings, "train.micro_batch_tokens=1", rows=rows[1:])  # each row alone
    for _ in range(2):  # the second time, all of it is cached
        assert train(*settings, rows=rows).metrics[0]["rewards/chosen"] == 0
