"""Which assistant turns of a chat are learned: by `data.train_on`, and by the marks that data sets put on a turn."""

from typing import Literal

from forktune.data.errors import SkipRow
from forktune.data.example import Branch, Message
from forktune.data.formats.columns import as_number

TrainOn = Literal["last", "all"]

# OpenAI's, LLaMA-Factory's, ms-swift's and axolotl's names for whether a turn is learned.
_MARKS = ("weight", "loss_weight", "loss", "train", "training")
UNWANTED = "the answer is marked as not to be learned, by a weight of 0 or a false label"


def is_wanted(message: Message) -> bool:
    """Say whether a message is an assistant's turn that no mark rules out."""
    marks = [message[key] for key in _MARKS if key in message]
    is_ruled_out = any(as_number(mark) == 0 or str(mark).strip().lower() == "false" for mark in marks)
    return message["role"] == "assistant" and not is_ruled_out


def has_partial_weight(message: Message) -> bool:
    return any(as_number(message.get(key)) not in (None, 0, 1) for key in _MARKS)


def split_for_sft(chat: list[Message], train_on: TrainOn) -> tuple[list[Message], Branch]:
    """Return the messages before the first turn that is learned, and the rest."""
    # An assistant that speaks before anyone else has answered nothing, so that turn is context.
    first_input = next(index for index, message in enumerate(chat) if message["role"] != "system")
    wanted = [index for index, message in enumerate(chat) if index > first_input and is_wanted(message)]
    if not wanted:
        raise SkipRow(UNWANTED)
    scored = wanted if train_on == "all" else wanted[-1:]
    start = scored[0]
    return chat[:start], Branch(chat[start:], [index - start for index in scored])


def wanted_turns(messages: list[Message]) -> Branch:
    """Return one side of a pair, from where the two part, with each of its wanted turns scored."""
    scored = [index for index, message in enumerate(messages) if is_wanted(message)]
    if not scored:
        raise SkipRow(UNWANTED)
    return Branch(messages, scored)
