"""Tool calls by SFT on every turn: whether SmolLM2 learns to write one."""

import json
import random
import re
from pathlib import Path
from typing import Any

from benchmarks.learning.runs import train
from forktune.engine import generate

Chat = dict[str, Any]

# SmolLM2's own template writes neither tools nor calls. This one keeps its markers and adds both.
_TEMPLATE = (
    "<|im_start|>system\nYou may call these tools: {{ (tools or []) | tojson }}<|im_end|>\n"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}"
    "{% for call in message.tool_calls %}<call>{{ call.function | tojson }}</call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_CONFIG = {
    "method": "sft",
    "model": {"name": "HuggingFaceTB/SmolLM2-135M-Instruct", "lora": {}, "chat_template": _TEMPLATE},
    "train": {"learning_rate": 1e-3, "epochs": 2, "batch_size": 4},
}
_LONGEST_CHAT = 1500  # characters of JSON
_HELD_OUT = 16


def _short_chats(data: Path) -> list[Chat]:
    """Return the short chats that have a call, one for each opening question, in a fixed random order."""
    chats = json.loads((data / "glaive_toolcall_en_demo.json").read_text(encoding="utf-8"))
    by_question = {
        chat["conversations"][0]["value"]: chat
        for chat in chats
        if _up_to_each_call(chat) and len(json.dumps(chat)) <= _LONGEST_CHAT
    }
    return random.Random(0).sample(list(by_question.values()), len(by_question))


def _up_to_each_call(chat: Chat) -> list[Chat]:
    turns = chat["conversations"]
    calls = [index for index, turn in enumerate(turns) if turn["from"] == "function_call"]
    return [chat | {"conversations": turns[: index + 1]} for index in calls]


def calls(data: Path) -> dict[str, Any]:
    chats = _short_chats(data)
    held_out = [_up_to_each_call(chat)[0] for chat in chats[:_HELD_OUT]]
    folder = train("tool-calls", _CONFIG, rows=chats[_HELD_OUT:])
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
