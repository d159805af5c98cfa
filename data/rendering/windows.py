"""Short stand-ins for the contexts of a long chat, so that its cost does not grow with the square of its turns.

A turn's window is the chat's opening, and then the messages from the scored turn before it on. Where a template only
appends, a window's rendering ends as the real context's does. Whoever uses windows must check that it does.
"""

import itertools
from collections.abc import Iterator

from forktune.data.example import Example, Message, ScoredTurn

FEWEST_TURNS = 4  # with fewer, windows and their check cost more than they save


def real_turn(example: Example, candidate: int, number: int) -> ScoredTurn:
    """Return one of a candidate's scored turns, with all its context."""
    messages, scored = example.candidates[candidate]
    return ScoredTurn(candidate, example.prompt + messages[: scored[number]], messages[scored[number]])


def opening(example: Example, candidate: int) -> list[Message]:
    """Return the messages before the first answer to a user, which many templates treat in a way of their own."""
    context = real_turn(example, candidate, 0).context
    for length, (before, message) in enumerate(itertools.pairwise(context), 1):
        if (before["role"], message["role"]) == ("user", "assistant"):
            return context[:length]
    return context


def windowed_turns(example: Example, candidate: int) -> Iterator[ScoredTurn]:
    """Yield each of a candidate's scored turns after the first, with its window for a context."""
    messages, scored = example.candidates[candidate]
    start = opening(example, candidate)
    for previous, index in itertools.pairwise(scored):
        yield ScoredTurn(candidate, start + messages[previous:index], messages[index])
