"""The project's one logger. `engine.console` decides how its messages are shown."""

import logging

log = logging.getLogger("forktune")


class WarnOnce:
    """Logs a warning the first time that its topic comes up. Each owner has its own, so a new run warns afresh."""

    def __init__(self) -> None:
        self._topics: set[str] = set()

    def __call__(self, topic: str, message: str) -> None:
        if topic not in self._topics:
            self._topics.add(topic)
            log.warning(message)
