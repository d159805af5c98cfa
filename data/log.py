"""The project's one logger, and printing text from users and models as text: no markup, and no control characters."""

import logging
import os
import re

from rich.console import Console

log = logging.getLogger("forktune")
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


class WarnOnce:
    """Logs a warning the first time that its topic comes up. Each owner has its own, so a new run warns afresh."""

    def __init__(self) -> None:
        self._topics: set[str] = set()

    def __call__(self, topic: str, message: str) -> None:
        if topic not in self._topics:
            self._topics.add(topic)
            log.warning(message)


def printable(text: str) -> str:
    return _CONTROL.sub(lambda match: ascii(match.group())[1:-1], text)


def terminal(stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


def is_main_process() -> bool:
    return os.environ.get("RANK", "0") == "0"
