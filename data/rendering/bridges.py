"""The context of an episode's next turn: the sampled ids as they are, and then what the chat template writes.

    so far   <|im_start|>user\\nGuess.<|im_end|>\\n<|im_start|>assistant\\nSeven.
    bridge   <|im_end|>\\n<|im_start|>user\\nColder.<|im_end|>\\n<|im_start|>assistant\\n

The bridge is cut from a rendering in which a stand-in has the sampled turn's place, so no sampled text is tokenised.
Where the template rewrites history, as by dropping reasoning, the context is the whole chat as at inference.
"""

import bisect
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from forktune.data.errors import BadRow
from forktune.data.example import Example, Message, ScoredTurn, parts_of, reasoning_of, text_message, text_of
from forktune.data.media.decoding import Decoded
from forktune.data.rendering.answers import TemplateWriter
from forktune.data.rendering.prompts import Prompt, PromptEncoder
from forktune.data.rendering.template import TEMPLATE_ERRORS, ChatTemplate, Dialect
from forktune.data.rendering.tokens import CLOSE_REASONING, OPEN_REASONING, Tokens

_MARKER = "ForktuneTurn"
_REASONING = "Why."
_QUESTION = text_message("user", "?")
_SEE_BELOW = "It follows."


class Observation(NamedTuple):
    """What answers a turn, tokenised after a short stand-in chat. Equal observations can share one."""

    messages: list[Message]
    ids: list[int]  # of that whole chat
    media: dict[str, Tensor]


class Bridges:
    """For chats with these tools. Each method raises `BadRow` where the template cannot write a chat."""

    def __init__(
        self,
        template: ChatTemplate,
        tokens: Tokens,
        prompts: PromptEncoder,
        answers: TemplateWriter,
        tools: list[Any] | None,
        unprocessed: bool = False,
    ) -> None:
        """With `unprocessed`, the ids are those for a server, and no media are needed."""
        self._unprocessed = unprocessed
        self._template = template
        self._tokens = tokens
        self._prompts = prompts
        self._answers = answers
        self._tools = tools
        probe = [_QUESTION, text_message("assistant", "!"), _QUESTION]
        if tools:
            call = tool_call(0, tools[0]["function"]["name"], {"value": "?"})
            probe[1:] = [
                text_message("assistant", "") | {"tool_calls": [call]},
                tool_result(call, _QUESTION["content"]),
            ]
        self.dialect: Dialect = answers.coverage(Example(probe, [], tools)).dialect

    def observation(self, answer: Message, messages: list[Message], media: Decoded) -> Observation:
        """`media` are those of the messages."""
        opening = [_QUESTION, stand_in_for(answer)]
        try:
            return Observation(messages, *self._encode(opening + messages, media))
        except BadRow:
            if not media or messages[0]["role"] != "tool":
                raise
        messages = _with_media_in_a_user_turn(messages)  # some templates show no media in a tool's result
        return Observation(messages, *self._encode(opening + messages, media))

    def next_context(
        self,
        so_far: list[int],
        history: list[Message],
        answer: Message,
        observation: Observation,
        media: Callable[[], Decoded],
    ) -> list[int]:
        """`so_far` ends with the answer's ids, less any stop token. `media` gives those of the whole chat."""
        stand_in = stand_in_for(answer)
        # With stand-ins, an odd turn cannot make it seem that the template rewrites history.
        shapes = [stand_in_for(one, "Earlier") if one["role"] == "assistant" else one for one in history]
        cut = self._cut(shapes, stand_in, observation.messages)
        if cut is not None:
            ids = observation.ids
            if cut != self._cut([_QUESTION], stand_in, observation.messages):  # as where a template numbers its clips
                ids = self._encode([*shapes, stand_in, *observation.messages], media()).ids
            if bridge := self._after(cut.end_of_answer, ids):
                return so_far + bridge
        return self._encode([*history, answer, *observation.messages], media()).ids

    def ids_of(self, turn: ScoredTurn) -> list[int]:
        """Return what a model would sample to write this turn."""
        return self._answers.ids(turn, self._tools, self.dialect, is_sampled=False)

    def _cut(self, history: list[Message], stand_in: Message, observation: list[Message]) -> "_Cut | None":
        """Return None if the template does not keep the history and the turn as the model wrote them."""
        try:
            prompt, turn = self._answers.written(ScoredTurn(0, history, stand_in), self._tools, self.dialect)
            whole = self._template.render([*history, stand_in, *observation], self._tools, self.dialect, True)
        except (BadRow, *TEMPLATE_ERRORS):
            return None
        stop_token = self._tokens.decode(self._tokens.encode_after(prompt, turn)[-1:], special=True)
        turn = turn.removesuffix(stop_token)
        if not whole.startswith(prompt + turn):
            return None
        return _Cut(turn[turn.rindex(_MARKER) :], whole[len(prompt + turn) :])

    def _after(self, text: str, ids: list[int]) -> list[int] | None:
        """Return the ids that follow `text`. A token that spans its end gives up that part."""
        count = bisect.bisect(range(len(ids)), False, key=lambda end: text in self._tokens.decode(ids[:end], True))
        _, found, overhang = self._tokens.decode(ids[:count], special=True).partition(text)
        return self._tokens.encode_plain(overhang) + ids[count:] if found else None

    def _encode(self, messages: list[Message], media: Decoded) -> Prompt:
        if self._unprocessed:
            return Prompt(self._prompts.encode_unprocessed(messages, self._tools, self.dialect), {})
        return self._prompts.encode(messages, self._tools, self.dialect, media)


class _Cut(NamedTuple):
    end_of_answer: str  # from the stand-in's last marker up to its stop token
    bridge: str


def tool_call(number: int, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """Mistral's templates insist on an id of nine letters and digits."""
    return {"id": f"call{number:05d}", "type": "function", "function": {"name": name, "arguments": arguments}}


def tool_result(call: dict[str, Any], content: list[dict[str, Any]]) -> Message:
    return {"role": "tool", "name": call["function"]["name"], "tool_call_id": call["id"], "content": content}


def stand_in_for(answer: Message, marker: str = _MARKER) -> Message:
    """Return a turn of the same shape. Its calls keep their names, which a result's header may repeat."""
    calls = [
        {**call, "function": {**call["function"], "arguments": {"value": f"{marker}{number}"}}}
        for number, call in enumerate(answer.get("tool_calls", []))
    ]
    text = "" if calls else marker
    if CLOSE_REASONING in text_of(answer):
        text = f"{OPEN_REASONING}\n{_REASONING}\n{CLOSE_REASONING}\n\n{text}"
    stand_in = text_message("assistant", text) | ({"tool_calls": calls} if calls else {})
    return stand_in | ({"reasoning_content": _REASONING} if reasoning_of(answer) else {})


def _with_media_in_a_user_turn(results: list[Message]) -> list[Message]:
    media = [part for result in results for part in result["content"] if part["type"] != "text"]
    texts = [{**one, "content": parts_of([one], "text") or [{"type": "text", "text": _SEE_BELOW}]} for one in results]
    return [*texts, {"role": "user", "content": media}]
