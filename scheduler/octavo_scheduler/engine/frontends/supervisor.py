"""Starts the front ends, and replaces any that exits or freezes."""

import asyncio
import time
from contextlib import suppress
from dataclasses import replace

import structlog

from octavo_common.children import Backoff
from octavo_common.errors import FatalError
from octavo_scheduler import messages
from octavo_scheduler.engine.engine import Engine
from octavo_scheduler.engine.frontends.process import Frontend
from octavo_scheduler.engine.tasks import spawn
from octavo_scheduler.engine.watchdog import freezes

log = structlog.get_logger()

_STOP_SECONDS = 3
_FROZEN_SECONDS = 10  # of silence, in which it neither ran nor waited for a core
_STUCK_SECONDS = 120  # of silence, whatever it did meanwhile


class Supervisor:
    """Keeps `--api-server-count` front ends running. A slow one is never taken for dead."""

    def __init__(self, setup: messages.Setup) -> None:
        self._setup = setup
        self._frontends: list[Frontend] = []
        self._tasks: list[asyncio.Task[None]] = []

    async def load_model(self) -> messages.ModelLoaded:
        """Starts the first front end, which reads the model's config and tokenizer."""
        model = await (await self._spawn()).expect(messages.ModelLoaded)
        self._setup = replace(self._setup, snapshot=model.snapshot)
        return model

    async def start(self, engine: Engine) -> None:
        """Starts the other front ends, and returns once they all listen."""
        while len(self._frontends) < self._setup.config.api_server_count:
            await self._spawn()
        for frontend in self._frontends:
            engine.frontend_joined(frontend)
        for frontend in self._frontends[:]:
            await _await_listening(frontend)
            spawn(_kill_if_frozen(frontend))
            self._tasks.append(spawn(self._keep_running(frontend, engine)))

    async def stop(self) -> None:
        """Lets the front ends send their callers' last messages, and exit."""
        for task in self._tasks:
            task.cancel()
        for frontend in self._frontends:
            frontend.channel.send(messages.Shutdown())
        with suppress(TimeoutError):
            async with asyncio.timeout(_STOP_SECONDS):
                for frontend in self._frontends:
                    await frontend.channel.closed.wait()

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        for frontend in self._frontends:
            frontend.kill()

    async def _spawn(self) -> Frontend:
        try:
            frontend = Frontend(self._setup)
        except OSError as error:
            raise FatalError(f"cannot start a front end: {error.strerror}") from error
        self._frontends.append(frontend)
        await frontend.connect()
        return frontend

    async def _keep_running(self, frontend: Frontend | None, engine: Engine) -> None:
        backoff = Backoff(first=0.1, longest=10, stable=10)
        while True:
            started = time.monotonic()
            if frontend:
                await frontend.channel.closed.wait()
            delay = backoff.next_delay(time.monotonic() - started)
            if frontend:
                self._frontends.remove(frontend)
                num_lost = engine.frontend_left(frontend)
                log.warning(
                    "front end exited",
                    pid=frontend.pid,
                    status=frontend.kill(),
                    requests_lost=num_lost,
                    restart_in_seconds=delay,
                )
            await asyncio.sleep(delay)
            frontend = None
            try:
                frontend = await self._spawn()
                spawn(_kill_if_frozen(frontend))
                engine.frontend_joined(frontend)
                await _await_listening(frontend)
            except FatalError as error:
                log.warning("cannot restart a front end", reason=str(error))


async def _kill_if_frozen(frontend: Frontend) -> None:
    closed, limits = frontend.channel.closed.wait(), (_FROZEN_SECONDS, _STUCK_SECONDS)
    if await freezes(frontend.pid, closed, lambda: 1 + frontend.num_messages, *limits):
        log.warning("front end frozen", pid=frontend.pid)
        frontend.kill()


async def _await_listening(frontend: Frontend) -> None:
    await frontend.expect(messages.Listening)
    log.info("front end started", pid=frontend.pid)
