"""Which assistant turns of a chat are learned, and how much: by `data.train_on`, and by the marks on a turn."""

from typing import Any

from forktune.data.column_names import as_number
from forktune.data.errors import BadRow, SkipRow
from forktune.data.example import Candidate, Message
from forktune.data.formats.options import TrainOn

# The names of OpenAI, LLaMA-Factory, ms-swift, axolotl, verl, slime and torchtune.
_WEIGHTS = ("weight", "loss_weight", "loss_scale")
_SWITCHES = ("loss", "train", "training", "loss_mask", "step_loss_mask")
_INVERSE_SWITCH = "masked"
MARKS = (*_WEIGHTS, *_SWITCHES, _INVERSE_SWITCH)
_WORDS = {"false": 0.0, "no": 0.0, "true": 1.0, "yes": 1.0}
UNWANTED = "the answer is marked as not to be learned, by a weight of 0 or a bad label"


def weight_of(marks: dict[str, Any]) -> float:
    """Return the product of a turn's marks."""
    weight = 1.0
    for name, mark in marks.items():
        number = _WORDS.get(str(mark).strip().lower(), as_number(mark))
        if number is None or number < 0 or (name not in _WEIGHTS and number not in (0, 1)):
            expected = "a number that is not negative" if name in _WEIGHTS else "true or false"
            raise BadRow(
                f'a turn\'s "{name}" must be {expected}, not {mark!r:.40}. Fix it, or set data.ignore=[{name}].'
            )
        weight *= 1 - number if name == _INVERSE_SWITCH else number
    return weight


def is_wanted(message: Message) -> bool:
    """Say whether a message is an assistant's turn that no mark rules out."""
    return message["role"] == "assistant" and message.get("weight") != 0


def split_for_sft(chat: list[Message], train_on: TrainOn) -> tuple[list[Message], Candidate]:
    """Return the messages before the first turn that is learned, and the rest."""
    # An assistant that speaks before anyone else has answered nothing, so that turn is context.
    first_input = next(index for index, message in enumerate(chat) if message["role"] != "system")
    wanted = [index for index, message in enumerate(chat) if index > first_input and is_wanted(message)]
    if not wanted:
        raise SkipRow(UNWANTED)
    scored = wanted if train_on == "all" else wanted[-1:]
    start = scored[0]
    return chat[:start], Candidate(chat[start:], [index - start for index in scored])


def candidate_of_pair(messages: list[Message], train_on: TrainOn) -> Candidate:
    """Return one side of a pair, from where the two part, with each of its wanted turns scored."""
    if train_on == "last" and not is_wanted(messages[-1]):  # the pair itself says what its last turns teach
        messages = [*messages[:-1], {key: value for key, value in messages[-1].items() if key != "weight"}]
    scored = [index for index, message in enumerate(messages) if is_wanted(message)]
    if not scored:
        raise SkipRow(UNWANTED)
    return Candidate(messages, scored)


def refuse_weights(candidates: list[Candidate]) -> None:
    """A method that compares whole answers has no use for a part of a turn's loss."""
    for candidate in candidates:
        for index in candidate.scored:
            if "weight" in candidate.messages[index]:
                raise BadRow(
                    f"a turn has the weight {candidate.messages[index]['weight']:g}, which only SFT can apply. Make it "
                    "0 or 1, or name its key in data.ignore."
                )
