"""A sequence classifier, or a `method: reward` run, on decoded text through its own tokenizer."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

from forktune.data.errors import InputError, nearest
from forktune.data.example import Candidate, Example, text_with_calls
from forktune.data.rendering.renderer import processor_dependencies
from forktune.data.response_parser import ResponseParser
from forktune.engine.config import reward_schema
from forktune.engine.distributed.run_models import FrozenRequest
from forktune.engine.rewards.base import (
    Reward,
    RewardContext,
    RewardInput,
    are_sampled,
    in_batches,
    render_for,
    sum_by_response,
)
from forktune.engine.store.saved_step import find_model
from forktune.models.io.loading import load_strict

_TEXTS_A_PASS = 16


def frozen_requests(settings: reward_schema.ClassifierReward, trust_remote_code: bool) -> list[FrozenRequest]:
    """This also refuses settings that do not suit the model, before any weights load."""
    location = find_model(settings.name, trust_remote_code=trust_remote_code)
    if location.reward_head is not None:
        if settings.target is not None or not settings.with_prompt or settings.template:
            raise InputError(
                f"{settings.name} gives one score for a prompt and answer. Remove target, with_prompt and template."
            )
        return [FrozenRequest(settings.name, head="reward")]
    if location.adapter is not None:
        raise InputError(f"{settings.name} is an adapter without a reward head. For a DPO adapter, use type: implicit.")
    label_index(settings, location.config().id2label)
    return []


def build(settings: reward_schema.ClassifierReward, context: RewardContext) -> Reward:
    if FrozenRequest(settings.name, head="reward") in context.frozen_models:
        return RewardRun(settings, context)
    return SequenceClassifier(settings, context)


class RewardRun(Reward):
    """Scored as it was trained: as forks, with the prompt's media."""

    def __init__(self, settings: reward_schema.ClassifierReward, context: RewardContext) -> None:
        self.name = settings.name
        self.warn_once = context.warn_once
        self.model = context.frozen_models[FrozenRequest(settings.name, head="reward")]
        self.dependencies = self.model.dependencies | self.model.renderer.dependencies
        self.parsers = context.parser, ResponseParser(self.model.renderer)

    def __call__(self, groups: Sequence[RewardInput]) -> list[float]:
        by_group = []
        for group in groups:
            example = group.parsed(*self.parsers)
            example = dataclasses.replace(
                example, candidates=[candidate.last_turn_only() for candidate in example.candidates]
            )
            by_group.append(render_for(self.name, self.model.renderer, group, example, self.warn_once))
        per_fork = self.model.score([fork for forks in by_group for fork in forks], are_sampled(groups))
        return sum_by_response(by_group, [scores.rewards for scores in per_fork])


class SequenceClassifier(Reward):
    """The score is the target label's logit."""

    def __init__(self, settings: reward_schema.ClassifierReward, context: RewardContext) -> None:
        location = find_model(settings.name, trust_remote_code=context.trust_remote_code)
        self.settings = settings
        self.context = context
        self.template_kwargs = context.renderer.options.template_kwargs
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(location.base, **location.options)
        self.tokenizer.truncation_side = "left"  # keep the response
        runtime = context.runtime
        kind = transformers.AutoModelForSequenceClassification
        dtype = torch.float32 if runtime.dtype == torch.float16 else runtime.dtype  # it has had no check for overflow
        self.model = load_strict(kind, location, "a sequence classifier", dtype=dtype).to(runtime.device)
        self.target = label_index(settings, self.model.config.id2label)
        self.limit = min(self.tokenizer.model_max_length, getattr(self.model.config, "max_position_embeddings", 2**20))
        # Without a chat template, the policy's response continues its prompt directly.
        self.separator = "\n\n" if context.renderer.template_source else ""
        self.dependencies = (location.dependencies() | processor_dependencies(self.tokenizer)).computed_with(
            target=self.target,
            text=(settings.with_prompt, settings.template, self.separator, self.template_kwargs, self.limit),
            arithmetic=(runtime.device.type, dtype),
        )

    @torch.no_grad()
    def __call__(self, groups: Sequence[RewardInput]) -> list[float]:
        if len(groups) > 1 and not are_sampled(groups):
            # A margin is cached for its row, so how it rounds must not depend on the other rows.
            return [score for group in groups for score in self([group])]
        examples = [group.parsed(self.context.parser) for group in groups]
        texts = [self._text(example, candidate) for example in examples for candidate in example.candidates]
        if not texts:
            return []
        return in_batches(self.settings.name, self._scores, texts, _TEXTS_A_PASS if self._can_pad else 1).tolist()

    def _scores(self, texts: Sequence[str]) -> Tensor:
        inputs = self.tokenizer(
            texts,
            add_special_tokens=not self._is_chat,  # a chat template writes its own
            padding=self._can_pad,
            padding_side="right",
            truncation=True,
            max_length=self.limit,
            return_tensors="pt",
        )
        if inputs["input_ids"].shape[1] == self.limit:
            name = self.settings.name
            warning = f"The reward {name} sees only the last {self.limit} tokens of long rows."
            self.context.warn_once(f"cut {name}", warning)
        logits = self.model(**inputs.to(self.model.device)).logits  # [texts, labels]
        return logits[:, self.target].float()

    @property
    def _can_pad(self) -> bool:
        """A decoder finds its last token by the pad id, so without an agreed one it takes only one text at a time."""
        pad_id = self.tokenizer.pad_token_id
        return pad_id is not None and pad_id == self.model.config.pad_token_id

    @property
    def _is_chat(self) -> bool:
        return bool(self.tokenizer.chat_template) and self.settings.with_prompt and not self.settings.template

    def _text(self, example: Example, candidate: Candidate) -> str:
        if self._is_chat:
            messages = example.prompt + candidate.messages
            chat = [{"role": message["role"], "content": text_with_calls(message)} for message in messages]
            return self.tokenizer.apply_chat_template(chat, tokenize=False, **self.template_kwargs)
        response = candidate.text
        if self.settings.template:
            texts = {"prompt": example.prompt_text, "response": response}
            return re.sub(r"\{(prompt|response)\}", lambda match: texts[match[1]], self.settings.template)
        if not self.settings.with_prompt:
            return response or " "  # a tokenizer without special tokens would give no ids at all
        return example.prompt_text + self.separator + response


def label_index(settings: reward_schema.ClassifierReward, labels: dict[int, Any]) -> int:
    by_name = {str(label).lower(): index for index, label in labels.items()}
    if settings.target is None and len(labels) == 1:
        return 0
    if isinstance(settings.target, int) and settings.target in labels:
        return settings.target
    if str(settings.target).lower() in by_name:
        return by_name[str(settings.target).lower()]
    raise InputError(
        f"The reward {settings.name} needs target, the label to reward. {nearest(str(settings.target), by_name)}"
    )
