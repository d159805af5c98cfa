"""How many samples decode together, and how large their cache is, in a given amount of memory."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from forktune.models.attention.paged_attention import LayerPages
from forktune.models.sampling.interface import Request
from forktune.models.sampling.paged_cache import PagedCache

BYTES_PER_LOGIT = 24  # in drawing a token
_STATES_PER_ROW = 2  # its own, and one of a prompt or of a sample that has ended


class Sizes(NamedTuple):
    rows: int
    pages: int
    states: int


def sizes(
    cache: PagedCache, requests: Sequence[Request], new_tokens: int, vocabulary: int, memory: float, most_rows: int
) -> Sizes:
    """The cache gets what the samples could need at their full length, or else all of `memory` that the rows leave.

    The rows are not limited to what fits at full length: most samples end sooner, and the others can wait.
    """
    table = cache.table
    prompt_pages = sorted((table.pages_for(len(request.prompt.prompt)) for request in requests), reverse=True)
    own_pages = table.pages_for(new_tokens) + 1  # with a copy of the prompt's last

    row_bytes = vocabulary * BYTES_PER_LOGIT + _STATES_PER_ROW * cache.state_bytes
    if not cache.by_flash:  # a table's rows and its width may each be padded to twice their size
        row_bytes += 4 * (prompt_pages[0] + own_pages) * max(map(_bytes_to_read_a_page, cache.pages.values()))
    rows = min(most_rows, sum(request.count for request in requests), rounded_down(memory / 2 / row_bytes))

    # Thrice the prompts that the rows would fill, since a prompt keeps its pages until its last sample ends.
    prompts = min(rows, math.ceil(3 * rows / max(request.count for request in requests)))
    wanted = table.pages.used + sum(prompt_pages[:prompts]) + rows * own_pages
    fitting = rounded_down((memory - rows * row_bytes) / cache.page_bytes)
    one_sample = prompt_pages[0] + own_pages
    return Sizes(rows, max(one_sample, min(wanted, fitting)), _STATES_PER_ROW * rows)


def _bytes_to_read_a_page(pages: LayerPages) -> int:
    """Without FlashAttention, each head has a weight and two indices for each row that it sums, and its scores."""
    _, tokens, _, head_size = pages.keys.shape
    return pages.kind.heads * (12 * head_size + 24 * tokens)


def rounded_down(count: float, bits: int = 5) -> int:
    """A batch's size decides how its sums round, so a small change in the free memory should not change it."""
    whole = max(1, int(count))
    unit = 2 ** max(0, whole.bit_length() - bits)
    return whole // unit * unit
