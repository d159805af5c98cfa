"""A frozen tower runs once for each picture or clip. Its outputs are kept for the step, and on disk within a budget."""

import contextlib
import functools
import inspect
import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from forktune.data.fork import tensor_digest
from forktune.data.log import log
from forktune.data.storage import atomic, cache_folder, digest
from forktune.models import tower_items
from forktune.models.self_check.attempt import attempt
from forktune.models.self_check.towers import splitting_differs
from forktune.models.tower_items import Output

_HEADER_BYTES = 4096  # an allowance for each file


class TowerCache:
    def __init__(self, fingerprint: str, budget_bytes: int) -> None:
        self.fingerprint = fingerprint
        self.budget_bytes = budget_bytes
        self.folder = cache_folder("towers")
        self.recent: dict[str, Output] = {}
        self._free_bytes: int | None = None
        self._evictable: list[tuple[float, int, Path]] = []  # time of last use, size and path; the oldest last
        self._started = time.time()

    def attach(self, tower: Any) -> None:
        """The tower's first call, and its first with items that differ, are checked against its own forward."""
        forward = tower.forward
        names = list(inspect.signature(forward).parameters)
        main_input = names[0]  # the pixels or the audio features
        checked: set[bool] = set()

        def cached_forward(*args: Any, **kwargs: Any) -> Any:
            given = dict(zip(names, args, strict=False)) | kwargs
            arguments = {main_input: given[main_input]} | given
            items_differ = True in checked or tower_items.differ(arguments)
            if items_differ not in checked:
                objection = attempt(lambda: splitting_differs(tower, forward, arguments))
                if objection is not None:
                    log.warning(
                        f"The outputs of {type(tower).__name__} will not be cached, because {objection.reason}."
                    )
                    tower.forward = forward
                    return forward(*args, **kwargs)
                checked.add(items_differ)
            return tower_items.by_item(tower, arguments, functools.partial(self._output, forward))

        tower.forward = cached_forward

    def end_batch(self) -> None:
        """Let go of the outputs that were held in memory for this batch."""
        self.recent.clear()

    def _output(self, forward: Callable[..., Any], call: dict[str, Any]) -> Output:
        # Each item runs alone, so its output has the same bits whichever batch, or whichever run, first met it.
        content = {name: tensor_digest(value) if isinstance(value, Tensor) else value for name, value in call.items()}
        content.pop("use_cache", None)  # it differs between scoring and sampling, and means nothing to a tower
        key = digest(self.fingerprint, content)
        if key not in self.recent:
            path = self.folder / f"{key}.safetensors"
            output = self._read(path, next(iter(call.values())).device)
            if output is None:
                with torch.no_grad():
                    output = tower_items.flattened(forward(**call))
                self._write(path, output)
            self.recent[key] = output
        return self.recent[key]

    def _read(self, path: Path, device: torch.device) -> Output | None:
        try:
            with safe_open(path, "pt") as file:
                digests = json.loads(file.metadata()["digests"])
                output: Output = {
                    name: None if expected is None else file.get_tensor(name).clone()
                    for name, expected in digests.items()
                }
            if _digests(output) != digests:
                raise ValueError
            os.utime(path)  # eviction goes by this time
        except FileNotFoundError:
            return None
        except (SafetensorError, OSError, ValueError, KeyError, TypeError):
            log.warning(f"The cached encoder output {path} is damaged; computing it again.")
            return None
        return {name: None if value is None else value.to(device) for name, value in output.items()}

    def _write(self, path: Path, output: Output) -> None:
        tensors = {name: value.cpu().clone().contiguous() for name, value in output.items() if value is not None}
        if self._make_room(sum(value.nbytes for value in tensors.values()) + _HEADER_BYTES):
            with atomic(path) as draft:
                save_file(tensors, draft, {"digests": json.dumps(_digests(output))})

    def _make_room(self, size: int) -> bool:
        """Evict the oldest outputs that this run has not used. Evicting its own would make every epoch miss."""
        if not self.budget_bytes:
            return False
        if self._free_bytes is None:
            for path in self.folder.glob("*.safetensors"):
                with contextlib.suppress(FileNotFoundError):  # another process may be evicting too
                    self._evictable.append((path.stat().st_mtime, path.stat().st_size, path))
            self._evictable.sort(reverse=True)
            processes = int(os.environ.get("WORLD_SIZE", 1))
            self._free_bytes = (self.budget_bytes - sum(size for _, size, _ in self._evictable)) // processes
        while self._free_bytes < size and self._evictable:
            _, freed, path = self._evictable.pop()
            with contextlib.suppress(FileNotFoundError):
                if path.stat().st_mtime < self._started:
                    path.unlink()
                    self._free_bytes += freed
        if self._free_bytes < size:
            log.warning("The encoder cache is full; further outputs are recomputed. Raise train.encoder_cache_gb.")
            self.budget_bytes = 0
            return False
        self._free_bytes -= size
        return True


def _digests(output: Output) -> dict[str, str | None]:
    return {name: None if value is None else tensor_digest(value) for name, value in output.items()}
