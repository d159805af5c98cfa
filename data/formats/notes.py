"""What is worth telling the user about an example that is trained on. Each note completes "12 ..."."""

from collections import Counter

from forktune.data.example import Example, reasoning_of, text_of
from forktune.data.formats.marks import is_wanted
from forktune.data.formats.options import TrainOn


def notes_on(example: Example, train_on: TrainOn) -> Counter[str]:
    notes: Counter[str] = Counter()
    scored = [candidate.messages[index] for candidate in example.candidates for index in candidate.scored]
    assistant_turns = [message for message in example.messages if message["role"] == "assistant"]

    if any(not (text_of(turn) or reasoning_of(turn) or "tool_calls" in turn) for turn in scored):
        notes["have an empty answer"] = 1
    if scored and any(is_wanted(message) for message in example.prompt):
        if train_on == "last" and len(example.candidates) == 1:
            notes["have earlier assistant turns, which are context and not scored; see data.train_on"] = 1
        else:
            notes["have assistant turns before the chats part or the user speaks, which are context"] = 1
    if scored and any(not is_wanted(turn) for turn in assistant_turns):
        notes["have turns that are marked as not to be learned"] = 1
    if any("weight" in turn for turn in scored):
        notes["have turns whose weight multiplies their loss"] = 1
    if train_on == "all":
        notes["assistant turns are scored"] = len(scored)
        notes["tool calls are scored"] = sum(len(turn.get("tool_calls", ())) for turn in scored)
    return notes
