"""One front end's process, and the scheduler's end of the channel to it."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

from octavo_common.children import Child
from octavo_common.errors import FatalError
from octavo_scheduler import messages
from octavo_scheduler.channel import Channel

Expected = TypeVar("Expected", messages.ModelLoaded, messages.Listening)


class Frontend:
    """A front end, from its start to its exit. Its replacement is a new one, with a new channel."""

    receive: Callable[[messages.ToEngine], None]  # the engine sets it before the front end serves

    def __init__(self, setup: messages.Setup) -> None:
        self._process = Child(["octavo_scheduler.frontend"], setup, pass_fds=[setup.http_fd])
        self.pid = self._process.pid
        self.channel = Channel[messages.ToFrontend, messages.StartUpMessage | messages.ToEngine](
            self._receive
        )
        self.outbox = messages.Outputs()  # what `flush` will send
        self.staged_pieces: list[bytes] = []  # of the adapter that it is sending
        self.num_messages = 0  # from the front end; it rises while that event loop runs
        self._start_up_messages: asyncio.Queue[messages.StartUpMessage] = asyncio.Queue()

    async def connect(self) -> None:
        await self.channel.open(self._process.pipe.socket)

    async def expect(self, kind: type[Expected]) -> Expected:
        """Waits for the next message of its start-up. Raises FatalError if it fails instead."""
        waits = [
            arrival := asyncio.create_task(self._start_up_messages.get()),
            asyncio.create_task(self.channel.closed.wait()),
        ]
        try:
            await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        finally:
            message = arrival.result() if arrival.done() else None
            for task in waits:
                task.cancel()
        if isinstance(message, kind):
            return message
        if isinstance(message, messages.StartFailed):
            raise FatalError(message.reason)
        raise FatalError(f"a front end exited with status {self.kill()} as it started")

    def flush(self) -> None:
        if self.outbox:
            self.channel.send(self.outbox)
            self.outbox = messages.Outputs()

    def kill(self) -> int:
        """Ends the process, if it has not ended, and returns its exit status."""
        return self._process.end()

    def _receive(self, message: messages.StartUpMessage | messages.ToEngine) -> None:
        self.num_messages += 1
        if isinstance(message, messages.StartUpMessage):
            self._start_up_messages.put_nowait(message)
        else:
            self.receive(message)
