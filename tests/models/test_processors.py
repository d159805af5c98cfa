"""`model.processor` takes effect and is saved, and a model that cannot be trained is refused before any row."""

import json
import shutil
from pathlib import Path

import pytest
import transformers
from PIL import Image

from forktune.data.errors import InputError
from forktune.engine.cli import main as forktune
from forktune.models.files import locate
from forktune.models.io.processors import load_processor
from tests.support import LORA, picture, read_json, write_text

STORED_FORMS = {
    "size": {"size": {"shortest_edge": 256, "longest_edge": 65_536}},
    "pixels": {"min_pixels": 256, "max_pixels": 65_536},  # as Qwen2-VL was published
}


@pytest.fixture(params=STORED_FORMS)
def qwen(request, tiny):
    pytest.importorskip("torchvision")
    shutil.copytree(tiny("qwen2_vl_whole"), "qwen")
    settings = read_json("qwen/processor_config.json")
    del settings["image_processor"]["size"]
    write_text("qwen/preprocessor_config.json", json.dumps(settings["image_processor"] | STORED_FORMS[request.param]))
    Path("qwen/processor_config.json").unlink()
    return "./qwen"


def pixels_seen(processor, side):
    grid = processor(text=["<|image_pad|>"], images=[Image.new("RGB", (side, side))])["image_grid_thw"][0]
    return int(grid[1] * grid[2]) * processor.image_processor.patch_size**2


@pytest.mark.parametrize(
    ("settings", "least", "most"),
    [
        ({}, 256, 65_536),
        ({"max_pixels": 1024}, 256, 1024),
        ({"min_pixels": 1024, "max_pixels": 4096}, 1024, 4096),
        ({"size": {"shortest_edge": 64, "longest_edge": 1024}}, 64, 1024),
        ({"size": {"longest_edge": 1024}}, 256, 1024),
    ],
)
def test_qwens_bounds_on_pixels_hold_and_are_saved(qwen, settings, least, most):
    ours = load_processor(locate.find(qwen), settings)
    ours.save_pretrained("saved")
    plain = transformers.AutoProcessor.from_pretrained(qwen, min_pixels=least, max_pixels=most)
    for processor in (ours, plain, transformers.AutoProcessor.from_pretrained("saved")):
        assert [pixels_seen(processor, side) for side in (8, 512)] == [least, most]
    assert "max_pixels" not in read_json("saved/tokenizer_config.json")


def test_an_export_keeps_max_pixels(qwen, train):
    rows = [{"prompt": "What?", "completion": "Noise.", "image": picture(0, (128, 128))}]
    run = train("llava", f"model.name={qwen}", "method=sft", LORA, "model.processor={max_pixels: 1024}", rows=rows)
    assert forktune(["export", str(run.path), "exported"]) == 0
    for folder in (run.final, "exported"):
        assert pixels_seen(transformers.AutoProcessor.from_pretrained(folder), 512) == 1024


def test_max_pixels_is_refused_by_a_processor_that_would_ignore_it(tiny):
    with pytest.raises(InputError, match=r"model\.processor\.max_pixels is not a setting .* data\.max_pixels"):
        load_processor(locate.find(tiny("llava")), {"max_pixels": 1024})


@pytest.mark.parametrize("kind", ["speech_to_text", "t5", "bart"])
def test_check_refuses_an_encoder_decoder_model(tiny, configure, capsys, kind):
    shutil.copytree(tiny("llama"), "model")
    transformers.AutoConfig.for_model(kind).save_pretrained("model")
    assert forktune(["check", configure("llama"), "model.name=./model"]) == 2
    assert f"is an encoder-decoder model ({kind})" in " ".join(capsys.readouterr().err.split())
