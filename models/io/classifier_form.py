"""Making an exported reward model a sequence classifier too, where transformers has one for its family.

Such a classifier scores the last token that is not padding. Ours was trained at the token that ends the answer.
"""

import json
from typing import Any

import torch
import transformers
from torch import Tensor

from forktune.data.rendering.renderer import Renderer

# Around a template, this leaves out whatever follows the last answer's end, such as a line break.
_BEFORE_TEMPLATE = "{% set forktune_chat %}"
_AFTER_TEMPLATE = (
    "{% endset %}"
    "{% if messages[-1].role == 'assistant' and not add_generation_prompt and END in forktune_chat %}"
    "{{ forktune_chat.rpartition(END)[0] + END }}{% else %}{{ forktune_chat }}{% endif %}"
)


def head_weights(model: Any, reward_head: Tensor) -> dict[str, Tensor]:
    """Return the classifier's weights that `model` lacks. It is empty where the family has no classifier like ours."""
    config = model.config
    if type(config) not in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        return {}
    labels = config.id2label
    config.num_labels = 1
    with torch.device("meta"):
        classifier = transformers.AutoModelForSequenceClassification.from_config(config)
    lacking = classifier.state_dict().keys() - model.state_dict().keys()
    if lacking != {"score.weight"}:
        config.id2label = labels
        return {}
    return {"score.weight": reward_head}


def end_at_the_answer(model: Any, renderer: Renderer) -> None:
    """Set the template and the padding so that the classifier scores the answer's end-of-turn token."""
    tokenizer = renderer.tokenizer
    end = renderer.text([renderer.end_of_turn], special=True)
    if renderer.writes_after_last_turn:
        after = _AFTER_TEMPLATE.replace("END", json.dumps(end, ensure_ascii=False))
        source = renderer.template_source
        if isinstance(source, dict):
            template: Any = {name: _wrapped(text, after) for name, text in source.items()}
        else:
            template = _wrapped(source, after)
        renderer.processor.chat_template = tokenizer.chat_template = template

    # Without another special token to pad with, the classifier takes one text at a time.
    candidates = [tokenizer.pad_token, tokenizer.unk_token, *tokenizer.all_special_tokens]
    unusable = (None, end, *renderer.placeholders.values())
    pad = next((token for token in candidates if token not in unusable), None)
    if pad is not None:
        tokenizer.pad_token = pad
    model.config.get_text_config().pad_token_id = pad and tokenizer.pad_token_id


def _wrapped(template: str, after: str) -> str:
    # Jinja drops a line break that ends a template, and transformers has it drop one that follows a block.
    return _BEFORE_TEMPLATE + "\n" + template.removesuffix("\n") + after
