"""The body of an HTTP reply that is not streamed."""

import asyncio
from collections import deque
from typing import ClassVar

from starlette.types import Send

from octavo_scheduler.config import SchedulerConfig
from octavo_scheduler.frontend.http.reply import json_pieces
from octavo_scheduler.frontend.output.unread_limit import STALLED_SECONDS
from octavo_scheduler.frontend.pacer import Pacer, Work
from octavo_scheduler.json_values import Json

WRITE_BYTES = 64 << 10


class WholeReply:
    """A JSON reply that is encoded and sent in pieces, within the limits on unread output."""

    _all_unsent_bytes: ClassVar[int] = 0  # of all the replies that this front end is sending

    def __init__(self, config: SchedulerConfig, pacer: Pacer) -> None:
        self._config = config
        self._pacer = pacer
        self._pieces: deque[bytes] = deque()
        self._unsent_bytes = 0

    async def encode(self, reply: Json) -> None:
        for data in json_pieces.joined(json_pieces.pieces(reply), WRITE_BYTES):
            if self._pieces:
                await self._pacer.wait(Work.NEXT_PIECE)
            self._pieces.append(data)

    async def send(self, send: Send) -> bool:
        """Returns False if it gave up, because the caller stalled while too much was unsent."""
        size = sum(map(len, self._pieces))
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % size)]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        self._count(size)
        try:
            while self._pieces:
                if not await self._send_piece(send) and self._is_over_limit:
                    return False
            return True
        finally:
            self._count(-self._unsent_bytes)

    @property
    def _is_over_limit(self) -> bool:
        return (
            self._unsent_bytes > self._config.max_unread_output
            or self._all_unsent_bytes > self._config.max_unread_in_frontend
        )

    async def _send_piece(self, send: Send) -> bool:
        """Returns False, with nothing written, if the caller has stalled."""
        has_more = len(self._pieces) > 1
        try:
            async with asyncio.timeout(STALLED_SECONDS):  # uvicorn waits first, and then writes
                await send(
                    {"type": "http.response.body", "body": self._pieces[0], "more_body": has_more}
                )
        except TimeoutError:
            return False
        self._count(-len(self._pieces.popleft()))
        if has_more:
            await self._pacer.wait(Work.NEXT_PIECE)
        return True

    def _count(self, num_bytes: int) -> None:
        self._unsent_bytes += num_bytes
        WholeReply._all_unsent_bytes += num_bytes
