"""Tensors that are spread over ranks, to and from files, through `torch.distributed.checkpoint`.

The files are safetensors, each tensor with its offset in the whole. That package's default storage keeps its index as a
pickle, and resuming somebody else's run would then run their code.
"""

import contextlib
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.distributed import checkpoint

_BYTES_A_FILE = 1_000_000_000  # a rank holds a file in main memory, twice, while it writes it


def write(folder: Path, tensors: dict[str, Tensor], ranks: int) -> None:
    """Every rank calls this."""
    file_numbers = {}
    bytes_so_far = 0
    for name, tensor in tensors.items():
        file_numbers[name] = 1 + bytes_so_far // _BYTES_A_FILE
        bytes_so_far += tensor.numel() * tensor.element_size() // ranks
    writer = checkpoint.HuggingFaceStorageWriter(str(folder), file_numbers, save_distributed=True)
    with _raising_the_cause():
        checkpoint.save({name: tensor.detach() for name, tensor in tensors.items()}, storage_writer=writer)


class Reader:
    """Reads the safetensors files of a folder, whether they hold parts of tensors or whole ones."""

    def __init__(self, folder: Path) -> None:
        self._storage = checkpoint.HuggingFaceStorageReader(str(folder))
        stored: dict[str, Any] = self._storage.read_metadata().state_dict_metadata
        self.shapes = {key: tensor.size for key, tensor in stored.items()}  # of the whole tensors
        self.dtypes = {key: tensor.properties.dtype for key, tensor in stored.items()}

    def read_into(self, tensors: dict[str, Tensor]) -> None:
        """A sharded tensor gets this rank's part, for which no other rank is needed."""
        with warnings.catch_warnings(), _raising_the_cause():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            checkpoint.load(tensors, storage_reader=self._storage, no_dist=True)


@contextlib.contextmanager
def _raising_the_cause() -> Iterator[None]:
    """Have every rank raise what went wrong on any, such as a full disk, in place of the package's wrapper."""
    try:
        yield
    except checkpoint.CheckpointException as wrapper:
        cause, _ = next(iter(wrapper.failures.values()))
        raise cause from None
