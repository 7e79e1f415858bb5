"""Sends adapters to the scheduler, both at start-up and when the admin service loads one."""

import asyncio
import secrets
import shutil
from pathlib import Path

from octavo_common import weights
from octavo_common.errors import FatalError
from octavo_common.protos.worker_pb2 import Model
from octavo_scheduler.adapter_room import Room
from octavo_scheduler.errors import invalid, not_saved
from octavo_scheduler.frontend.adapters import reader
from octavo_scheduler.frontend.engine_client import EngineClient
from octavo_scheduler.messages import LoadAdapter, Setup
from octavo_scheduler.state import files


def at_start(setup: Setup, model: Model) -> list[LoadAdapter]:
    """Reads the adapters of `--lora-modules` and of the state folder. Raises FatalError."""
    loaded = []
    room = Room(setup.config.max_lora_memory)
    for name, source, copy in setup.adapters:
        try:
            reader.check_name(name, setup.config)
            if copy and files.digest(copy.folder, reader.FILES) != copy.digest:
                raise FatalError(f"its files in {copy.folder} are damaged or missing")
            folder = reader.find(str(copy.folder) if copy else source, room, model)
            loaded.append(LoadAdapter(name, source, reader.read(folder, model)))
        except (FatalError, OSError) as error:
            if not copy:
                raise FatalError(f"--lora-modules {name}={source}: {error}") from error
            record = copy.folder.parents[1] / "state.json"
            raise FatalError(
                f"cannot restore the adapter {name}: {error}. To do without, delete it in {record}"
            ) from error
        room = room._replace(taken=room.taken + loaded[-1].adapter.num_bytes)
    return loaded


class Loader:
    """Loads one adapter at a time, which bounds the memory and the disk that loading takes."""

    def __init__(self, engine: EngineClient, incoming: Path | None) -> None:
        self._engine = engine
        self._incoming = incoming
        self._turn = asyncio.Lock()

    async def load(self, name: str, source: str) -> str:
        """Returns the adapter's digest. A load finishes even if its caller leaves."""
        try:
            reader.check_name(name, self._engine.config)
        except FatalError as error:
            raise invalid("name", str(error)) from error
        await self._turn.acquire()
        loading = asyncio.create_task(self._load(name, source))
        loading.add_done_callback(lambda _: self._turn.release())
        return await asyncio.shield(loading)

    async def _load(self, name: str, source: str) -> str:
        room = Room.beside(self._engine.adapters, name, self._engine.config.max_lora_memory)
        target = self._incoming and self._incoming / secrets.token_hex(32)
        try:
            new = await asyncio.to_thread(self._read, name, source, room, target)
            await self._engine.load_adapter(new)
        except FatalError as error:
            raise invalid("path", str(error)) from error
        except OSError as error:
            raise not_saved(error) from error
        finally:
            if target:  # the scheduler has already moved the copy, if it keeps the adapter
                await asyncio.to_thread(shutil.rmtree, target, ignore_errors=True)
        return new.adapter.digest

    def _read(self, name: str, source: str, room: Room, target: Path | None) -> LoadAdapter:
        folder = reader.find(source, room, self._engine.model.spec)
        stamp = weights.stamp(paths := [folder / each for each in reader.FILES])
        adapter = reader.read(folder, self._engine.model.spec)
        copy = files.copy(folder, reader.FILES, target) if target else None
        if weights.stamp(paths) != stamp:
            raise FatalError("its files changed as they were read")
        return LoadAdapter(name, source, adapter, copy)
