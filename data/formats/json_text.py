"""JSON that stands as text inside a row, and the limit on nesting."""

import json
from collections.abc import Mapping
from typing import Any

from forktune.data import limits
from forktune.data.errors import BadRow

_TOO_DEEP = f"nested more than {limits.NESTING} levels deep. Flatten it."


def parse_json(text: str, column: str) -> Any:
    try:
        value = json.loads(text)
    except RecursionError:
        raise BadRow(_TOO_DEEP) from None
    except ValueError:
        raise BadRow(f'"{column}" holds a list or object that is not valid JSON. Write it with json.dumps.') from None
    check_nesting([value])
    return value


def check_nesting(outermost: Any) -> None:
    level = [outermost]
    for _ in range(limits.NESTING):
        children = (child for value in level for child in (value.values() if isinstance(value, Mapping) else value))
        level = [child for child in children if isinstance(child, dict | list)]
        if not level:
            return
    raise BadRow(_TOO_DEEP)
