"""The LoRA adapters that are served, by name."""

from dataclasses import replace

import structlog

from octavo_scheduler.adapter_room import Room
from octavo_scheduler.errors import Reason, RequestError, invalid
from octavo_scheduler.messages import AdapterInfo
from octavo_scheduler.params import Adapter
from octavo_scheduler.request import Request

log = structlog.get_logger()

MAX_ADAPTERS = 1024


class Adapters:
    """Holds each adapter's weights, so that no worker needs its files, which may change."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._weights: dict[str, Adapter] = {}
        self.infos: dict[str, AdapterInfo] = {}  # what front ends are told

    def check_room(self, name: str, adapter: Adapter) -> None:
        if name not in self.infos and len(self.infos) >= MAX_ADAPTERS:
            raise invalid("name", f"{MAX_ADAPTERS} adapters are loaded already: unload one")
        room = Room.beside(self.infos, name, self._max_bytes)
        if objection := room.objection(adapter.num_bytes):
            raise invalid("path", objection)

    def check_served(self, name: str) -> None:
        if name not in self.infos:
            raise _not_found(name, "name")

    def load(self, name: str, source: str, adapter: Adapter) -> None:
        """Adds an adapter, in place of any with that name."""
        self._weights[name] = adapter
        self.infos[name] = AdapterInfo(source, adapter.digest, adapter.chat, adapter.num_bytes)
        log.info("adapter loaded", name=name, digest=adapter.digest, bytes=adapter.num_bytes)

    def unload(self, name: str) -> None:
        del self._weights[name], self.infos[name]
        log.info("adapter unloaded", name=name)

    def attach(self, request: Request) -> Request:
        """Gives the request the weights that its adapter has now. Raises if it is unloaded."""
        if not request.adapter_name:
            return request
        if not (adapter := self._weights.get(request.adapter_name)):
            raise _not_found(request.adapter_name, "model")
        is_current = adapter == request.params.adapter  # or else the hashes are stale
        return replace(
            request,
            params=replace(request.params, adapter=adapter),
            prompt_hashes=request.prompt_hashes if is_current else [],
        )


def _not_found(name: str, field: str) -> RequestError:
    return RequestError(Reason.MODEL_NOT_FOUND, f"there is no adapter {name[:200]}", field)
