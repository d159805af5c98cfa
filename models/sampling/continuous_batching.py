"""Continuous batching, for the models whose attention we can replace: a finished sample's row goes to a waiting one."""

import collections
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from forktune.data.fork import Answer, Fork
from forktune.models.attention.slot_attention import LayerCache, Step, attending_to
from forktune.models.device import to_device
from forktune.models.loaded_model import LoadedModel
from forktune.models.sampling.interface import SamplingParams, Stops
from forktune.models.sampling.samples import Sample, closing_gaps, draw


class Capacity(NamedTuple):
    rows: int  # samples that decode together
    slots: int  # prompts whose keys are kept
    prefill_tokens: int  # in one pass over new prompts; a longer one goes alone


class DecodingRow(NamedTuple):
    slot: int
    ids: list[int]  # those of its sample so far. The cache lacks only the last.


class SlotBatch:
    """The cache, and the passes that fill it. It is allocated in the first, which shows each layer's shapes."""

    def __init__(
        self, model: LoadedModel, capacity: Capacity, prompt_tokens: int, new_tokens: int, network: Any = None
    ) -> None:
        """`network` is the compiled model, where there is one."""
        self._model = model
        self._network = network
        # The compiler makes a new graph for a size of 1, and for a slice that takes all, so none of these is either.
        self._own_size = (capacity.rows + 1, new_tokens + 2)
        self._prompts_size = (max(2, capacity.slots), max(2, prompt_tokens))
        self._caches: dict[nn.Module, LayerCache] = {}
        self._prompt_lengths = [0] * self._prompts_size[0]
        self._first_positions: Tensor  # [slots], or [axes, slots] under M-RoPE

    @property
    def windows(self) -> set[int | None]:
        return {cache.window for cache in self._caches.values()}

    def prefill(self, prompts: dict[int, Fork]) -> Tensor:
        """Put each prompt in its slot, and return the logits of their next tokens, [prompts, V]."""
        scorer = self._model.scorer
        forks = [prompt.with_answers([Answer([scorer.pad_id])]) for prompt in prompts.values()]
        states = scorer.read_prompts(forks, self._model.plan, with_logits=True)
        if not self._caches:
            for layer, like in states.layers.items():
                self._caches[layer] = LayerCache(like, scorer.dtype, self._own_size, self._prompts_size)
            axes = states.next_positions.shape[:-1]
            self._first_positions = states.next_positions.new_zeros(*axes, len(self._prompt_lengths))
        for number, slot in enumerate(prompts):
            places = to_device(states.places[number], scorer.device)
            for layer, cache in self._caches.items():
                cache.store_prompt(slot, states.layers[layer], places)
            self._prompt_lengths[slot] = len(places)
            self._first_positions[..., slot] = states.next_positions[..., number]
        return states.logits

    def step(self, rows: Sequence[DecodingRow]) -> Tensor:
        """Return the logits of each row's next token, [rows, V]."""
        scorer = self._model.scorer
        seated: list[list[int]] = [[] for _ in self._prompt_lengths]
        table = []
        for number, row in enumerate(rows):
            seat = len(seated[row.slot])
            seated[row.slot].append(number)
            table.append((number, row.ids[-1], len(row.ids) - 1, row.slot, seat, self._prompt_lengths[row.slot]))
        numbers, tokens, columns, slots, seats, prompt_lengths = to_device(
            torch.tensor(table).T.contiguous(), scorer.device
        )
        most_seats = max(2, *map(len, seated))
        rows_by_seat = torch.tensor([taken + [0] * (most_seats - len(taken)) for taken in seated])

        biases = self._biases(columns, prompt_lengths, width=max(2, *(len(row.ids) for row in rows)))
        step = Step(numbers, columns, slots, seats, to_device(rows_by_seat, scorer.device), biases)
        positions = self._first_positions[..., slots] + columns
        network = scorer.model if self._network is None or len(rows) == 1 else self._network
        with attending_to(scorer.model, self._caches, step):
            return scorer.decode_step(network, tokens[:, None], positions[..., None])

    def move_rows(self, moves: dict[int, int], width: int) -> None:
        """`moves` gives each target row its source."""
        if moves:
            targets, sources = to_device(torch.tensor(list(moves.items())).T, self._model.scorer.device)
            for cache in self._caches.values():
                cache.move_rows(sources, targets, width)

    def _biases(self, columns: Tensor, prompt_lengths: Tensor, width: int) -> dict[int | None, Tensor]:
        """Return, for each window that a layer has, which of the cache's keys each row's new token may see."""
        prompt_columns = torch.arange(self._prompts_size[1], device=columns.device)
        own_ages = columns[:, None] - torch.arange(width, device=columns.device)  # [B, W]: how far back each key is
        prompt_ages = (columns + prompt_lengths)[:, None] - prompt_columns  # [B, L]
        exists = torch.cat([prompt_columns < prompt_lengths[:, None], own_ages >= 0], dim=1)
        biases = {}
        for window in self.windows:
            is_seen = exists if window is None else exists & (torch.cat([prompt_ages, own_ages], dim=1) < window)
            biases[window] = is_seen.float().log()[:, None, None, :]
        return biases


