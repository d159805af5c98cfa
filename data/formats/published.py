"""Published formats that say by a rank, a score or a vote which of a row's answers is the better.

To add one, write a function that gives its `Ranked`, and list it in `_FORMATS`.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from forktune.data.column_names import lookup, normalise
from forktune.data.errors import BadRow
from forktune.data.example import Message
from forktune.data.formats.columns import Columns
from forktune.data.formats.json_text import parse_json
from forktune.data.formats.rankings import number_in, ranking_column

_ARENA_SCORES = {"model_a": [1, 0], "model_b": [0, 1], "tie": [0, 0], "tie (bothbad)": [0, 0], "both_bad": [0, 0]}


class Ranked(NamedTuple):
    answers: list[list[Message]]  # each is one turn, or a whole chat
    scores: list[Any]  # a number for each, of which the higher is the better; None for an answer that was not rated
    prompt: str | None = None  # where it is not in one of the usual columns


class Format(NamedTuple):
    name: str
    columns: tuple[str, ...]  # a row that has them all has this format
    read: Callable[[Columns, str | None], Ranked]  # takes the name in `data.prefer_by` too
    listed_keys: tuple[str, ...] = ()  # where the first column is a list of objects: keys that those must have

    def fits(self, row: Columns) -> bool:
        if any(row.by_name.get(column) is None for column in self.columns):
            return False
        if not self.listed_keys:
            return True
        listed = _parsed(row.by_name[self.columns[0]], self.columns[0])
        if not isinstance(listed, list) or not all(isinstance(item, Mapping) for item in listed):
            return False
        return not listed or all(any(item.get(key) is not None for item in listed) for key in self.listed_keys)


def _parsed(value: Any, column: str) -> Any:
    """A cell of a CSV file or a workbook holds a list or an object as JSON."""
    is_json = isinstance(value, str) and "".join(value[:40].split()).startswith(("[{", '{"', "[]"))
    return parse_json(value, column) if is_json else value


def _answers_in(row: Columns, *columns: str) -> list[list[Message]]:
    return [row.messages(row.take(column, "answer"), "assistant", column) for column in columns]


def _listed(row: Columns, column: str, text_key: str) -> tuple[list[Mapping[str, Any]], list[list[Message]]]:
    """Return the objects in a column, and the answer that each holds."""
    items = _parsed(row.take(column, "answers"), column)
    return items, [row.messages(item.get(text_key), "assistant", f"{column}.{text_key}") for item in items]


def _zero_or_one(row: Columns, column: str, meaning: str, role: str = "winner") -> float:
    number = number_in(row.take(column, role), column)
    if number not in (0, 1):
        raise BadRow(f'"{column}" must be 0 or 1, {meaning}, not {number:g}.')
    return number


def _safe_rlhf(row: Columns, prefer_by: str | None) -> Ranked:
    candidates = [name for name in row.by_name if name.endswith("_id")]
    column = ranking_column(row, prefer_by, candidates, "says which response won")
    winner = _zero_or_one(row, column, "the number of the response that won", role="score")
    return Ranked(_answers_in(row, "response_0", "response_1"), [1 - winner, winner])


def _nectar(row: Columns, prefer_by: str | None) -> Ranked:
    items, answers = _listed(row, "answers", "answer")
    return Ranked(answers, [-number_in(item.get("rank"), "answers.rank") for item in items])  # rank 1 is the best


def _scored_answers(row: Columns, prefer_by: str | None) -> Ranked:
    items, answers = _listed(row, "answers", "answer")
    return Ranked(answers, [number_in(item.get("score"), "answers.score") for item in items])


def _ultrafeedback(row: Columns, prefer_by: str | None) -> Ranked:
    items, answers = _listed(row, "completions", "response")
    row.used["completions"] = "score"
    measure = prefer_by or "overall_score"
    scores = []
    for item in items:
        ratings = {
            name: value.get("Rating")
            for name, value in (item.get("annotations") or {}).items()
            if isinstance(value, Mapping)
        }
        measures = {name: value for name, value in item.items() if name.endswith("score")} | ratings
        if normalise(measure) not in map(normalise, measures):
            raise BadRow(f'a completion has no "{measure}". Set data.prefer_by to one of: {", ".join(measures)}.')
        score = lookup(measures, measure)
        scores.append(None if score in (None, "N/A") else number_in(score, measure))
    return Ranked(answers, scores)


def _shp(row: Columns, prefer_by: str | None) -> Ranked:
    a_won = _zero_or_one(row, "labels", "where 1 says that A won")
    return Ranked(_answers_in(row, "human_ref_a", "human_ref_b"), [a_won, 1 - a_won], row.take("history", "prompt"))


def _arena(row: Columns, prefer_by: str | None) -> Ranked:
    winner = row.take("winner", "winner")
    scores = _ARENA_SCORES.get(str(winner).strip().lower())
    if scores is None:
        raise BadRow(f'"winner" must be one of {", ".join(_ARENA_SCORES)}, not {winner!r:.40}.')
    return Ranked(_answers_in(row, "conversation_a", "conversation_b"), scores)


def _summaries(row: Columns, prefer_by: str | None) -> Ranked:
    _, answers = _listed(row, "summaries", "text")
    choice = _zero_or_one(row, "choice", "the number of the summary that won")
    info = _parsed(row.take("info", "prompt"), "info")
    if len(answers) != 2 or not isinstance(info, Mapping) or not (info.get("post") or info.get("article")):
        raise BadRow('a comparison needs two "summaries", and a post or an article in "info".')
    subreddit = info.get("subreddit") and f"r/{info['subreddit']}"
    fields = {
        "SUBREDDIT": subreddit,
        "TITLE": info.get("title"),
        "POST": info.get("post"),
        "ARTICLE": info.get("article"),
    }
    prompt = "".join(f"{name}: {text}\n\n" for name, text in fields.items() if text) + "TL;DR:"
    return Ranked(answers, [1 - choice, choice], prompt)


def _ms_swift(row: Columns, prefer_by: str | None) -> Ranked:
    """The chat ends with the chosen answer. Each rejected one takes the place of all after the last user turn."""
    chat = row.messages(row.take("messages", "chosen"), "user", "messages")
    given = row.take("rejected_response", "rejected")
    is_several = isinstance(given, list) and all(isinstance(text, str) for text in given)
    rejected = [row.messages(one, "assistant", "rejected_response") for one in (given if is_several else [given])]
    asked = max((number for number, message in enumerate(chat, 1) if message["role"] == "user"), default=0)
    return Ranked([chat, *(chat[:asked] + answer for answer in rejected)], [1] + [0] * len(rejected))


_FORMATS = (
    Format("two responses and a label", ("response_0", "response_1"), _safe_rlhf),
    Format("ranked answers", ("answers",), _nectar, listed_keys=("answer", "rank")),
    Format("scored answers", ("answers",), _scored_answers, listed_keys=("answer", "score")),
    Format("UltraFeedback's completions", ("completions",), _ultrafeedback, listed_keys=("response",)),
    Format("SHP's comments", ("history", "human_ref_a", "human_ref_b", "labels"), _shp),
    Format("Chatbot Arena's votes", ("conversation_a", "conversation_b", "winner"), _arena),
    Format("compared summaries", ("summaries", "info", "choice"), _summaries, listed_keys=("text",)),
    Format("a chat and a rejected response", ("messages", "rejected_response"), _ms_swift),
)


def published_format(row: Columns) -> Format | None:
    if row.has("chosen"):
        return None
    return next((known for known in _FORMATS if known.fits(row)), None)
