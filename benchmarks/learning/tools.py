"""Tool calls by SFT on every turn: whether SmolLM2 learns to write one, and the time beside one row for each turn."""

import json
import math
import os
import random
import re
import shutil
import statistics
from pathlib import Path
from typing import Any

from benchmarks.learning.runs import train
from forktune.engine import generate

Chat = dict[str, Any]

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# SmolLM2's own template writes neither tools nor calls. This one keeps its markers and adds both.
_TEMPLATE = (
    "<|im_start|>system\nYou may call these tools: {{ (tools or []) | tojson }}<|im_end|>\n"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}"
    "{% for call in message.tool_calls %}<call>{{ call.function | tojson }}</call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_LONGEST_CHAT = 1500  # characters of JSON
_HELD_OUT = 16
_TIMED_CHATS = 16
_TIMED_RUNS = 3
_CHATS_A_STEP = 4


def _short_chats(data: Path) -> list[Chat]:
    """Return the short chats that have a call, one for each opening question, in a fixed random order."""
    chats = json.loads((data / "glaive_toolcall_en_demo.json").read_text(encoding="utf-8"))
    by_question = {
        chat["conversations"][0]["value"]: chat
        for chat in chats
        if _turns(chat, "function_call") and len(json.dumps(chat)) <= _LONGEST_CHAT
    }
    return random.Random(0).sample(list(by_question.values()), len(by_question))


def _turns(chat: Chat, *speakers: str) -> list[Chat]:
    """Return the chat up to and including each turn of those speakers."""
    turns = chat["conversations"]
    return [chat | {"conversations": turns[: end + 1]} for end, turn in enumerate(turns) if turn["from"] in speakers]


def _config(train_on: str, **settings: Any) -> dict[str, Any]:
    return {
        "method": "sft",
        "model": {"name": _MODEL, "lora": {}, "chat_template": _TEMPLATE},
        "data": {"train_on": train_on},
        "train": {"learning_rate": 1e-3, **settings},
    }


def calls(data: Path) -> dict[str, Any]:
    chats = _short_chats(data)
    held_out = [_turns(chat, "function_call")[0] for chat in chats[:_HELD_OUT]]
    folder = train("tool-calls", _config("all", epochs=2, batch_size=_CHATS_A_STEP), rows=chats[_HELD_OUT:])
    if not (folder.path / "generations.jsonl").exists():
        Path("calls.jsonl").write_text("".join(json.dumps(chat) + "\n" for chat in held_out), encoding="utf-8")
        generate.main([str(folder.path), "--data", "calls.jsonl", "--max-new-tokens", "80"])

    result: dict[str, Any] = {"chats": {"train": len(chats) - _HELD_OUT, "held out": _HELD_OUT}}
    expected = [json.loads(chat["conversations"][-1]["value"]) for chat in held_out]
    for stage in ("start", "tuned"):
        written = [_call_in(record[stage]) for record in folder.records("generations.jsonl")]
        pairs = [(call, wanted) for call, wanted in zip(written, expected, strict=True) if call is not None]
        result[stage] = {
            "well-formed calls": len(pairs),
            "to the right tool": sum(call["name"] == wanted["name"] for call, wanted in pairs),
            "with the right arguments too": sum(call == wanted for call, wanted in pairs),
        }
    return result


def _call_in(answer: str) -> dict[str, Any] | None:
    """Return the call if the whole answer is one, with a name and an object of arguments."""
    match = re.fullmatch(r"<call>(.*)</call>", answer.strip(), re.DOTALL)
    try:
        call = json.loads(match[1]) if match else None
    except ValueError:
        return None
    is_call = isinstance(call, dict) and call.keys() == {"name", "arguments"} and isinstance(call["arguments"], dict)
    return call if is_call else None


def timing(data: Path) -> dict[str, Any]:
    """Both sides take the same number of steps over the same turns. Each run starts with an empty cache."""
    chats = _short_chats(data)[:_TIMED_CHATS]
    one_for_each_turn = [row for chat in chats for row in _turns(chat, "gpt", "function_call")]
    steps = _TIMED_CHATS // _CHATS_A_STEP
    sides = {"all": chats, "last": one_for_each_turn}
    seconds: dict[str, list[float]] = {train_on: [] for train_on in sides}
    os.environ["FORKTUNE_CACHE"] = str(Path("turns-cache").absolute())
    for number in range(_TIMED_RUNS):
        for train_on, rows in sides.items():
            shutil.rmtree("turns-cache", ignore_errors=True)
            config = _config(train_on, batch_size=math.ceil(len(rows) / steps))
            summary = train(f"turns-{train_on}-{number}", config, rows=rows).read("summary.json")
            seconds[train_on].append(summary["train_seconds"])
    medians = {train_on: statistics.median(times) for train_on, times in seconds.items()}
    return {"chats": len(chats), "turns": len(one_for_each_turn), "seconds": seconds, "median seconds": medians}
