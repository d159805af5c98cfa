"""What is worth telling the user about an example that is trained on. Each note completes "12 ..."."""

import re
from collections import Counter

from forktune.data.example import Example, reasoning_of, text_of
from forktune.data.formats.marks import TrainOn, has_unclear_mark, is_wanted

# A prompt that was put into a template before it was saved, as in mDPO's data.
_OWN_ROLE_MARKERS = re.compile(r"\b(USER|HUMAN):.*\bASSISTANT:\s*$", re.DOTALL | re.IGNORECASE)


def notes_on(example: Example, train_on: TrainOn, has_template: bool) -> Counter[str]:
    notes: Counter[str] = Counter()
    scored = [turn.message for turn in example.scored_turns()]
    assistant_turns = [message for message in example.messages if message["role"] == "assistant"]

    if any(not (text_of(turn) or reasoning_of(turn) or "tool_calls" in turn) for turn in scored):
        notes["have an empty answer"] = 1
    if scored and any(is_wanted(message) for message in example.prompt):
        if train_on == "last":
            notes["have earlier assistant turns, which are context and not scored; see data.train_on"] = 1
        else:
            notes["have assistant turns before the chats part or the user speaks, which are context"] = 1
    if scored and any(not is_wanted(turn) and turn not in scored for turn in assistant_turns):
        notes["have turns that are marked as not to be learned"] = 1
    if any(has_unclear_mark(turn) for turn in scored):
        notes["have a turn whose mark is not 0, 1, true or false, and is read as 1"] = 1
    if train_on == "all":
        notes["assistant turns are scored"] = len(scored)
        notes["tool calls are scored"] = sum(len(turn.get("tool_calls", ())) for turn in scored)
    last_text = text_of(example.prompt[-1])
    if has_template and last_text.rstrip().upper().endswith("ASSISTANT:") and _OWN_ROLE_MARKERS.search(last_text):
        notes[
            "have USER: and ASSISTANT: in their prompt. WARNING: the chat template adds its own markers around them. "
            "Remove them from the data, or give a model.chat_template that adds none"
        ] = 1
    return notes
