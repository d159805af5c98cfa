"""Which special tokens give a chat its structure. A user's text must not forge those; any other is simply a token."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

from transformers import AddedToken

from forktune.data.example import Message, text_message
from forktune.data.rendering.backend import tokenizer_of
from forktune.data.rendering.options import RenderOptions
from forktune.data.rendering.template import DIALECTS, TEMPLATE_ERRORS, ChatTemplate

# A template may build a turn's marker from its role, so that the marker is nowhere in its source.
_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython", "observation", "function")
_TOOL = {"name": "f", "description": "?", "parameters": {"type": "object", "properties": {}, "required": []}}
_CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "f", "arguments": {"x": "?"}}}


def structural_tokens(processor: Any, template: ChatTemplate | None, options: RenderOptions) -> set[str]:
    """Return the special tokens that the template or the processor writes, that have a named role, or that stop."""
    tokenizer = tokenizer_of(processor)
    texts = [*map(str, tokenizer.special_tokens_map.values())]
    ids = set(options.stop_ids)
    if template is not None:
        texts += [*template.sources, *_probe_renderings(template)]
    if processor is not tokenizer:
        media_texts, media_ids = _media_tokens(processor)
        texts += media_texts
        ids.update(media_ids)

    written = "\0".join(texts)
    special = {token_id: token.content for token_id, token in tokenizer.added_tokens_decoder.items() if token.special}
    structural = {text for token_id, text in special.items() if token_id in ids or text in written}
    # The model could not read these as tokens.
    structural |= {text for token_id, text in special.items() if token_id >= options.embedding_rows}
    # Text is searched for the structural tokens alone, so one that holds another could never stay whole.
    return structural | {text for text in special.values() if any(inner in text for inner in structural)}


def _probe_renderings(template: ChatTemplate) -> Iterator[str]:
    question = text_message("user", "?")
    answer = text_message("assistant", "!")
    calling = {**text_message("assistant", ""), "tool_calls": [_CALL]}
    result = {**text_message("tool", "?"), "name": "f", "tool_call_id": _CALL["id"]}
    chats: list[tuple[list[Message], list[Any] | None]] = [
        ([question], None),
        ([question, {**answer, "reasoning_content": "?"}], None),
        ([question, calling, result, answer], [_TOOL]),
    ]
    for role in _ROLES:
        chats += [([text_message(role, "?"), question], None), ([question, answer, text_message(role, "?")], None)]
    for (messages, tools), is_prompt in itertools.product(chats, (True, False)):
        for dialect in DIALECTS:
            with contextlib.suppress(*TEMPLATE_ERRORS):
                yield template.render(messages, tools, dialect, is_prompt)
                break


def _media_tokens(processor: Any) -> tuple[list[str], list[int]]:
    """A processor keeps what it writes around media as attributes, such as `boi_token` and `row_col_ids`."""
    texts = []
    ids = []
    for name, value in vars(processor).items():
        for one in value if isinstance(value, list | tuple) else [value]:
            if isinstance(one, str | AddedToken):
                texts.append(str(one))
            elif isinstance(one, int) and name.endswith(("_id", "_ids")):
                ids.append(one)
    return texts, ids
