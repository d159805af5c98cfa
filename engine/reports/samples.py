"""The same held-out prompts' answers at the start of a run and at a later evaluation."""

import collections
from typing import Any, NamedTuple

from forktune.data.example import Message, reasoning_of, text_with_calls
from forktune.data.media.modalities import MODALITIES
from forktune.engine.store.folder import RunFolder

Media = list[tuple[str, Any]]  # each one's kind, and the name that the logs have for it


class Pair(NamedTuple):
    prompt: str
    media: Media
    before: dict[str, Any]  # a line of samples.jsonl, or empty
    after: dict[str, Any]
    place: str  # at the start, if there is one


def side_by_side(folder: RunFolder, count: int, step: int) -> list[Pair]:
    """Take the last answers up to `step`.

    Without held-out data, show the last step's rollouts, which have nothing to be compared with.
    """
    at_start: list[dict[str, Any]] = []
    latest: dict[str, list[dict[str, Any]]] = collections.defaultdict(list)  # by split
    for sample in folder.records("samples.jsonl"):
        if sample["step"] > step:
            break
        kept = latest[sample["split"]] if sample["step"] else at_start
        if kept and kept[0]["step"] != sample["step"]:
            kept.clear()
        kept.append(sample)

    pairs: list[tuple[dict[str, Any], dict[str, Any]]]
    if not at_start:
        pairs = [({}, sample) for sample in latest["train"]]
    elif [*map(_question, at_start)] == [*map(_question, latest["eval"])]:
        pairs = list(zip(at_start, latest["eval"], strict=True))
    else:
        pairs = [(sample, {}) for sample in at_start]

    stride = max(1, len(pairs) // count)
    shown = []
    for before, after in pairs[::stride][:count]:
        row = after or before  # the data and its media may have moved since the start
        shown.append(Pair(row["prompt"], media_of(row), before, after, (before or after)["place"]))
    return shown


def media_of(record: dict[str, Any]) -> Media:
    return [(kind, logged) for kind in MODALITIES for logged in record.get(f"{kind}s", [])]


def _question(sample: dict[str, Any]) -> str:
    return sample["place"] if "messages" in sample else sample["prompt"]  # an environment may word it anew


class ShownTurn(NamedTuple):
    role: str | None  # None for a plain answer
    text: str
    media: Media


def turns_of(sample: dict[str, Any], with_reward: bool = True) -> list[ShownTurn]:
    """Return a logged answer or a whole episode, and then its reward."""
    turns = [_shown_turn(message) for message in sample.get("messages", [])]
    if "messages" not in sample:
        turns = [ShownTurn(None, sample["response"], [])]
    if "failure" in sample:
        return [*turns, ShownTurn(None, f"[the environment failed: {sample['failure']}]", [])]
    return turns + (
        [ShownTurn(None, f"[reward {sample['reward']:.3g}]", [])] if with_reward and "reward" in sample else []
    )


def _shown_turn(message: Message) -> ShownTurn:
    content = message["content"]
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    media = [(part["type"], part[part["type"]]) for part in parts if part["type"] != "text"]
    text = "\n".join(filter(None, [reasoning_of(message), text_with_calls(message | {"content": parts})]))
    return ShownTurn(message["role"], text, media)


def written_out(sample: dict[str, Any]) -> str:
    """Return the same as plain text."""
    lines = []
    for role, text, media in turns_of(sample):
        lines.append("".join([f"{role}: " if role else "", *(f"[{kind}] " for kind, _ in media), text]))
    return "\n".join(lines)
