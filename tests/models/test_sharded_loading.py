"""A sharded mixture of experts, which no rank may hold whole while it loads."""

import ctypes
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from forktune.data.errors import InputError
from forktune.engine.distributed.process_group import ProcessGroup
from forktune.models import placement
from forktune.models.build import build_model
from forktune.models.files import locate
from forktune.models.options import Runtime, Trainable
from tests.engine.ranks import on_ranks, on_two_ranks
from tests.models.test_quantization import in_fp8, in_mxfp4
from tests.support import ROOT, close, plain_model

pytestmark = pytest.mark.slow

_M_MMAP_THRESHOLD = -3


def sharded(folder, dtype=torch.float32):
    runtime = Runtime(torch.device("cpu"), dtype, weights_mesh=ProcessGroup(shard=True).weights_mesh)
    return build_model(locate.find(folder), Trainable(), runtime)


def resident_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def test_loading_on_four_ranks_adds_less_than_half_of_the_model_to_each(tiny):
    small = tiny("qwen3_moe")
    shutil.copytree(small, "large")
    config = transformers.AutoConfig.from_pretrained(small).to_dict()
    config |= {"num_hidden_layers": 24, "hidden_size": 256, "moe_intermediate_size": 1024, "num_local_experts": 8}
    with torch.device("meta"):
        model = transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(**config))
    model.bfloat16().to_empty(device="cpu").save_pretrained("large")
    del model
    size = Path("large/model.safetensors").stat().st_size
    assert size > 2**28
    # A new interpreter has no freed heap, in which the ranks' weights could lie unseen.
    code = f"from tests.models.test_sharded_loading import measure; measure({small!r}, {size})"
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-3000:]


def measure(small, size):
    def work(rank):
        # glibc gives freed blocks back if they are over 32 MiB, as a real model's experts are. These are smaller.
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**17)
        sharded(small, torch.bfloat16)  # so that the libraries' own pages are there already
        Path("/proc/self/clear_refs").write_text("5")  # the peak starts anew
        before = resident_bytes("VmRSS")
        sharded("large", torch.bfloat16)
        assert 0.2 < (resident_bytes("VmHWM") - before) / size < 0.5

    assert on_ranks(4, work) == [0] * 4


@pytest.mark.parametrize(("family", "store"), [("qwen3_moe", None), ("qwen3_moe", in_fp8), ("gpt_oss", in_mxfp4)])
def test_the_experts_have_their_stored_values(tiny, family, store):
    folder, plain = store(tiny(family)) if store else (tiny(family), plain_model(tiny(family)))

    def work(rank):
        weights = placement.gathered(sharded(folder).scorer.model.named_parameters(), keep=True)
        close(weights, dict(plain.named_parameters()), 1e-6)

    assert on_two_ranks(work) == [0, 0]


def test_a_missing_expert_is_refused(tiny):
    shutil.copytree(tiny("qwen3_moe"), "broken")
    weights = load_file("broken/model.safetensors")
    del weights["model.layers.1.mlp.experts.2.down_proj.weight"]
    save_file(weights, "broken/model.safetensors", {"format": "pt"})

    def work(rank):
        with pytest.raises(InputError, match=r"lacks some of the experts of model\.layers\.1"):
            sharded("broken")

    assert on_two_ranks(work) == [0, 0]
