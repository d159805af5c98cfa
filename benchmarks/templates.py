"""Try every chat template in a folder, and compare what would be trained with what `apply_chat_template` writes.

Each template gets a byte-level tokenizer, in which the tags that it writes are special tokens. Each chat is then
exact, refused (with a message that names the fix), or wrong. So is an episode that is played on the template, in which
a tool is called twice and an environment then asks for a second answer. A template without tools gets `with_tools`.
"""

import argparse
import collections
import json
import re
import sys
from collections.abc import Container, Iterable
from pathlib import Path
from typing import Any

from benchmarks import random_models, reporting
from forktune.data.errors import BadRow, InputError, SkipRow
from forktune.data.example import Example, text_message
from forktune.data.fork import Fork
from forktune.data.formats.messages import to_messages
from forktune.data.formats.options import ReadOptions
from forktune.data.formats.reader import Reader
from forktune.data.rendering.bridges import tool_call
from forktune.data.rendering.renderer import Renderer
from forktune.data.rendering.template import with_tools
from forktune.data.sources.opening import from_rows
from forktune.engine.config import Config
from forktune.engine.rollouts.environments import Harness
from forktune.engine.rollouts.episode import EpisodeRules
from forktune.engine.rollouts.rehearsal import rehearse
from forktune.engine.rollouts.trajectory import Group

Message = dict[str, Any]

_TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]{3,}\]")
_REASONING_TAGS = ("<think>", "</think>")
# Everything that the user wrote has such a word in it, so that the check can follow it through any format.
_WORD = re.compile(r"[a-z]+_\d+")


def _user(text: str) -> Message:
    return {"role": "user", "content": text}


def _assistant(text: str, **more: Any) -> Message:
    return {"role": "assistant", "content": text, **more}


_PARAMETERS = {"type": "object", "properties": {"port": {"type": "string", "description": "A port."}}, "required": []}
_TOOL = {"type": "function", "function": {"name": "tide_1", "description": "The tide.", "parameters": _PARAMETERS}}
_CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "tide_1", "arguments": {"port": "brest_1"}}}
_RESULT = {"role": "tool", "name": "tide_1", "tool_call_id": "abcdefghi", "content": "metres_5"}


def _exchanges(numbers: Iterable[int], with_calls: Container[int] = ()) -> list[Message]:
    messages = []
    for number in numbers:
        call = [_assistant("", tool_calls=[_CALL]), _RESULT] if number in with_calls else []
        messages += [_user(f"Ask ask_{number}?"), *call, _assistant(f"Say reply_{number}.")]
    return messages


CHATS: dict[str, dict[str, Any]] = {
    "plain": {"messages": [_user("Ask ask_1?"), _assistant("Say reply_1.")]},
    "reasoning": {"messages": [_user("Ask ask_1?"), _assistant("Say reply_1.", reasoning_content="Muse why_1.")]},
    "inline reasoning": {
        "messages": [_user("Ask ask_1?"), _assistant("<think>\nMuse why_1.\n</think>\n\nSay reply_1.")]
    },
    "tools": {
        "messages": [_user("Ask ask_1?"), _assistant("", tool_calls=[_CALL]), _RESULT, _assistant("Say reply_1.")],
        "tools": [_TOOL],
    },
    "many turns": {"messages": _exchanges(range(1, 4))},
    # These two are long enough to be rendered through windows.
    "long": {"messages": _exchanges(range(1, 13))},
    "long with tools": {"messages": _exchanges(range(1, 7), with_calls=(2, 3, 5)), "tools": [_TOOL]},
}
COLUMNS = (*CHATS, "episode", "episode, or with_tools")


def try_template(template: str) -> dict[str, tuple[str, str]]:
    """Return each chat's verdict, with the reason for one that is not exact."""
    tokenizer = _tokenizer_for(template)
    try:
        renderer = Renderer(tokenizer, max_length=100_000)
    except InputError as error:
        return dict.fromkeys(COLUMNS, ("refused", str(error)))
    verdicts = {name: _try_chat(renderer, chat) for name, chat in CHATS.items()}
    verdicts["episode"] = verdicts["episode, or with_tools"] = _try_episode(renderer)
    if verdicts["episode"][0] == "refused":
        tokenizer.chat_template = with_tools(template)
        verdicts["episode, or with_tools"] = _try_episode(Renderer(tokenizer, max_length=100_000))
    return verdicts


