"""The manual against the code: its examples run, with tiny models in place of the hub's, and its tables are current."""

import itertools
import json
import re
import runpy
import shlex
import shutil
from pathlib import Path
from unittest.mock import Mock

import pytest
from safetensors.torch import load_file
from transformers import LlamaConfig

from benchmarks.random_models import Stack
from forktune import losses
from forktune.engine import load_config, run
from forktune.engine.cli import main as forktune
from forktune.engine.config import reference, reward_schema
from forktune.engine.loading.memory import RowSizes, estimate
from forktune.engine.loading.model_plan import plan_training
from forktune.models.files import locate
from tests.models.test_scoring import FAMILIES
from tests.models.test_video import FAMILIES as VIDEO_FAMILIES
from tests.support import ROOT, clip, plain_model, with_tiny_models, write_text
from tests.tiny import MEDIA_FAMILIES
from tests.twins import TWINS, Twin

PAGES = {path.name: path for path in (ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md")}
PAGES |= {str(path.relative_to(ROOT / "docs")): path for path in sorted((ROOT / "docs").rglob("*.md"))}
TUTORIALS = [page for page in PAGES if page.startswith("tutorials/")]


def text_of(page):
    return PAGES[page].read_text(encoding="utf-8")


def examples(page):
    blocks = re.findall(r"^```(python|yaml|bash)\n(.*?)^```", text_of(page), re.S | re.M)
    return [(language, code) for language, code in blocks if language != "bash" or code.startswith("forktune ")]


@pytest.fixture
def tiny_hub(tiny, monkeypatch):
    families = {
        "HuggingFaceTB/SmolLM2-135M-Instruct": "llama",
        "HuggingFaceTB/SmolLM2-360M-Instruct": "wider",
        "HuggingFaceTB/SmolVLM-256M-Instruct": "idefics3",
        "openai/whisper-tiny": "whisper",
        "./whisper-smollm2": "qwen2_audio",
    }
    find = locate.find
    monkeypatch.setattr(
        locate,
        "find",
        lambda name, *args, **more: find(tiny(families[name]) if name in families else name, *args, **more),
    )


@pytest.mark.slow
@pytest.mark.parametrize("page", TUTORIALS)
def test_a_tutorial_runs_in_its_folder(page, tiny_hub, monkeypatch):
    """The recordings are made here in place of a clone, and `assemble` has a test of its own."""
    for line in "".join(re.findall(r"^```bash\n(.*?)^```", text_of(page), re.S | re.M)).splitlines():
        program, *arguments = shlex.split(line)
        if program == "cd":
            shutil.copytree(ROOT / arguments[0], ".", dirs_exist_ok=True, ignore=shutil.ignore_patterns("runs", "fsdd"))
        elif program == "git":
            Path("fsdd/recordings").mkdir(parents=True)
            for digit in range(6):
                Path(clip(digit)).rename(f"fsdd/recordings/{digit}_speaker{digit % 3}_0.wav")
        elif program == "python":
            monkeypatch.setattr("sys.argv", arguments)
            runpy.run_path(arguments[0])
        elif arguments[0] != "assemble":
            assert forktune([*arguments, *(["train.steps=1", "train.epochs=1"] * (arguments[0] == "train"))]) == 0, line


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if examples(page) and page not in TUTORIALS])
def test_examples_run(page, tiny, tiny_hub):
    for number, (language, code) in enumerate(examples(page)):
        if language == "python":
            exec(with_tiny_models(code, tiny), {"__name__": "example"})
        elif language == "yaml":
            assert run(load_config(write_text(f"{number}.yaml", code), ["train.steps=1"]))["steps"] == 1
        else:
            for line in code.splitlines():
                assert forktune(shlex.split(line)[1:]) == 0, line


def test_the_config_page_is_what_the_schema_gives():
    assert text_of("config.md") == reference.page(), "Run: python -m forktune.engine.config.reference > docs/config.md"


def test_an_editor_gets_help_for_every_key(capsys):
    assert forktune(["schema"]) == 0
    printed = json.loads(capsys.readouterr().out)
    for section in (printed, *printed["$defs"].values()):
        assert [key for key, value in section["properties"].items() if not value.get("description")] == []
    assert "beta" in printed["$defs"]["Loss"]["properties"]


def test_every_reward_and_loss_is_described():
    for name in reward_schema.reward_types():
        assert f"`{name}`" in text_of("rewards.md")
    for name in losses.__all__:
        assert re.search(rf"(`|losses\.){name}[`(]", text_of("python.md")), name


def test_troubleshooting_quotes_real_messages():
    sources = [path for folder in ("engine", "models", "data") for path in (ROOT / folder).rglob("*.py")]
    code = "".join(path.read_text(encoding="utf-8") for path in sources)
    for cell in re.findall(r"^\| (`.*?) \|", text_of("troubleshooting.md"), re.M):
        assert [quote for quote in re.findall("`(.*?)`", cell) if quote not in code] == []


def test_the_manual_stays_short():
    own = set(PAGES) - {"config.md", "CONTRIBUTING.md", "CHANGELOG.md"}
    assert sum(len(text_of(page).split()) for page in own) < 22_000


