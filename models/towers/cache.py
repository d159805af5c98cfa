"""A frozen tower runs once for each image or audio clip. Its outputs are kept for the step, and on disk."""

import functools
import inspect
import json
from collections.abc import Callable
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from forktune.data.cache import Cache, Dependencies
from forktune.data.fork import tensor_digest
from forktune.data.log import log
from forktune.data.storage import digest
from forktune.models.attempt import attempt
from forktune.models.towers import items
from forktune.models.towers.check import splitting_differs
from forktune.models.towers.items import Output


class TowerCache:
    def __init__(self, dependencies: Dependencies, budget_bytes: int) -> None:
        self.recent: dict[str, Output] = {}
        self._cache = Cache("towers", dependencies)
        self._cache.limit("train.encoder_cache_gb", budget_bytes)

    def attach(self, tower: Any) -> None:
        """The tower's first call, and its first with items that differ, are checked against its own forward."""
        forward = tower.forward
        names = list(inspect.signature(forward).parameters)
        main_input = names[0]  # the pixels or the audio features
        checked: set[bool] = set()

        def cached_forward(*args: Any, **kwargs: Any) -> Any:
            given = dict(zip(names, args, strict=False)) | kwargs
            arguments = {main_input: given[main_input]} | given
            items_differ = True in checked or items.differ(arguments)
            if items_differ not in checked:
                objection = attempt(lambda: splitting_differs(tower, forward, arguments))
                if objection is not None:
                    log.warning(
                        f"The outputs of {type(tower).__name__} will not be cached, because {objection.reason}."
                    )
                    tower.forward = forward
                    return forward(*args, **kwargs)
                checked.add(items_differ)
            return items.by_item(tower, arguments, functools.partial(self._output, forward))

        tower.forward = cached_forward

    def end_batch(self) -> None:
        """Let go of the outputs that were held in memory for this batch."""
        self.recent.clear()

    def _output(self, forward: Callable[..., Any], call: dict[str, Any]) -> Output:
        # Each item runs alone, so its output has the same bits whichever batch, or whichever run, first met it.
        content = {name: tensor_digest(value) if isinstance(value, Tensor) else value for name, value in call.items()}
        for name in ("use_cache", "rows_per_audio"):  # they differ between passes, and mean nothing to a tower
            content.pop(name, None)
        key = digest(content)
        if key not in self.recent:
            stored = next(self._cache.values(key), None)
            if stored is None:
                with torch.no_grad():
                    self.recent[key] = items.flattened(forward(**call))
                if not self._cache.is_full:
                    self._cache.add(key, _to_bytes(self.recent[key]))
            else:
                self.recent[key] = _from_bytes(stored, next(iter(call.values())).device)
        return self.recent[key]


def _to_bytes(output: Output) -> bytes:
    """The fields' names come first, on a line of their own, as safetensors keeps neither their order nor a None."""
    tensors = {name: value.cpu().clone().contiguous() for name, value in output.items() if value is not None}
    return json.dumps(list(output)).encode() + b"\n" + safetensors.torch.save(tensors)


def _from_bytes(stored: bytes, device: torch.device) -> Output:
    names, _, content = stored.partition(b"\n")
    tensors = safetensors.torch.load(content)
    return {name: tensors[name].to(device, copy=True) if name in tensors else None for name in json.loads(names)}