def _try_chat(renderer: Renderer, chat: dict[str, Any]) -> tuple[str, str]:
    ((_, example, _),) = Reader(ReadOptions("completion", train_on="all")).read(from_rows([chat], "chat"))
    assert isinstance(example, Example)
    try:
        row = renderer.row("chat", example)
    except (BadRow, SkipRow) as problem:
        return "refused", str(problem)

    return _verdict(renderer, chat, row.forks)


def _try_episode(renderer: Renderer) -> tuple[str, str]:
    """Its turns are written as the template writes them. They must then be parsed, answered and joined again."""
    asked = []

    def tide_1(port: str) -> str:
        """The tide.

        Args:
            port: A port.
        """
        asked.append(port)
        return f"metres_{len(asked)}"

    class Doubter:
        def reset(self) -> None:
            self.answers = 0

        def step(self, text: str) -> tuple[str, float, bool]:
            self.answers += 1
            return "Ask ask_2?", 0.0, self.answers == 2

    def calling(number: int, **more: str) -> list[Message]:
        call = tool_call(number, "tide_1", {"port": f"brest_{number}"})
        result = _RESULT | {"tool_call_id": call["id"], "content": f"metres_{number + 1}"}
        return [_assistant("", tool_calls=[call], **more), result]

    is_reasoner = _try_chat(renderer, CHATS["reasoning"])[0] == "exact"
    reasoning = {"reasoning_content": "Muse why_1."} if is_reasoner else {}
    messages = [_user("Ask ask_1?"), *calling(0), *calling(1, **reasoning), _assistant("Say reply_1.", **reasoning)]
    messages += [_user("Ask ask_2?"), _assistant("Say reply_2.")]
    turns = [one for one in to_messages(messages, "user", "chat") if one["role"] == "assistant"]
    harness = Harness([tide_1], Doubter, Config.model_validate({"model": {"name": "any"}}))
    row = renderer.row("episode", Example([text_message("user", "Ask ask_1?")], []))
    try:
        played = rehearse(EpisodeRules(harness, renderer), row, turns)
    except InputError as problem:
        return "refused", str(problem)
    if asked != ["brest_0", "brest_1"]:
        return "wrong", f"the tool was called with {asked}"
    return _verdict(renderer, {"messages": messages, "tools": harness.schemas_for(row)}, [Group([played]).fork])


def _verdict(renderer: Renderer, chat: dict[str, Any], forks: list[Fork]) -> tuple[str, str]:
    spans = []  # the ids before each run of scored tokens, and that run
    for fork in forks:
        for answer in fork.answers:
            positions = set(answer.scored_positions)
            for start in sorted(position for position in positions if position - 1 not in positions):
                end = min(position for position in range(start, len(answer) + 1) if position not in positions)
                spans.append((fork.prompt + answer.ids[:start], answer.ids[start:end]))
    turns = [index for index, message in enumerate(chat["messages"]) if message["role"] == "assistant"]
    if len(spans) != len(turns):
        return "wrong", f"{len(spans)} spans are scored for {len(turns)} turns"
    for index, (context, scored) in zip(turns, spans, strict=True):
        fault = _fault(renderer.tokenizer, chat, index, context, scored)
        if fault is not None:
            return "wrong", f"message {index + 1}: {fault}: {renderer.text(scored, special=True)!r}"
    return "exact", ""


