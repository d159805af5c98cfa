"""A sequence classifier, or a `method: reward` run, on decoded text through its own tokenizer."""

from collections.abc import Sequence
from typing import Any

import torch
import transformers

from forktune.data.errors import InputError, nearest
from forktune.data.example import text_of
from forktune.data.storage import digest
from forktune.engine.config import schema
from forktune.engine.rewards.base import Responses, Reward, encode_for
from forktune.engine.training.model_set import Session
from forktune.models.io import locate
from forktune.models.io.loading import load_whole
from forktune.models.io.locate import Checkpoint
from forktune.models.loaded_model import reward_head_file

_TEXTS_A_PASS = 16


def build(settings: schema.ClassifierReward, session: Session) -> Reward:
    checkpoint = locate.find(settings.name, trust_remote_code=session.config.model.trust_remote_code)
    if reward_head_file(checkpoint):
        return RewardRun(settings, session)
    return SequenceClassifier(settings, session, checkpoint)


class RewardRun(Reward):
    """Scored as it was trained: as forks, with the prompt's media."""

    def __init__(self, settings: schema.ClassifierReward, session: Session) -> None:
        if settings.target is not None or not settings.with_prompt:
            raise InputError(f"{settings.name} gives one score for a prompt and answer. Remove target and with_prompt.")
        self.name, self.session = settings.name, session
        self.model, self.encoder = session.frozen(settings.name, head="reward")
        self.fingerprint = digest(self.model.fingerprint, self.encoder.fingerprint)

    def __call__(self, groups: Sequence[Responses]) -> list[float]:
        forks = encode_for(self.session, self.name, self.encoder, groups)
        return [reward for scores in self.model.score(forks) for reward in scores.rewards.tolist()]


class SequenceClassifier(Reward):
    """The score is the target label's logit."""

    def __init__(self, settings: schema.ClassifierReward, session: Session, checkpoint: Checkpoint) -> None:
        if checkpoint.adapter is not None:
            raise InputError(
                f"{settings.name} is an adapter without a reward head. For a DPO adapter, use type: implicit."
            )
        self.settings, self.session = settings, session
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint.base, **checkpoint.options)
        self.tokenizer.truncation_side = "left"  # keep the response
        kind, hardware = transformers.AutoModelForSequenceClassification, session.hardware
        self.model = load_whole(kind, checkpoint, "a sequence classifier", dtype=hardware.dtype).to(hardware.device)
        self.target = _label_index(settings, self.model.config.id2label)
        self.limit = min(self.tokenizer.model_max_length, getattr(self.model.config, "max_position_embeddings", 2**20))
        texts = (self.tokenizer.get_vocab(), self.tokenizer.chat_template, settings.with_prompt)
        self.fingerprint = digest(checkpoint.fingerprint(), texts, self.target, hardware.dtype)

    @torch.no_grad()
    def __call__(self, groups: Sequence[Responses]) -> list[float]:
        texts = [self._text(group, response) for group in groups for response in group.texts]
        # A decoder finds its last token by the pad id, so without an agreed one it can take only one text at a time.
        pads = self.tokenizer.pad_token_id is not None and self.tokenizer.pad_token_id == self.model.config.pad_token_id
        size, scores = _TEXTS_A_PASS if pads else 1, []
        options = {"add_special_tokens": not self._is_chat, "padding_side": "right", "return_tensors": "pt"}
        for start in range(0, len(texts), size):
            inputs = self.tokenizer(
                texts[start : start + size], padding=pads, truncation=True, max_length=self.limit, **options
            )
            if inputs["input_ids"].shape[1] == self.limit:
                name = self.settings.name
                self.session.warn_once(
                    f"cut {name}", f"The reward {name} sees only the last {self.limit} tokens of long rows."
                )
            scores += self.model(**inputs.to(self.model.device)).logits[:, self.target].float().tolist()
        return scores

    @property
    def _is_chat(self) -> bool:
        return bool(self.tokenizer.chat_template) and self.settings.with_prompt

    def _text(self, group: Responses, response: str) -> str:
        example = group.row.example
        if self._is_chat:
            chat = [{"role": message["role"], "content": text_of(message)} for message in example.prompt]
            return self.tokenizer.apply_chat_template(
                [*chat, {"role": "assistant", "content": response}], tokenize=False
            )
        if not self.settings.with_prompt:
            return response or " "  # a tokenizer without special tokens would give no ids at all
        # Without a chat template, the policy's response continues its prompt directly.
        return example.prompt_text + ("\n\n" if self.session.encoder.template else "") + response


def _label_index(settings: schema.ClassifierReward, labels: dict[int, Any]) -> int:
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
