"""Carries out the admin service's changes."""

import asyncio
from collections.abc import Callable
from typing import assert_never

import structlog

from octavo_common.errors import FatalError
from octavo_scheduler.engine.adapters import Adapters
from octavo_scheduler.engine.fleet.fleet import Fleet
from octavo_scheduler.errors import Reason, RequestError, not_saved
from octavo_scheduler.messages import DrainWorker, LoadAdapter, UnloadAdapter
from octavo_scheduler.state.base import State

log = structlog.get_logger()

Change = DrainWorker | LoadAdapter | UnloadAdapter


class Admin:
    """Makes one change at a time, and records each change first, so that a restart keeps it."""

    def __init__(self, state: State, adapters: Adapters, fleet: Fleet) -> None:
        self._state = state
        self._adapters = adapters
        self._fleet = fleet
        self._turn = asyncio.Lock()

    def load_at_start(self, loaded: list[LoadAdapter]) -> None:
        """Loads the adapters and empties the list, so that unloading one frees its memory."""
        while loaded:
            new = loaded.pop(0)
            try:
                self._adapters.check_room(new.name, new.adapter)
            except RequestError as error:
                raise FatalError(f"the adapter {new.name}: {error.message}") from error
            self._adapters.load(new.name, new.source, new.adapter)

    async def settle(self) -> None:
        """Brings the record in line with the command line, once the start has succeeded."""
        async with self._turn:
            try:
                await self._record(self._state.settle)
            except RequestError as error:
                raise FatalError(error.message) from error

    async def carry_out(self, change: Change) -> RequestError | None:
        async with self._turn:
            try:
                await self._carry_out(change)
            except RequestError as error:
                return error
        return None

    async def _carry_out(self, change: Change) -> None:
        match change:
            case LoadAdapter(name, source, adapter, copy):
                self._adapters.check_room(name, adapter)
                await self._record(lambda: self._state.record_load(name, source, copy))
                self._adapters.load(name, source, adapter)
            case UnloadAdapter(name):
                self._adapters.check_served(name)
                await self._record(lambda: self._state.record_unload(name))
                self._adapters.unload(name)
            case DrainWorker(worker_id):
                await self._drain(worker_id)
            case _:
                assert_never(change)

    async def _drain(self, worker_id: str) -> None:
        """Drains even if the record fails, since a full disk must not keep a bad worker."""
        if not (worker := self._fleet.workers.get(worker_id)):
            raise RequestError(
                Reason.WORKER_NOT_FOUND, f"there is no worker {worker_id[:200]}", "id"
            )
        self._fleet.drain(worker)
        try:
            await self._record(lambda: self._state.record_drain(worker.hello.process_id))
        except RequestError as error:
            log.warning("drain not recorded", worker=worker_id, reason=error.message)

    async def _record(self, write: Callable[[], None]) -> None:
        try:
            await asyncio.to_thread(write)
        except OSError as error:
            raise not_saved(error) from error