TWINS_OF_ROW = {
    "Llama 2 and 3, SmolLM2": "llama llama3",
    "Mistral, Mixtral": "mistral mixtral",
    "Mistral with only `tekken.json`": "mistral_tekken",
    "Qwen3, Qwen3-MoE, Qwen2-MoE": "qwen3 qwen3_moe qwen2_moe",
    "text-only Qwen3.5": "qwen3_5_text",
    "text-only Gemma 2, 3, 3n and 4": "gemma2 gemma3_text gemma3n_text gemma4_text",
    "gpt-oss": "gpt_oss",
    "Phi-4, Phi-4-mini": "phi4 phi4_mini",
    "Granite 3 and 4": "granite granite4_dense granite4_hybrid",
    "OLMo 2 and 3": "olmo2 olmo3",
    "GPT-2": "gpt2",
    "LFM2": "lfm2",
    "BLOOM": "bloom",
    "LLaVA, LLaVA-NeXT": "llava llava_next",
    "LLaVA-OneVision": "llava_onevision",
    "Idefics2, Idefics3, SmolVLM": "idefics2 idefics3",
    "PaliGemma, Gemma 3": "paligemma gemma3",
    "Mistral 3": "mistral3",
    "InternVL": "internvl",
    "Qwen2-VL, Qwen2.5-VL, Qwen3-VL": "qwen2_vl_whole qwen2_5_vl qwen3_vl",
    "Qwen3.5": "qwen3_5",
    "Gemma 4 31B": "gemma4_31b",
    "Gemma 3n, Gemma 4 E2B and 12B": "gemma3n gemma4_e2b gemma4_12b",
    "Qwen2.5-Omni": "qwen2_5_omni qwen2_5_omni_thinker",
    "Qwen2-Audio": "qwen2_audio",
    "Voxtral": "voxtral",
    "SmolVLM2": "smolvlm",
    "Whisper": "whisper",
}


def test_the_table_of_families_is_what_the_twins_are_tested_for():
    tested = TWINS | {"whisper": Twin(None, ("audio",), "padded")}
    for name in (*VIDEO_FAMILIES, "qwen2_5_omni_thinker"):
        tested[name] = tested[name]._replace(media=(*tested[name].media, "video"))
    for name in {*FAMILIES, "bloom"} - {"qwen2_vl", *TWINS}:  # that one has no processor
        media = ("audio",) if name == "qwen2_audio" else ("image",) * (name in MEDIA_FAMILIES)
        tested[name] = Twin(None, media, "padded" if name == "bloom" else "shared")
    words = {"image": "images", "audio": "audio", "video": "video"}
    extras = {"torchvision": "`vision`", "timm": "`vision`", "num2words": "`vision`", "mistral_common": "`mistral`"}

    assert {name for name, twin in tested.items() if twin.layout == "padded"} == {"bloom", "whisper"}
    table = text_of("models.md").partition("| Takes | Extra | Families |\n")[2].partition("\n\n")[0]
    for line in table.splitlines()[1:]:
        *cells, families = (cell.strip() for cell in line.split("|")[1:-1])
        for name in " ".join(TWINS_OF_ROW[family] for family in families.split("; ")).split():
            twin = tested.pop(name)
            extra = ", ".join({extras[package] for package in twin.needs})
            assert cells == [", ".join(words[kind] for kind in twin.media) or "text", extra], name
    assert list(tested) == []


def test_the_architecture_page_names_real_files_and_every_patch():
    named = set(
        re.findall(
            r"`((?:engine|models|data|losses|tests|forktune)/[\w/]+\.py)`",
            text_of("architecture.md") + text_of("CONTRIBUTING.md"),
        )
    )
    assert [path for path in named if not (ROOT / path).exists()] == []
    patches = {str(path.relative_to(ROOT)) for path in (ROOT / "models/patches").glob("[!_]*.py")}
    assert patches <= named


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text_of(page)):
        target = PAGES[page].parent / file if file else PAGES[page]
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def estimated(config, devices, value_bytes):
    plan = plan_training(config, locate.find(config.model.name), Mock())
    return [estimate(plan, config.train, count, value_bytes, RowSizes(4096)) for count in devices]


def test_the_memory_table_is_what_the_estimate_gives():
    shapes = {"8B": (4096, 14336, 32, 32), "70B": (8192, 28672, 80, 64)}
    ways = {
        "all weights, sharded": ["train.shard=true"],
        "LoRA, sharded": ["train.shard=true", "model.lora={}"],
        "LoRA on 4 bits, DDP": ["model.lora={}", "model.quantize=4bit"],
    }
    for (size, shape), (way, overrides) in itertools.product(shapes.items(), ways.items()):
        LlamaConfig(**Stack(*shape).settings, num_key_value_heads=8, vocab_size=128_256).save_pretrained(size)
        config = load_config({"model": {"name": size}}, [*overrides, "train.gradient_checkpointing=true"])
        needs = estimated(config, devices=(1, 8, 64), value_bytes=2)
        cells = " | ".join(f"{(one.fixed + 4096 * one.per_token) / 2**30:.0f}" for one in needs)
        assert f"| {size} | {way} | {cells} |" in text_of("scaling.md")


def test_the_estimate_counts_the_bytes_of_a_real_runs_weights_and_optimizer(train, tiny):
    for overrides in ([], ["model.lora={r: 4}"]):
        finished = train("llama", *overrides)
        slots = load_file(next(finished.path.glob("checkpoints/*/optimizer.safetensors")))
        trained = sum(weight.nbytes for weight in finished.weights.values())
        moments = sum(slot.nbytes for name, slot in slots.items() if not name.endswith("/step"))
        model = plain_model(tiny("llama"))
        base = sum(parameter.nbytes for parameter in model.parameters())
        (needs,) = estimated(load_config(finished.path / "config.yaml"), devices=[1], value_bytes=4)
        assert needs.training == trained + moments  # a gradient is as large as its weight
        assert (needs.weights, needs.reference) == ((base + trained, 0) if overrides else (base, base))
