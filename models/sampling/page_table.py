"""Who holds which page of the KV cache. This is the host's bookkeeping, and `paged_cache.py` has the tensors.

Sequences with a prefix in common hold the same pages, and one copies a page only to write into it. A sequence that has
ended is kept for a later one to go on from, until its pages are needed. A recurrent state is held in the same way.

    prompt      [3] [4] [5 ]         pages, of which the last is not full
    sample 1    [3] [4] [6] [8 ]     6 began as a copy of 5
    sample 2    [3] [4] [7 ]
"""

import bisect
from dataclasses import dataclass, field

from forktune.data.fork import common_length


class Pool:
    """Numbered places, each with a count of its holders. Place 0 is never given out, and takes what padding writes."""

    def __init__(self) -> None:
        self.holders = [1]
        self.free: list[int] = []
        self.copies: dict[int, int] = {}  # from each new place to its original. These are due before the next pass.

    @property
    def size(self) -> int:
        return len(self.holders) - 1

    @property
    def used(self) -> int:
        return self.size - len(self.free)

    def grow_to(self, size: int) -> None:
        self.free[:0] = range(size, self.size, -1)
        self.holders += [0] * (size - self.size)

    def take(self) -> int:
        place = self.free.pop()
        self.holders[place] = 1
        return place

    def share(self, places: list[int]) -> list[int]:
        for place in places:
            self.holders[place] += 1
        return list(places)

    def release(self, places: list[int]) -> None:
        for place in reversed(places):
            self.holders[place] -= 1
            if not self.holders[place]:
                self.free.append(place)

    def unshared(self, place: int) -> int:
        if self.holders[place] == 1:
            return place
        self.holders[place] -= 1
        copy = self.take()
        self.copies[copy] = place
        return copy


@dataclass(eq=False)
class Context:
    """The tokens of one sequence that the cache holds."""

    tokens: list[int] = field(default_factory=list)  # a media token is here as a mark of its content
    pages: list[int] = field(default_factory=list)
    state: list[int] = field(default_factory=list)  # the slot of the state after them, in a model that has one
    position_shift: tuple[int, ...] = (0,)  # the next token's position id less its index, for each axis of M-RoPE

    @property
    def state_slot(self) -> int:
        return self.state[0] if self.state else 0


class PageTable:
    def __init__(self, page_tokens: int, has_states: bool) -> None:
        self.page_tokens = page_tokens
        self.has_states = has_states
        self.pages = Pool()
        self.states = Pool()
        self._kept: dict[tuple[int, ...], Context] = {}  # the least recently used first
        self._in_order: list[tuple[int, ...]] = []

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_tokens)

    def longest_prefix(self, tokens: list[int]) -> tuple[Context, int]:
        """Return the kept sequence with the most leading tokens in common, and their number."""
        place = bisect.bisect(self._in_order, tuple(tokens))
        neighbours = self._in_order[max(0, place - 1) : place + 1]  # in sorted order, no other can have more
        if not neighbours:
            return Context(), 0
        best = max(neighbours, key=lambda kept: common_length(list(kept), tokens))
        self._kept[best] = self._kept.pop(best)
        return self._kept[best], common_length(list(best), tokens)

    def fork(self, source: Context, length: int) -> Context:
        """Return a new holder of the first `length` tokens. It has the state only if those are all."""
        pages = self.pages.share(source.pages[: self.pages_for(length)])
        state = self.states.share(source.state if length == len(source.tokens) else [])
        return Context(source.tokens[:length], pages, state, source.position_shift)

    def make_room(self, contexts: list[Context], new_tokens: int, spare: int = 0) -> bool:
        """Give up kept sequences until each context can be extended, with `spare` pages left. Say whether they can."""
        while True:
            pages = spare + sum(self._pages_to_extend(context, new_tokens) for context in contexts)
            states = sum(not one.state or self.states.holders[one.state[0]] > 1 for one in contexts if self.has_states)
            if pages <= len(self.pages.free) and states <= len(self.states.free):
                return True
            if not self._kept:
                return False
            oldest = next(iter(self._kept))
            del self._in_order[bisect.bisect_left(self._in_order, oldest)]
            self.release(self._kept.pop(oldest))

    def extend(self, context: Context, tokens: list[int]) -> None:
        """Call this after `make_room`, and before the pass that computes the tokens."""
        if len(context.tokens) % self.page_tokens:
            context.pages[-1] = self.pages.unshared(context.pages[-1])
        context.tokens += tokens
        context.pages += [self.pages.take() for _ in range(len(context.pages), self.pages_for(len(context.tokens)))]
        if self.has_states:
            context.state = [self.states.unshared(context.state[0]) if context.state else self.states.take()]

    def places(self, context: Context, start: int, stop: int) -> list[int]:
        """Return where some of its tokens are, among the tokens of all the pages."""
        size = self.page_tokens
        return [context.pages[index // size] * size + index % size for index in range(start, stop)]

    def keep(self, context: Context) -> None:
        """Its holder is done with it."""
        tokens = tuple(context.tokens)
        if tokens in self._kept:
            self.release(context)
        else:
            self._kept[tokens] = context
            bisect.insort(self._in_order, tokens)

    def release(self, context: Context) -> None:
        self.pages.release(context.pages)
        self.states.release(context.state)

    def _pages_to_extend(self, context: Context, new_tokens: int) -> int:
        must_copy = len(context.tokens) % self.page_tokens and self.pages.holders[context.pages[-1]] > 1
        return self.pages_for(len(context.tokens) + new_tokens) - len(context.pages) + bool(must_copy)
