"""An estimate of a run's memory from shapes alone, whether that fits, and how large a pass can then be."""

import gc
import math
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
import torch
import transformers
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from forktune.data.errors import InputError
from forktune.data.log import log
from forktune.data.rows import Rows
from forktune.engine.config import Config, schema
from forktune.engine.distributed.micro_batches import WEIGHTS_ADVICE
from forktune.engine.distributed.process_group import ProcessGroup
from forktune.engine.distributed.run_models import TokenBytes
from forktune.engine.loading.activations import token_bytes
from forktune.engine.loading.model_plan import ModelPlan
from forktune.engine.store.saved_step import find_model
from forktune.models import families, mesh
from forktune.models.adapters.stored import TRAINED
from forktune.models.device import free_memory_bytes
from forktune.models.files.locate import ModelLocation
from forktune.models.io import quantization
from forktune.models.io.loading import skeleton
from forktune.models.scoring.plan import Head

WORKING_BYTES = 2 * 2**30  # the head's chunks, one gathered block and the library's workspaces
LONG_ROW_ADVICE = (
    "Set train.gradient_checkpointing=true, and then train.offload_activations=true or a higher "
    "train.sequence_parallel. Or lower data.max_length."
)

# Bytes for each weight.
_FLOAT32 = 4
_QUANTIZED = {"8bit": 1, "4bit": 0.5625}  # 4 bits, and a float32 scale for each block of 64
_GRADIENT_AND_STATE = {"adamw": 12, "adamw_8bit": 6 + 8 / 256, "sgd": 4}  # 8 bits have a scale for each block of 256
_CPU_TOKENS = 512  # enough to keep a CPU's matrix products busy; more only takes memory
_MIN_CUDA_TOKENS = 1024
_MAX_CUDA_TOKENS = 16384


@dataclass(frozen=True)
class RowSizes:
    longest_tokens: int
    # These two are of one row, with media if any row has them.
    tokens: int = 1
    media: dict[str, Tensor] = field(default_factory=dict)


@dataclass(frozen=True)
class Estimate:
    """Bytes on one device."""

    weights: float
    training: float  # gradients and optimizer state
    casts: float  # autocast's copies of the trained weights, which go as their gradients come
    reference: float
    rewards: float
    per_token: float  # activations kept for the backward pass, with a token's share of its row's media
    per_sampled_token: TokenBytes
    ranks_per_row: int

    @property
    def held(self) -> float:
        """What the run needs whatever the size of a pass."""
        return self.weights + self.training + self.reference + self.rewards

    @property
    def fixed(self) -> float:
        return self.held + self.casts + WORKING_BYTES


def most_sampled_tokens(config: Config, rows: Rows, max_length: int, has_episodes: bool) -> np.ndarray:
    """Return how long a response to each row can be. An offline method samples none."""
    limit = config.rollout.max_new_tokens if config.spec.samples_responses else 0
    if has_episodes:  # observations are not known, and the turns seldom all run to their limit
        limit *= config.rollout.max_turns
    return np.minimum(limit, max_length - rows.index["prompt_tokens"])


def longest_fork(config: Config, rows: Rows, max_length: int, has_episodes: bool) -> int:
    return int((rows.index["fork_tokens"] + most_sampled_tokens(config, rows, max_length, has_episodes)).max())


