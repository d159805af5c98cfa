"""The formats in which data sets hold a prompt and its answers, each reduced to messages."""

from typing import Any, NamedTuple

from forktune.data.errors import BadRow, SkipRow, UnusedData
from forktune.data.example import Candidate, Message, Need, text_message, text_of
from forktune.data.formats import marks, prompts, rankings, templated
from forktune.data.formats.columns import Columns
from forktune.data.formats.options import ReadOptions
from forktune.data.formats.published import published_format

TIED = "no answer is rated above another"


class Conversation(NamedTuple):
    format_name: str
    prompt: list[Message]
    candidates: list[Candidate]
    tools: list[Any] | None
    ranked_pairs: list[tuple[int, int]] | None
    notes: list[str]  # each completes "12 ..."
    was_chat: bool
    question: str | None  # what `data.prompt` took from the row


class _Answers(NamedTuple):
    format_name: str
    answers: list[list[Message]]  # each may be a whole chat
    prompt: str | None = None  # where the format has it in a place of its own
    ranked_pairs: list[tuple[int, int]] | None = None
    notes: tuple[str, ...] = ()


def read_conversation(row: Columns, need: Need, options: ReadOptions) -> Conversation:
    """`need` is what to take from this one row, which a row that is labelled or paired up later has of its own."""
    given = _ranked_answers(row, need, options) or _Answers(*_given_answers(row, need))
    own = prompts.given_prompt(row, given.prompt, options)
    prompt, answers, was_chat = own.messages, given.answers, own.was_chat
    if own.was_templated and options.template.markers:
        answers = [templated.without_end(answer, options.template.markers) for answer in answers if answer]
    answers_follow_chat = all(len(answer) == 1 or (answer and answer[0]["role"] == "assistant") for answer in answers)
    if row.has("messages") and answers_follow_chat:
        prompt, answers = _from_chat(row, need, prompt, answers)
        was_chat |= prompt != own.messages
    prompt, endings = _split_where_they_part(prompt, answers)
    if own.messages and prompt == own.messages:
        prompts.refuse_begun_answer(prompt, endings)

    question = None
    if options.prompt is not None:
        prompt, question = prompts.asked_by_template(options.prompt, row, prompt)
    if all(message["role"] == "system" for message in prompt) and options.has_environment:
        prompt = [*prompt, text_message("user", "")]
    elif all(message["role"] == "system" for message in prompt):
        row.require("prompt")  # a missing column has the better message
        raise BadRow("the prompt has no user turn. Add one.")
    was_chat |= not (own.messages or question is not None) or sum(turn["role"] != "system" for turn in prompt) > 1
    prompt = prompts.with_system_column(prompt, row)
    if options.transcribes:
        prompt = prompts.with_language(prompt, row)

    candidates = []
    if need == "pair":
        candidates = [marks.candidate_of_pair(ending, options.train_on) for ending in endings]
    elif need == "completion":
        prompt, candidate = marks.split_for_sft(prompt + endings[0], options.train_on)
        candidates = [candidate]
    notes = list(given.notes)
    return Conversation(given.format_name, prompt, candidates, own.tools, given.ranked_pairs, notes, was_chat, question)


def _ranked_answers(row: Columns, need: Need, options: ReadOptions) -> _Answers | None:
    """Read the row by one of the published formats, unless it has what is needed in the usual columns."""
    if need == "prompt" and (row.has("prompt") or row.has("messages")):
        return None
    # Beside numbered responses, a column such as "response" is not taken for the answer unless it is named.
    if need == "completion" and row.has("completion") and (_names_completion(row) or "response_0" not in row.by_name):
        return None
    published = published_format(row)
    if published is None:
        return None
    measure, direction = rankings.measure_of(options.prefer_by or "")
    ranked = published.read(row, measure or None)
    if need == "prompt":
        return _Answers(published.name, ranked.answers[:1], ranked.prompt)

    rated = [index for index, score in enumerate(ranked.scores) if score is not None]
    if "score" not in row.used.values():  # this format has an order of its own, and the setting is for another source
        direction = 1
    selection = rankings.select([direction * ranked.scores[index] for index in rated], options.keeps_whole_rankings)
    if selection is None:
        raise SkipRow(TIED)
    answers = [ranked.answers[rated[index]] for index in selection.indices]
    notes = []
    if len(rated) < len(ranked.answers):
        notes.append("have an answer without a rating, which is left out")
    if options.need == "pair" and len(answers) < len(rated):
        notes.append("have answers between their best and their worst, which only data.pairs=all learns from")
    return _Answers(
        published.name, answers if need == "pair" else answers[:1], ranked.prompt, selection.pairs, tuple(notes)
    )


def _names_completion(row: Columns) -> bool:
    return "completion" in row.mapping or "completion" in row.by_name


