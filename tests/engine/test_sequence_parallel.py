"""Rows that several ranks share, and weights that are sharded within a node, against one process."""

import functools
import gc
import shutil
import weakref
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from forktune.data.errors import InputError
from forktune.data.fork import Fork
from forktune.engine import check, load_config, run
from forktune.engine.distributed.process_group import ProcessGroup
from forktune.engine.distributed.updater import Updater
from forktune.engine.store import shards
from forktune.models import families
from forktune.models.placement import local
from forktune.models.scoring.sequence_parallel import IdleFork
from tests import support
from tests.engine.ranks import on_ranks, on_two_ranks
from tests.models.test_scoring import EVERYTHING, policy_for
from tests.support import LORA, PPO, SGD, VARIED_REWARD, Run, close

pytestmark = pytest.mark.slow

# Seven rows train in batches of 3, 3 and 1, so a group's ranks have unlike numbers of passes, or none.
COMMON = [*SGD, "train.batch_size=3", "train.micro_batch_tokens=20", "data.eval=0.3"]
CASES = {
    "sft": ("gpt2", "method=sft", "train.gradient_checkpointing=true", "train.offload_activations=true"),
    "dpo": ("llava", "model.train_projector=true", "model.train_encoder=true"),
    "dapo": ("llama", "method=dapo", VARIED_REWARD, "rollout={max_new_tokens: 8, samples_per_prompt: 3}", LORA,
             "rollout.mask_truncated=false"),
    "ppo": ("llama", *PPO, VARIED_REWARD),
    "reward": ("llama", "method=reward", LORA),
    "experts": ("mixtral",),
    "distill": ("llama", "method=distill", "rollout.max_new_tokens=6", "teacher.prompt='Hint: {prompt}'"),
}  # fmt: skip
# The ranks, those in a node, `train.shard`, and the cases.
MESHES = {
    "two": (2, 2, "false", ["sft", "dpo", "dapo", "ppo", "reward", "experts", "distill"]),
    "four-in-two-nodes": (4, 2, "node", ["sft", "dpo", "dapo"]),
}


def stored_weights(path, step):
    folder = Path(path, "checkpoints", f"step-{step}")
    if (folder / "weights.safetensors").exists():
        return load_file(folder / "weights.safetensors")
    reader = shards.Reader(folder)
    weights = {name: torch.empty(shape) for name, shape in reader.shapes.items() if "/" not in name}
    reader.read_into(weights)
    return weights


def train_all(configs, share, rank):
    step = Updater.step

    def checking(self, loss):
        parameters = list(self.policy.scorer.parameters())
        held = sum(local(one).numel() for one in parameters) / sum(one.numel() for one in parameters)
        assert self.policy.plan.slices_rows and held == pytest.approx(share, abs=0.02)
        return step(self, loss)

    Updater.step = checking
    for config in configs:
        run(config)
        gc.freeze()  # as in conftest.py


@pytest.mark.parametrize("mesh", MESHES)
def test_ranks_that_share_rows_match_one_process_and_resume_on_another_mesh(configure, mesh):
    ranks, in_a_node, shard, names = MESHES[mesh]
    files = {name: configure(CASES[name][0], support.pairs(CASES[name][0], 10)) for name in names}

    def config(name, folder, *more):
        return load_config(files[name], [*COMMON, *CASES[name][1:], f"output_dir={folder}/{name}", *more])

    configs = [config(name, "many", "train.sequence_parallel=2", f"train.shard={shard}") for name in names]
    work = functools.partial(train_all, configs, 0.5 if shard == "node" else 1)
    assert on_ranks(ranks, work, in_a_node) == [0] * ranks
    for name in names:
        run(config(name, "one"))
        one, many = Run(f"one/{name}"), Run(f"many/{name}")
        assert one.metrics[-1].get("grad_norm")
        close(stored_weights(many.path, one.summary["steps"]), one.weights, 1e-5)
        for found, expected in zip(many.metrics, one.metrics, strict=True):
            # An accuracy is a comparison of two numbers that are equal, up to rounding, before the first update.
            kept = {key: value for key, value in expected.items() if "accura" not in key}
            assert {key: found[key] for key in kept} == pytest.approx(kept, abs=1e-4, rel=1e-4)

    shutil.copytree("many/dpo", "alone/dpo")
    other_mesh = config("dpo", "many", "train.steps=4", "train.shard=true", f"train.sequence_parallel={4 // ranks}")
    assert on_two_ranks(lambda rank: run(other_mesh)) == [0, 0]
    for folder in ("one", "alone"):
        run(config("dpo", folder, "train.steps=4", "train.shard=false", "train.sequence_parallel=1"))
    for folder in ("many", "alone"):
        close(stored_weights(f"{folder}/dpo", 4), Run("one/dpo").weights, 1e-5)


def test_a_rank_keeps_little_more_than_its_share_of_a_long_row(tiny):
    ids = torch.randint(10, 250, [3, 300], generator=torch.Generator().manual_seed(0)).tolist()
    fork = Fork(ids[0], support.answers(*ids[1:]))
    folder = tiny("deep")

    def kept_bytes(forks, **runtime):
        policy = policy_for(folder, fork, "shared", EVERYTHING, **runtime)
        weights = {weight.untyped_storage().data_ptr() for weight in policy.scorer.parameters()}
        with support.kept_for_backward() as sizes:
            policy.score(forks)
        return sum(size for address, size in sizes.items() if address not in weights)

    whole = kept_bytes([fork])

    def work(rank):
        forks = [IdleFork([0], support.answers([0]))] if rank else [fork]
        assert 0.45 < kept_bytes(forks, sequence_group=ProcessGroup(sequence_parallel=2).sequence_group) / whole < 0.6

    assert on_two_ranks(work) == [0, 0]


@pytest.mark.parametrize("offload", [False, True])
def test_offloading_lets_go_of_each_blocks_input(tiny, offload):
    forks = support.forks_of(tiny("llama"), support.pairs(count=2))
    policy = policy_for(tiny("llama"), forks[0], "shared", gradient_checkpointing=True, offload_activations=offload)
    last_block, inputs = families.blocks(policy.scorer.model, policy.scorer.model)[-1], []
    last_block.register_forward_pre_hook(lambda block, args: inputs.append(weakref.ref(args[0].untyped_storage())))
    scores = policy.score(forks)
    assert scores.logprobs.requires_grad and (inputs[0]() is None) == offload


@pytest.mark.parametrize(
    ("family", "overrides", "message"),
    [
        ("llama", [], r"1 process\(es\) cannot form groups of 2.*train.sequence_parallel=1"),
        ("llama", ["train.layout=padded"], "only a packed row can be shared"),
        ("llama", ["train.offload_activations=true"], "needs train.gradient_checkpointing=true"),
    ],
)
def test_settings_that_cannot_work_are_refused(train, family, overrides, message):
    with pytest.raises(InputError, match=message):
        train(family, "train.sequence_parallel=2", *overrides)


@pytest.mark.parametrize(("family", "reason"), [("lfm2", "carry a state"), ("bloom", "attention code of its own")])
def test_check_refuses_a_model_whose_rows_cannot_be_sliced(configure, family, reason):
    with pytest.raises(InputError, match=f"train.sequence_parallel: .*{reason}"):
        check.main([configure(family), "train.sequence_parallel=2"])