def estimate(plan: ModelPlan, train: schema.Train, devices: int, value_bytes: int, rows: RowSizes) -> Estimate:
    """`value_bytes` is the size of a number in the compute dtype."""
    model = plan.settings
    trainable = plan.trainable
    policy = plan.adapters.model
    blocks = families.blocks(families.decoder(policy), policy)
    quantize = quantization.stored_bits(policy.config) or model.quantize
    if trainable.language_model:  # stored bits are then widened again
        quantize = None
    shards = mesh.shard_count(train.shard, devices)

    # Numbers of weights.
    everything = _count([policy])
    fully_trained = _count(families.fully_trained(policy, trainable))
    if trainable.language_model and plan.head == "reward":  # it computes no logits
        input_embeddings = policy.get_input_embeddings()
        fully_trained -= _count([input_embeddings, policy.get_output_embeddings()]) - _count([input_embeddings])
    lora = sum(weight.numel() for name, weight in policy.named_parameters() if f".{TRAINED}." in name)
    linear_layers = [layer for block in blocks for layer in block.modules() if isinstance(layer, nn.Linear | Conv1D)]
    factors = {layer for name, layer in policy.named_modules() if "lora_" in name}
    quantized = _count(set(linear_layers) - factors) if quantize else 0
    frozen = everything - fully_trained - quantized

    weight_bytes: float = _FLOAT32 * (fully_trained + lora) + value_bytes * frozen
    if quantize:
        weight_bytes += _QUANTIZED[quantize] * quantized
    training_bytes = _GRADIENT_AND_STATE[train.optimizer] * (fully_trained + lora)
    if train.optimizer == "adamw_8bit" and trainable.language_model:  # the embeddings' state stays in float32
        embeddings = sum(weight.numel() for weight in families.embedding_weights(families.decoder(policy)))
        training_bytes += (_GRADIENT_AND_STATE["adamw"] - _GRADIENT_AND_STATE["adamw_8bit"]) * embeddings
    if devices > 1 and shards == 1:  # DDP sends the gradients from buffers of its own
        training_bytes += _FLOAT32 * (fully_trained + lora)
    # One model may go by several names.
    frozen_models = {(location, request.head) for request, location in plan.reward_models.items()}
    reference_bytes = 0.0
    if plan.reference is not None:
        reference_bytes = _frozen_bytes(plan, plan.reference, None, value_bytes, fully_trained)
        frozen_models.discard((plan.reference, None))

    teacher_bytes = 0.0
    if (teacher := plan.local_teacher) is not None and plan.teacher_may_share_weights:
        if teacher.location != plan.reference:
            teacher_bytes = _frozen_bytes(plan, teacher.location, None, value_bytes, fully_trained)
    elif teacher is not None:
        teacher_bytes = _count([skeleton(teacher.location)]) * _QUANTIZED[str(teacher.quantize)]

    # Autocast's bfloat16 copies are kept for the backward pass. Sharded weights are gathered in bfloat16 instead.
    keeps_casts = value_bytes == 2 and shards == 1 and not train.gradient_checkpointing
    cast_bytes = value_bytes * fully_trained if keeps_casts else 0
    # The rewards' language models are sharded with the policy, and their classifiers are not.
    scorer_bytes = sum(_frozen_bytes(plan, *scorer, value_bytes, fully_trained) for scorer in frozen_models)

    per_token, per_sampled_token = token_bytes(plan, train, value_bytes, rows.longest_tokens)
    ranks_per_row = math.gcd(train.sequence_parallel, devices)
    per_token /= ranks_per_row  # but each of them runs the towers on all the media
    media_bytes = value_bytes * _media_values(plan, train) * families.tower_positions(policy.config, rows.media)
    return Estimate(
        weights=weight_bytes / shards,
        training=training_bytes / shards,
        casts=cast_bytes,
        reference=(reference_bytes + teacher_bytes) / shards,
        rewards=scorer_bytes / shards + value_bytes * _classifier_weights(plan),
        per_token=per_token + media_bytes / rows.tokens,
        per_sampled_token=per_sampled_token,
        ranks_per_row=ranks_per_row,
    )


def _count(modules: Iterable[nn.Module]) -> int:
    """A tied weight counts once, and LoRA's factors not at all."""
    return sum(weight.numel() for name, weight in nn.ModuleList(modules).named_parameters() if "lora_" not in name)


def _frozen_bytes(
    plan: ModelPlan, location: ModelLocation, head: Head | None, value_bytes: int, fully_trained: int
) -> float:
    """The start needs a copy of what trains whole. Another adapter on the policy's frozen weights needs nothing."""
    if head is None and location == plan.location:
        return _FLOAT32 * fully_trained
    if head is None and location.base == plan.location.base and not plan.trainable.language_model:
        return 0
    quantize = quantization.stored_bits(location.config()) or (None if head else plan.settings.quantize)
    return _count([skeleton(location)]) * (_QUANTIZED[quantize] if quantize else value_bytes)