def _given_answers(row: Columns, need: Need) -> tuple[str, list[list[Message]]]:
    """Return the name of the row's format, and its answers. Each answer may be a whole chat."""

    def answer_in(role: str) -> list[Message]:
        return row.messages(row.require(role), "assistant", role)

    if need == "completion" and _names_completion(row) and row.has("completion"):
        return "prompt and completion", [answer_in("completion")]
    if need == "pair" or row.has("chosen"):
        roles = ("chosen", "rejected") if need == "pair" or row.has("rejected") else ("chosen",)
        return "chosen and rejected", [answer_in(role) for role in roles]
    if need == "completion" and (row.has("prompt") or row.has("completion") or not row.has("messages")):
        # UltraChat has a prompt, and beside it the whole chat.
        role = "messages" if row.has("messages") and not row.column_for("completion") else "completion"
        return f"prompt and {role}", [answer_in(role)]
    return "prompts" if row.has("prompt") else "chats", []


def _from_chat(
    row: Columns, need: Need, prompt: list[Message], answers: list[list[Message]]
) -> tuple[list[Message], list[list[Message]]]:
    """Return the prompt and the answers of a row with a chat, which may end with an answer itself.

    A `prompt` beside the chat may only repeat a part of it. If it says anything else, the chat is left unread.
    """
    column = str(row.column_for("messages"))
    if prompt and (row.mapping.get("prompt") and "messages" not in row.mapping):
        return prompt, answers
    chat = row.messages(row.by_name[column], "user", "messages")
    texts = [text_of(message) for message in chat]
    places = [next((n for n, text in enumerate(texts) if text_of(turn).strip() in text), None) for turn in prompt]
    if None in places:
        return prompt, answers
    row.take(column, "messages")
    if prompt and need == "prompt":  # it says which turn is to be answered
        asked = max(place for place in places if place is not None)
        answered = next((n for n in range(asked + 1, len(chat)) if chat[n]["role"] == "assistant"), len(chat))
        return chat[:answered], []

    if chat and chat[-1]["role"] == "assistant":
        last_turn = chat.pop()
        if answers and not any(len(answer) == 1 and _says_the_same(answer[0], last_turn) for answer in answers):
            raise _two_answers(row, need, column, has_prompt=bool(prompt))
        is_the_answer = not answers or (need == "completion" and not row.has("chosen"))
        return chat, [[last_turn]] if is_the_answer else answers
    if need == "completion" and not answers:
        raise BadRow("the chat does not end with an assistant turn, so there is no answer to learn. Add one.")
    return chat, answers


def _says_the_same(one: Message, other: Message) -> bool:
    return text_of(one) == text_of(other)


def _two_answers(row: Columns, need: Need, column: str, has_prompt: bool) -> Exception:
    if need == "completion" and not row.has("chosen"):
        problem = f'"{column}" ends with an answer, and "{row.column_for("completion")}" holds another.'
        fix = "To learn the chat's, set data.columns.completion=null."
    else:
        problem = f'"{column}" already ends with an assistant turn, which is neither answer.'
        fix = "Remove that turn."
    if has_prompt:
        return UnusedData(f"{problem} {fix} To leave the chat out, add {column} to data.ignore.", [column])
    return BadRow(f"{problem} {fix}")


def _split_where_they_part(
    prompt: list[Message], answers: list[list[Message]]
) -> tuple[list[Message], list[list[Message]]]:
    """Move the messages that all the answers begin with into the prompt. Each answer keeps its last turn."""
    if any(not answer or answer[-1]["role"] != "assistant" for answer in answers):
        raise BadRow("an answer does not end with an assistant turn. Add one, or give the answer as text.")
    earlier = []
    for messages in zip(*(answer[:-1] for answer in answers), strict=False):
        if any(message != messages[0] for message in messages):
            break
        earlier.append(messages[0])
    endings = [answer[len(earlier) :] for answer in answers]
    if any(len(ending) > 1 for ending in endings):
        share_a_turn = any(message["role"] != "system" for message in earlier)
        if not share_a_turn and any(ending[0]["role"] != "assistant" for ending in endings):
            raise SkipRow("the two chats do not begin with the same prompt")

    def spoken(messages: list[Message]) -> list[str]:
        return [text_of(message).strip() for message in messages if message["role"] != "system"]

    if earlier and set(spoken(prompt)) <= {*spoken(earlier), ""}:  # the answers repeat the prompt
        has_system = earlier[0]["role"] == "system"
        prompt = [message for message in prompt if message["role"] == "system" and not has_system] + earlier
    elif earlier and earlier[0]["role"] != "assistant" and prompt[-1]["role"] == "user":
        raise BadRow(
            "the prompt differs from the user turn inside the answers. Fix it, or set data.columns.prompt=null."
        )
    else:
        prompt = prompt + earlier
    return prompt, endings
