"""The manual against the code: its examples run, with tiny models in place of the hub's, and its tables are current."""

import ast
import itertools
import re
import shlex

import pytest
import torch
import yaml
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks.random_models import Stack
from forktune import losses
from forktune.engine import load_config, run
from forktune.engine.cli import main as forktune
from forktune.engine.config import recipes, schema
from forktune.engine.config.loading import known_keys
from forktune.engine.training.memory import estimate
from forktune.models.io import locate
from tests.support import ROOT, write_text

PAGES = {path.name: path for path in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}


def text_of(page):
    return PAGES[page].read_text(encoding="utf-8")


def examples(page):
    blocks = re.findall(r"^```(python|yaml|bash)\n(.*?)^```", text_of(page), re.S | re.M)
    return [(language, code) for language, code in blocks if language != "bash" or code.startswith("forktune ")]


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)])
def test_examples_run(page, tiny, monkeypatch):
    twins = {"HuggingFaceTB/SmolLM2-135M-Instruct": tiny("llama"), "google/siglip-base-patch16-224": tiny("clip")}
    find = locate.find
    monkeypatch.setattr(locate, "find", lambda name, *args, **more: find(twins.get(name, name), *args, **more))
    for number, (language, code) in enumerate(examples(page)):
        if language == "python":
            exec(code, {"__name__": "example"})
        elif language == "yaml":
            assert run(load_config(write_text(f"{number}.yaml", code), ["train.steps=1"]))["steps"] == 1
        else:
            for line in code.splitlines():
                assert forktune(shlex.split(line)[1:]) == 0, line


def test_the_config_page_has_every_key_with_its_default():
    def defaults(section, prefix):
        found = {}
        for name, field in section.model_fields.items():
            if field.annotation is schema.Model or isinstance(field.default, schema.Section):
                found |= defaults(field.annotation, f"{name}.")
            else:
                found[prefix + name] = "required" if field.is_required() else field.default
        return found

    listed = dict(re.findall(r"^\| `([\w.]+)` \| `?(.*?)`? \|", text_of("config.md"), re.M))
    expected = defaults(schema.Config, "") | defaults(schema.Lora, "model.lora.")
    assert {key: yaml.safe_load(value) for key, value in listed.items()} == expected


def test_every_reward_key_loss_and_recipe_is_described():
    for key in (key.removeprefix("rewards.") for key in known_keys() if key.startswith("rewards.")):
        assert f"`{key}`" in text_of("rewards.md")
    for name in losses.__all__:
        assert name in text_of("losses.md")
    for name in recipes():
        assert f"`{name}`" in text_of("results.md")


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text_of(page)):
        target = PAGES[page].parent / file if file else PAGES[page]
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize(
    ("package", "forbidden"),
    [("losses", "data models engine"), ("data", "models engine losses"), ("models", "engine losses"), ("engine", "")],
)
def test_imports_run_one_way(package, forbidden):
    nodes = [node for file in (ROOT / package).rglob("*.py") for node in ast.walk(ast.parse(file.read_bytes()))]
    names = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    names += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [alias.name for node in nodes if getattr(node, "module", None) == "forktune" for alias in node.names]
    packages = {name.removeprefix("forktune.").partition(".")[0] for name in names}
    assert not packages & {*forbidden.split(), "trl", "benchmarks", "tests"}


def test_the_memory_table_is_what_the_estimate_gives():
    shapes = {"8B": (4096, 14336, 32, 32), "70B": (8192, 28672, 80, 64)}
    ways = {
        "all weights, sharded": ["train.shard=true"],
        "LoRA, sharded": ["train.shard=true", "model.lora={}"],
        "LoRA on 4 bits, DDP": ["model.lora={}", "model.quantize=4bit"],
    }
    for (size, shape), (way, overrides) in itertools.product(shapes.items(), ways.items()):
        with torch.device("meta"):
            model = LlamaForCausalLM(LlamaConfig(**Stack(*shape).settings, num_key_value_heads=8, vocab_size=128_256))
        config = load_config({"model": {"name": size}}, [*overrides, "train.gradient_checkpointing=true"])
        needs = [estimate(config, model, devices, value_bytes=2) for devices in (1, 8, 64)]
        cells = " | ".join(f"{(one.fixed + 4096 * one.per_token) / 2**30:.0f}" for one in needs)
        assert f"| {size} | {way} | {cells} |" in text_of("scaling.md")
