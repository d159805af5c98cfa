"""verl's `compute_score(data_source, solution_str, ground_truth, extra_info)`, which scores one response a call."""

import asyncio
import inspect
from collections.abc import Callable
from typing import Any

from forktune.data.column_names import lookup

RESPONSE = "solution_str"


def is_for_verl(function: Callable[..., Any]) -> bool:
    return RESPONSE in inspect.signature(function).parameters


def needs_ground_truth(function: Callable[..., Any]) -> bool:
    parameter = inspect.signature(function).parameters.get("ground_truth")
    return is_for_verl(function) and parameter is not None and parameter.default is parameter.empty


def as_ours(function: Callable[..., Any]) -> Callable[..., Any]:
    parameters = inspect.signature(function).parameters
    takes_any = any(one.kind is one.VAR_KEYWORD for one in parameters.values())

    def score(response: str, row: dict[str, Any]) -> Any:
        truth = lookup(row, "reward_model.ground_truth")
        keywords = {
            "data_source": lookup(row, "data_source"),
            RESPONSE: response,
            "ground_truth": lookup(row, "ground_truth") if truth is None else truth,
            "extra_info": lookup(row, "extra_info") or {},
        }
        return function(**{name: value for name, value in keywords.items() if takes_any or name in parameters})

    def scores(responses: list[str], rows: list[dict[str, Any]]) -> list[Any]:
        return [*map(score, responses, rows)]

    async def awaited_scores(responses: list[str], rows: list[dict[str, Any]]) -> list[Any]:
        return await asyncio.gather(*scores(responses, rows))

    return awaited_scores if inspect.iscoroutinefunction(function) else scores
