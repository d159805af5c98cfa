"""Two functions for `data.map`, as in data.map=examples/converting.py:rankings."""

from collections.abc import Sequence
from typing import Any

Row = dict[str, Any]


def rankings(tree: Row, node: Row | None = None, chat: Sequence[Row] = ()) -> list[Row]:
    """Of OpenAssistant's trees, each prompt with ranked replies becomes a ranking, after the turns that lead to it."""
    node = node or tree["prompt"]
    chat = [*chat, {"role": "user" if node["role"] == "prompter" else "assistant", "content": node["text"]}]
    replies = node.get("replies", [])
    answers = [{"answer": reply["text"], "rank": reply["rank"]} for reply in replies if reply.get("rank") is not None]
    rows = [{"prompt": chat, "answers": answers}] if node["role"] == "prompter" and len(answers) > 1 else []
    return rows + [row for reply in replies for row in rankings(tree, reply, chat)]


def votes(task: Row) -> list[Row]:
    """Of Label Studio's export, each vote of a pairwise task becomes a pair. Use the names that your task has."""
    data = task["data"]
    sides = {"left": (data["answer1"], data["answer2"]), "right": (data["answer2"], data["answer1"])}
    selected = [result["value"].get("selected") for one in task["annotations"] for result in one["result"]]
    return [{"prompt": data["prompt"], "chosen": sides[s][0], "rejected": sides[s][1]} for s in selected if s in sides]