def _classifier_weights(plan: ModelPlan) -> int:
    """Count the weights of the rewards' sequence classifiers and contrastive models."""
    weights = 0
    for reward in plan.rewards:
        if reward.type == "classifier" or reward.type == "clip":
            location = find_model(reward.name, trust_remote_code=plan.settings.trust_remote_code)
            shapes = location.config()
            if location.reward_head is None and type(shapes) in transformers.MODEL_MAPPING:
                with torch.device("meta"):
                    weights += _count([transformers.AutoModel.from_config(shapes)])
    return weights


def _media_values(plan: ModelPlan, train: schema.Train) -> float:
    """Return the numbers that a pass holds for each patch or frame. A frozen tower takes one item at a time."""
    model = plan.adapters.model

    def linear_layers(modules: list[nn.Module]) -> list[nn.Linear]:
        return [layer for layer in nn.ModuleList(modules).modules() if isinstance(layer, nn.Linear)]

    # Idefics2's connector puts every patch through a feed-forward layer as wide as the language model's.
    values: float = 4 * max((layer.out_features for layer in linear_layers(families.projectors(model))), default=0)
    if families.transcribes(model.config):  # each of the decoder's layers keeps a key and a value for each frame
        values += 2 * families.widths(model).keys * len(families.blocks(families.decoder(model), model))
    if plan.trainable.trains_towers:
        for tower in families.towers(model):
            kept = sum(layer.in_features + layer.out_features for layer in linear_layers([tower]))
            blocks = max(1, len(families.blocks(tower, model)))
            # With checkpointing, one block whole and the input of each, which is about a sixteenth of what it keeps.
            values += kept / blocks + kept / 16 if train.gradient_checkpointing else kept
    return values


def least_free_bytes(processes: ProcessGroup) -> int:
    """Return the free memory of the fullest device, so that all ranks decide alike."""
    if processes.device.type == "cuda":
        gc.collect()  # an earlier run of this process may still hold its weights
    return -processes.all_reduce_max(-free_memory_bytes(processes.device))


def compare(needs: Estimate, longest_tokens: int, free_bytes: int, processes: ProcessGroup) -> None:
    """Stop a run that cannot fit a GPU, and warn of one that may not.

    The weights' bytes are certain, and the activations' are rough. A CPU may swap, and frozen weights stay on disk.
    """
    on_gpu = processes.device.type == "cuda"
    free = f"{_gib(free_bytes)} of {'the GPU' if on_gpu else 'the machine'}'s memory is free"
    if needs.held > free_bytes:
        problem = f"The models and the optimizer need about {_gib(needs.held)}, and {free}. {WEIGHTS_ADVICE}"
        if on_gpu:
            raise InputError(f"{problem} `forktune check` shows the parts.")
        log.warning(problem)
        return
    with_longest = needs.fixed + longest_tokens * needs.per_token
    if on_gpu and with_longest > free_bytes:
        log.warning(
            f"The longest row, of {longest_tokens} tokens, may not fit: the run would need about {_gib(with_longest)}, "
            f"and {free}. {LONG_ROW_ADVICE}"
        )


def token_budget(train: schema.Train, needs: Estimate, free_bytes: int, on_gpu: bool) -> int:
    """Return a rank's tokens in a pass. With `auto`, half of the GPU memory that is left goes to activations."""
    if train.micro_batch_tokens != "auto":
        return train.micro_batch_tokens
    if not on_gpu:
        return _CPU_TOKENS
    fitting = int((free_bytes - needs.fixed) / 2 / (needs.per_token * needs.ranks_per_row))
    return min(_MAX_CUDA_TOKENS, max(_MIN_CUDA_TOKENS, fitting))


def _gib(size: float) -> str:
    return f"{size / 2**30:.1f} GiB"