@torch.no_grad()
def decode_continuously(
    model: LoadedModel,
    groups: Sequence[list[Sample]],
    params: SamplingParams,
    stops: Stops,
    capacity: Capacity,
    on_token: Callable[[], None] = lambda: None,
    network: Any = None,
) -> None:
    """Finish every sample. Each of `groups` has those of one prompt."""
    longest_prompt = max(len(group[0].request.prompt.prompt) for group in groups)
    batch = SlotBatch(model, capacity, longest_prompt, params.max_new_tokens, network)
    unread = collections.deque(groups)
    waiting: collections.deque[Sample] = collections.deque()  # these have their first token, but no row
    rows: list[Sample] = []
    slot_of: dict[Sample, int] = {}

    def read_more_prompts(free_rows: int) -> bool:
        """Read as many as can begin at once, and draw their samples' first tokens. Say whether there were any."""
        taken_slots = {slot_of[sample] for sample in (*rows, *waiting) if not sample.finish_reason}
        by_slot: dict[int, list[Sample]] = {}
        tokens = 0
        for slot in sorted(set(range(capacity.slots)) - taken_slots):
            if not unread or free_rows <= 0:
                break
            tokens += len(unread[0][0].request.prompt.prompt)
            if by_slot and tokens > capacity.prefill_tokens:
                break
            by_slot[slot] = unread.popleft()
            free_rows -= len(by_slot[slot])
        if not by_slot:
            return False
        logits = batch.prefill({slot: group[0].request.prompt for slot, group in by_slot.items()})
        begun = {sample: slot for slot, group in by_slot.items() for sample in group}
        by_sample = [of_prompt for group, of_prompt in zip(by_slot.values(), logits, strict=True) for _ in group]
        draw(list(begun), torch.stack(by_sample), params, stops)
        slot_of.update(begun)
        waiting.extend(sample for sample in begun if not sample.finish_reason)
        return True

    while True:
        live = sum(not sample.finish_reason for sample in rows)
        if unread and live + len(waiting) < capacity.rows and read_more_prompts(capacity.rows - live - len(waiting)):
            continue
        # A new sample has no keys of its own yet, so it takes over a row as it is.
        rows = [waiting.popleft() if sample.finish_reason and waiting else sample for sample in rows]
        rows += [waiting.popleft() for _ in range(min(len(waiting), capacity.rows - len(rows)))]
        order = closing_gaps([not sample.finish_reason for sample in rows])
        if not order:
            return
        rows = [rows[source] for source in order]
        moves = {target: source for target, source in enumerate(order) if target != source}
        batch.move_rows(moves, width=max(len(sample.ids) for sample in rows))

        draw(rows, batch.step([DecodingRow(slot_of[sample], sample.ids) for sample in rows]), params, stops)
        on_token()
