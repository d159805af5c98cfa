"""Seeded properties of ordering, sharing and packing."""

import random
from unittest.mock import patch

import pytest

from forktune.data import batching
from forktune.data.batching import computed_tokens, indices_for_rank, pack
from forktune.data.fork import Answer, Fork
from forktune.data.loader import Cursor, DataLoader, StepBatches, in_order
from forktune.models.scoring import layouts

SEEDS = pytest.mark.parametrize("seed", range(25))


def random_forks(rng):
    def ids():
        return [rng.randrange(9, 11) for _ in range(rng.randint(1, 20))]

    def answer():
        tokens = ids()
        return Answer(tokens, rng.choice([None, [*(rng.random() < 0.2 for _ in tokens[1:]), True]]))

    return [Fork(ids(), [answer() for _ in range(rng.randint(1, 4))]) for _ in range(rng.randint(1, 12))]


def laid_out(forks, shared):
    return layouts.shared(forks) if shared else layouts.padded(forks, 0)


@SEEDS
@pytest.mark.parametrize("shared", [True, False])
def test_micro_batches_hold_each_fork_once_within_the_budget(seed, shared):
    forks, budget = random_forks(rng := random.Random(seed)), rng.randint(10, 300)
    batches = pack([[fork] for fork in forks], budget, shared)
    assert sorted(item for batch in batches for item in batch) == list(range(len(forks)))
    for batch in batches:
        assert len(batch) == 1 or laid_out([forks[item] for item in batch], shared).ids.numel() <= budget


@SEEDS
@pytest.mark.parametrize("shared", [True, False])
def test_each_scored_token_is_predicted_from_the_token_before_it(seed, shared):
    forks = random_forks(random.Random(seed))
    batch = laid_out(forks, shared)
    before = [
        (fork.prompt + answer.ids)[len(fork.prompt) + position - 1]
        for fork in forks
        for answer in fork.answers
        for position in range(len(answer))
        if answer.loss_mask is None or answer.loss_mask[position]
    ]
    assert batch.ids.flatten()[batch.predicting].tolist() == before
    assert batch.ids.flatten()[batch.last].tolist() == [answer.ids[-1] for fork in forks for answer in fork.answers]


@SEEDS
def test_ranks_get_every_item_once_in_indices_for_ranks(seed):
    rng = random.Random(seed)
    costs, ranks = [rng.randint(1, 500) for _ in range(rng.randint(1, 40))], rng.randint(1, 8)
    shares = [indices_for_rank(costs, rank, ranks) for rank in range(ranks)]
    assert sorted(item for share in shares for item in share) == list(range(len(costs)))
    loads = [sum(costs[item] for item in share) for share in shares]
    assert max(loads) - min(loads) <= max(costs)


def test_each_epoch_visits_every_row_once_in_an_order_of_its_own_and_a_cursor_goes_on_from_any_step():
    batches = list(StepBatches(range(10), 4, range(1, 7), Cursor(), shuffle_seed=0))
    first, second = ([row for batch in epoch for row in batch.rows] for epoch in (batches[:3], batches[3:]))
    assert sorted(first) == sorted(second) == list(range(10)) and first != second
    for done, batch in enumerate(batches, 1):
        assert list(StepBatches(range(10), 4, range(done + 1, 7), batch.end, shuffle_seed=0)) == batches[done:]


def test_a_loaders_cursor_is_at_the_end_of_what_it_gave_and_not_of_what_it_has_loaded():
    loader = DataLoader(in_order(range(5), 2), lambda batch: sum(batch.rows))
    assert [(total, loader.cursor.position) for total in loader] == [(1, 2), (5, 4), (4, 5)]


@pytest.mark.parametrize("shared", [True, False])
def test_packing_is_first_fit_decreasing_and_sizes_each_row_only_twice(shared):
    items = [random_forks(random.Random(seed))[:1] for seed in range(150)]
    expected = []
    for index in sorted(range(len(items)), key=lambda index: -computed_tokens(items[index], shared)):
        fitting = (one for one in expected if computed_tokens([items[n][0] for n in (*one, index)], shared) <= 120)
        if (micro_batch := next(fitting, None)) is None:
            expected.append(micro_batch := [])
        micro_batch.append(index)
    with patch.object(batching._Size, "of", side_effect=batching._Size.of) as sized:
        assert pack(items, 120, shared) == expected and 1 < len(expected) < len(items)
    assert sized.call_count <= 2 * len(items)
