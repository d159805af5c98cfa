"""What a method works with: the policy, its encoder, its sampler, and any frozen models beside it."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from forktune.data.batching import random_stream
from forktune.data.encoding import Encoder
from forktune.data.errors import InputError
from forktune.data.example import Row
from forktune.data.fork import Fork
from forktune.engine.config import Config
from forktune.engine.console import log
from forktune.engine.training import memory
from forktune.engine.training.distributed import Cluster
from forktune.engine.training.frozen_model import Frozen
from forktune.engine.training.micro_batches import Passes
from forktune.engine.training.updater import Updater
from forktune.models import families
from forktune.models.io import locate
from forktune.models.io.loading import skeleton
from forktune.models.io.locate import Checkpoint
from forktune.models.loaded_model import Hardware, Policy, Trainable
from forktune.models.sampling.decoding import CachedSampler, stop_ids
from forktune.models.scoring.scorer import Head
from forktune.models.scoring.self_check import choose_layout

_HEADS: dict[str, Head] = {"reward": "reward", "ppo": "value"}


class Session:
    """Loads the policy. Ask for frozen models next, since they may put adapters on it, and then call `ready`."""

    def __init__(
        self, config: Config, cluster: Cluster, checkpoint: Checkpoint, encoder: Encoder, trains: bool
    ) -> None:
        self.config, self.cluster, self.encoder = config, cluster, encoder
        model = config.model
        half = model.computes_in_bfloat16(on_gpu=cluster.device.type == "cuda")
        dtype, cache_bytes = torch.bfloat16 if half else torch.float32, int(config.train.encoder_cache_gb * 1e9)
        self.hardware = Hardware(cluster.device, dtype, model.quantize, cluster.sharded, cache_bytes)
        trainable = Trainable()
        if trains:
            all_weights = model.train_language_model and model.lora is None
            lora = None if model.lora is None else model.lora.model_dump()
            trainable = Trainable(lora, all_weights, model.train_encoder, model.train_projector)
        torch.manual_seed(config.seed)  # LoRA's starting values, the same on every rank
        self.policy = Policy(checkpoint, trainable, self.hardware, _HEADS.get(config.method))
        self.passes = self._passes(checkpoint)
        self.stops = stop_ids(self.policy.model, encoder.end_of_turn, encoder.tokenizer.eos_token_id)
        self.sampler = CachedSampler(self.policy.scorer, self.stops, lambda going: bool(cluster.in_step(going)))
        self.samples: list[dict[str, Any]] = []  # for samples.jsonl; the loop collects them
        self._others: list[tuple[Policy, Encoder]] = []
        self._keeps_start = False
        self._warned: set[str] = set()

    def _passes(self, checkpoint: Checkpoint) -> Passes:
        needs = memory.estimate(self.config, skeleton(checkpoint), self.cluster.size, self.hardware.dtype.itemsize)
        if (tokens := self.config.train.micro_batch_tokens) == "auto":
            tokens = memory.automatic_tokens(needs, memory.device_bytes(self.cluster.device))
        return Passes(self.cluster, int(tokens), needs.sampling_factor)

    def reference(self) -> Frozen:
        if self.config.model.reference is None:
            self._keeps_start = True
            return Frozen(self.policy, self.passes, self.policy.fingerprint(self.policy.checkpoint))
        checkpoint = self._find(self.config.model.reference)
        processor = locate.load_processor(checkpoint, {})
        if getattr(processor, "tokenizer", processor).get_vocab() != self.encoder.tokenizer.get_vocab():
            raise InputError("model.reference has another vocabulary than model.name. Choose one with the same.")
        return self._frozen(checkpoint, self.encoder)

    def frozen(self, name: str, head: Head | None = None) -> tuple[Frozen, Encoder]:
        """Return a model to score with, and its encoder. An adapter on the policy's base shares that base."""
        checkpoint, encoder = self._find(name), self.encoder
        if head or checkpoint.base != self.policy.checkpoint.base:
            encoder = Encoder(locate.load_processor(checkpoint, {}), families.context_length(checkpoint.config()))
        return self._frozen(checkpoint, encoder, head), encoder

    def _find(self, name: str) -> Checkpoint:
        own, model = self.policy.checkpoint, self.config.model
        revision = {own.base: own.revision, model.name: model.revision}.get(name)
        return locate.find(name, revision, model.trust_remote_code)

    def _frozen(self, checkpoint: Checkpoint, encoder: Encoder, head: Head | None = None) -> Frozen:
        if head is None and self.policy.can_host(checkpoint):
            self._keeps_start = True
            return Frozen(self.policy, self.passes, self.policy.fingerprint(checkpoint), self.policy.host(checkpoint))
        hardware = dataclasses.replace(self.hardware, quantize=None) if head else self.hardware
        other = Policy(checkpoint, Trainable(), hardware, head)
        other.ready()
        self._others.append((other, encoder))
        return Frozen(other, self.passes, other.fingerprint(checkpoint))

    def ready(self) -> None:
        self.policy.ready(self.config.train.gradient_checkpointing, self._keeps_start)
        if self.cluster.device.type == "cpu":
            memory.keep_freed_memory()
        else:  # cuDNN's attention builds a plan for each new shape, and nearly every pack and sampling step has one
            torch.backends.cuda.enable_cudnn_sdp(False)

    def choose_layouts(self, row: Row) -> None:
        """Try each model's shortcuts on a real row."""
        for policy, encoder in [(self.policy, self.encoder), *self._others]:
            example = row.example.with_media_of(encoder.placeholders)
            fork = encoder.fork(row) if encoder is self.encoder else encoder.whole_fork(example)
            rounded = policy.hardware.dtype != torch.float32 or policy.hardware.quantize is not None
            layout = self.config.train.layout
            layout = "auto" if layout == "shared" and policy is not self.policy else layout
            choose_layout(policy.scorer, fork, layout, rounded, self.cluster.on_any_rank)

    @functools.cached_property
    def updater(self) -> Updater:
        return Updater(self.policy, self.passes, self.config.train)

    def end_batch(self) -> None:
        """Let go of the tower outputs that were held for this batch."""
        for policy in (self.policy, *(other for other, _ in self._others)):
            policy.towers.forget_step()

    def sample(self, prompts: Sequence[Fork], draws: Sequence[np.ndarray]) -> list[Fork]:
        """Return each prompt with its answers. See `Sampler` for `draws`."""
        return self.passes.sample(self.sampler, self.policy.scorer, prompts, draws)

    def answer(self, rows: Sequence[Row], max_new_tokens: int, temperature: float | None = None) -> list[list[int]]:
        """Return one answer to each row, on every rank: sampled at `temperature`, or else the likeliest tokens."""
        context = families.context_length(self.policy.model.config)
        shape = (1, max(1, min([max_new_tokens, *(context - len(row.prompt_ids) for row in rows)])))
        mine = self.cluster.share([len(row.prompt_ids) for row in rows])
        streams = [random_stream(self.config.seed, "answer", rows[index].index) for index in mine]
        draws = [stream.random(shape) if temperature else np.full(shape, np.nan) for stream in streams]
        with self.policy.scorer.sampled(temperature or 1.0):
            answered = self.sample([self.encoder.fork(rows[index]) for index in mine], draws)
        self.end_batch()
        everyone = dict(self.cluster.gather([(i, fork.answers[0]) for i, fork in zip(mine, answered, strict=True)]))
        return [everyone[index] for index in range(len(rows))]

    def response_text(self, ids: list[int]) -> str:
        return self.encoder.response_text(ids[:-1] if ids[-1] in self.stops else ids)

    def record(self, row: Row, split: str, response: str, **rewards: Any) -> None:
        self.samples.append({"split": split, **row.description(), "response": response, **rewards})

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            log.warning(message)
