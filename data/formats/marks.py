"""Which assistant turns of a chat are learned: by `data.train_on`, and by the marks that data sets put on a turn."""

from typing import Literal

from forktune.data.errors import SkipRow
from forktune.data.example import Branch, Message
from forktune.data.formats.columns import as_number

TrainOn = Literal["last", "all"]

# OpenAI's, LLaMA-Factory's, ms-swift's and axolotl's names for whether a turn is learned.
_MARKS = ("weight", "loss_weight", "loss", "train", "training")
_TRUTH_VALUES = {"false": 0.0, "true": 1.0}
UNWANTED = "the answer is marked as not to be learned, by a weight of 0 or a false label"


def is_wanted(message: Message) -> bool:
    """Say whether a message is an assistant's turn that no mark rules out."""
    return message["role"] == "assistant" and 0 not in _weights(message)


def has_unclear_mark(message: Message) -> bool:
    """Say whether a mark is something other than a yes or a no, such as 0.5 or "n/a"."""
    return any(weight not in (0, 1) for weight in _weights(message))


def _weights(message: Message) -> list[float | None]:
    """Return each of a message's marks as a number, or None where it is not one."""
    marks = [message[key] for key in _MARKS if key in message]
    return [_TRUTH_VALUES.get(str(mark).strip().lower(), as_number(mark)) for mark in marks]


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
