"""A reward gets the batch's responses and their rows, and returns a number for each."""

import re
from typing import Any


def right_and_brief(responses: list[str], rows: list[dict[str, Any]]) -> list[float]:
    scores = []
    for response, row in zip(responses, rows, strict=True):
        is_right = re.findall(r"\d+", response)[-1:] == [str(row["answer"])]
        scores.append(is_right - len(response) / 200)
    return scores