def _fault(tokenizer: Any, chat: dict[str, Any], index: int, context: list[int], scored: list[int]) -> str | None:
    """Judge one turn, with transformers alone."""
    messages = chat["messages"]
    prompt = _rendered(tokenizer, messages[:index], chat.get("tools"), generation_prompt=True)
    whole = _rendered(tokenizer, messages[: index + 1], chat.get("tools"), generation_prompt=False)
    text = tokenizer.decode(scored)
    if prompt is None or context != tokenizer.encode(prompt, add_special_tokens=False):
        return "its context is not the prompt of inference"
    if not _words_in([messages[:index], chat.get("tools")]) - {"why_1"} <= set(_WORD.findall(prompt)):
        return "its context lacks a part of the chat"
    if set(_WORD.findall(text)) != _words_in(messages[index]):
        return "it does not hold just what the user wrote for it"
    if scored[-1] not in tokenizer.added_tokens_decoder:
        return "it does not end with a stop token"
    ending = _WORD.split(text)[-1]
    if re.search(r"assistant|user|model", _TAG.sub("", ending), re.IGNORECASE):
        return "it runs on into the next turn"
    reasoning_tags = re.findall("</?think>", _WORD.split(prompt)[-1] + text)
    if reasoning_tags not in ([], ["</think>"], ["<think>", "</think>"]):
        return "its reasoning is not opened and closed once"

    # A template that ends no turn gets an end-of-text token from us.
    own_text = text.removesuffix(tokenizer.eos_token)
    if whole is not None and whole.startswith(prompt) and "<think>" not in messages[index]["content"]:
        return None if whole[len(prompt) :].startswith(own_text) else "it is not what the template writes"
    # The template does not continue its own prompt, or is given inline reasoning, which it may move or cut off.
    # From the turn's last word on, the two must still agree.
    last_word = _WORD.findall(text)[-1]
    return None if whole is not None and own_text[own_text.rindex(last_word) :] in whole else "it ends wrongly"


def _words_in(value: Any) -> set[str]:
    return set(_WORD.findall(json.dumps(value).replace("\\n", " ")))


def _rendered(tokenizer: Any, messages: list[Message], tools: Any, generation_prompt: bool) -> str | None:
    """Render with strings and objects, or else with the parts or the JSON text that some templates need."""
    as_parts = [{**message, "content": [{"type": "text", "text": message["content"]}]} for message in messages]

    def with_text(call: dict[str, Any]) -> dict[str, Any]:
        return call | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}}

    as_text = [
        one | {"tool_calls": [*map(with_text, one["tool_calls"])]} if "tool_calls" in one else one for one in messages
    ]
    for form in (messages, as_text, as_parts):
        try:
            text = tokenizer.apply_chat_template(
                form, tools=tools, add_generation_prompt=generation_prompt, tokenize=False
            )
        except Exception:  # a template may raise anything
            continue
        if "ask_1" in text:
            return text
    return None


def _tokenizer_for(template: str) -> Any:
    plain = random_models.tokenizer(chat_template=template, add_bos=False)
    tags = set()
    for chat in CHATS.values():
        for length in range(1, len(chat["messages"]) + 1):
            is_prompt = chat["messages"][length - 1]["role"] != "assistant"
            tags.update(_TAG.findall(_rendered(plain, chat["messages"][:length], chat.get("tools"), is_prompt) or ""))
    # Tags that are made from the chat's own names, such as <function=tide_1>, are text in any real tokenizer.
    special = {tag for tag in tags if not _WORD.search(tag) and "port" not in tag}
    special -= {*_REASONING_TAGS, *plain.get_vocab()}
    return random_models.tokenizer(*sorted(special), words=_REASONING_TAGS, chat_template=template, add_bos=False)


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.templates", description=__doc__)
    parser.add_argument("folder", type=Path, help="a folder of .jinja files")
    parser.add_argument("--skip", metavar="PATTERN", help="leave out the files that match, such as '*_training.jinja'")
    parser.add_argument("--reasons", action="store_true", help="say why each chat was refused")
    given = parser.parse_args()
    files = [path for path in sorted(given.folder.glob("*.jinja")) if not (given.skip and path.match(given.skip))]
    if not files:
        parser.error(f"{given.folder} has no .jinja files")

    results = {path.stem: try_template(path.read_text(encoding="utf-8")) for path in files}
    table = [
        {"template": name} | {chat: verdict for chat, (verdict, _) in result.items()}
        for name, result in results.items()
    ]
    print(reporting.markdown_table(table))
    for name, result in results.items():
        for chat, (verdict, reason) in result.items():
            if verdict == "wrong" or (verdict == "refused" and given.reasons):
                print(f"{name}, {chat}: {verdict}: {reason}")
    counts = {chat: collections.Counter(row[chat] for row in table) for chat in COLUMNS}
    for chat, count in counts.items():
        print(f"{chat}: {count['exact']} exact, {count['refused']} refused, {count['wrong']} wrong")
    return 1 if any(count["wrong"] for count in counts.values()) else 0


if __name__ == "__main__":
    sys.exit(main())
