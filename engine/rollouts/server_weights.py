"""Giving a vLLM server the policy's weights, through a folder that both see: as an adapter, or else whole."""

import uuid
from pathlib import Path
from typing import Any

from forktune.data.storage import remove
from forktune.engine import event_loop
from forktune.engine.distributed.process_group import ProcessGroup
from forktune.engine.errors import RunFailure
from forktune.engine.rollouts.vllm_server import Reply, UnknownAdapter, VllmServer
from forktune.models.io import saving
from forktune.models.loaded_model import LoadedModel

_PREFIX = "forktune-"


class ServerWeights:
    def __init__(self, server: VllmServer, policy: LoadedModel, processes: ProcessGroup, parent: Path) -> None:
        self._server = server
        self._policy = policy
        self._processes = processes
        self._parent = parent.resolve()
        self._is_adapter = bool(policy.adapters.active)
        self._name: str | None = None  # of the version that was sent. Each has its own, as cached keys go by it.
        self.base = event_loop.start(server.base_model()).result()

    @property
    def _folder(self) -> Path:
        return self._parent / f".{self._name}.partial"  # a run's next start removes what a kill leaves

    def send(self) -> None:
        """Every rank calls this, once none of its requests is running."""
        policy, is_main = self._policy, self._processes.is_main
        is_frozen = policy.trainable.is_frozen
        # A run that trains whole weights takes the server over, as it must when it resumes after a kill.
        if self._name is None and (self._is_adapter or is_frozen):
            event_loop.start(self._require_weights(None)).result()
        if is_frozen and not self._is_adapter and policy.location.base in (self.base["id"], self.base.get("root")):
            return
        # This comes first, since it is where the ranks learn of one that has failed.
        name = self._processes.all_gather([f"{_PREFIX}{uuid.uuid4().hex}"])[0]
        weights = saving.gather_weights(policy, keep=is_main, dtype=None if self._is_adapter else policy.scorer.dtype)
        self._remove()
        self._name = name
        if is_main:
            self._folder.mkdir(parents=True)
            saving.save_weights(policy, weights, self._folder)
            load = self._server.load_adapter if self._is_adapter else self._server.load_weights
            event_loop.start(load(name, self._folder)).result()
        self._processes.barrier()

    async def complete(self, ids: list[int], settings: dict[str, Any], media: list[dict[str, str]]) -> Reply:
        """Sample from the version that was sent last."""
        name = self._name
        if name is not None and self._is_adapter:
            try:
                reply = await self._server.complete(name, ids, settings, media)
            except UnknownAdapter:
                await self._server.load_adapter(name, self._folder)
                reply = await self._server.complete(name, ids, settings, media)
        else:
            reply = await self._server.complete(self.base["id"], ids, settings, media, cache_salt=name)
        await self._require_weights(None if self._is_adapter else name)  # another run may come and go within a batch
        return reply

    async def _require_weights(self, name: str | None) -> None:
        """None stands for the server's own. Those of a run may be too close to them for the gap to show it."""
        found = await self._server.weights_name()
        if name is not None and found != name:
            raise RunFailure(
                f"{self._server.title} no longer has these weights. It has been started again, or another run has "
                "sent it its own. Whole weights need a server to themselves."
            )
        if name is None and str(found).startswith(_PREFIX):
            raise RunFailure(
                f"{self._server.title} has the weights of another run, which is still going on or was killed. Wait "
                "for that run, or start the server again."
            )

    def close(self) -> None:
        """Leave the server as it was."""
        if self._name is not None and self._processes.is_main and not self._is_adapter:
            self._server.restore_weights(self._name, self.base["root"])
        self._remove()
        self._name = None

    def _remove(self) -> None:
        if self._name is not None and self._processes.is_main:
            if self._is_adapter:
                self._server.unload_adapter(self._name)
            remove(self._folder)
