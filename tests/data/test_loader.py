import threading

from forktune.data.loader import DataLoader, RowBatch


def test_a_loader_that_is_dropped_does_not_wait_for_its_thread():
    """The garbage collector may drop it where waiting for a thread would deadlock."""
    is_loading, may_end, has_ended = (threading.Event() for _ in range(3))

    def load(batch):
        if batch.step == 2:
            is_loading.set()
            may_end.wait(10)
            has_ended.set()
        return batch.step

    loader = DataLoader([RowBatch([], step=1), RowBatch([], step=2)], load)
    assert next(loader) == 1 and is_loading.wait(10)
    del loader
    assert not has_ended.is_set()
    may_end.set()
