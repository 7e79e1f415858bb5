"""One grammar's process, and the choices that follow that grammar."""

import asyncio
import socket
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import Protocol

from octavo_scheduler.channel import Channel
from octavo_scheduler.grammar import messages
from octavo_scheduler.grammar.messages import Advance, Advanced, ChoiceKey, Result

_PATIENCE_SECONDS = 0.02  # for which a worker's next step waits for masks
_SLOW_MASK_SECONDS = 0.001  # while a grammar's masks average more, no step waits for them
_OVER_LIMITS = (
    f"it needs more than the limit of {messages.MAX_COMPILE_SECONDS} s to compile, "
    f"{messages.MAX_MASK_SECONDS} s for a token, or {messages.MAX_MEMORY_BYTES >> 30} GiB"
)


class Listener(Protocol):
    """What a grammar's process tells the engine."""

    def compiled(self, request_ids: list[str], result: Result) -> None: ...
    def advanced(self, results: dict[ChoiceKey, Result]) -> None: ...
    def running_late(self, choices: Iterable[ChoiceKey]) -> None: ...


class GrammarProcess:
    """Asks for masks a batch at a time, and never waits for them.

    It keeps every choice's sampled tokens. So if the process is killed, a new one can catch up.
    If that one dies before it has, the grammar is taken to be at fault.
    """

    def __init__(self, text: str, fork: Callable[[], socket.socket], listener: Listener) -> None:
        self.text = text
        self._fork = fork
        self._listener = listener
        self.start: Result | None = None  # the first continuation, or why it cannot be used
        self.tokens: dict[str, dict[int, list[int]]] = {}  # by request id, and then by choice
        self._awaiting_compile: list[list[str]] = []  # the request ids of each call
        self._channel: Channel[str | Advance, Result | Advanced] | None = None  # once compiled
        self._outbox = Advance()
        self._known: set[ChoiceKey] = set()  # the choices that the present process has seen
        self._unanswered: deque[tuple[list[ChoiceKey], asyncio.TimerHandle]] = deque()
        self._is_catching_up = False
        self._mean_mask_seconds = 0.0
        self._task = asyncio.create_task(self._run(fork()))
        self._task.add_done_callback(lambda task: task.cancelled() or task.result())

    def add_call(self, request_ids: list[str]) -> None:
        self.tokens |= {request_id: {} for request_id in request_ids}
        if self.start is None:
            self._awaiting_compile.append(request_ids)
        else:
            self._listener.compiled(request_ids, self.start)

    def advance(self, key: ChoiceKey, token: int) -> None:
        """Asks, with the next `flush`, what may follow the token that a choice has sampled."""
        request_id, choice = key
        self.tokens[request_id].setdefault(choice, []).append(token)
        self._outbox.tokens[key] = [token]

    def release(self, request_id: str) -> None:
        for choice in self.tokens.pop(request_id):
            self._outbox.tokens.pop((request_id, choice), None)
            self._outbox.released.append((request_id, choice))

    def flush(self) -> None:
        batch = self._outbox
        if isinstance(self.start, str):
            self._outbox = Advance()
            self._listener.advanced(dict.fromkeys(batch.tokens, self.start))
            return
        if not self._channel or self._mean_mask_seconds > _SLOW_MASK_SECONDS:
            self._listener.running_late(batch.tokens)
        if not self._channel or not (batch.tokens or batch.released):
            return
        for request_id, choice in batch.tokens.keys() - self._known:
            batch.tokens[request_id, choice] = self.tokens[request_id][choice]
        self._known.update(batch.tokens)
        self._known.difference_update(batch.released)
        self._channel.send(batch)
        self._outbox = Advance()
        keys = list(batch.tokens)
        loop = asyncio.get_running_loop()
        timer = loop.call_later(_PATIENCE_SECONDS, self._listener.running_late, keys)
        self._unanswered.append((keys, timer))

    def close(self) -> None:
        self._task.cancel()

    async def _run(self, end: socket.socket) -> None:
        began = time.monotonic()
        await self._serve(end)
        # If it has died so soon, it has not run out of time.
        may_retry = bool(self.start) or time.monotonic() - began < messages.MAX_COMPILE_SECONDS
        while may_retry and self.tokens and not isinstance(self.start, str):
            self._is_catching_up = True
            try:
                await self._serve(self._fork())
            except OSError as error:
                self._fail(f"no process can be started for it: {error.strerror}")
            may_retry = not self._is_catching_up
        self._fail(_OVER_LIMITS)

    async def _serve(self, end: socket.socket) -> None:
        """Returns when the process has died. What it left unanswered is back in the outbox."""
        channel: Channel[str | Advance, Result | Advanced] = Channel(
            lambda message: self._receive(channel, message)
        )
        await channel.open(end)
        try:
            channel.send(self.text)
            await channel.closed.wait()
        finally:
            channel.close()
            self._channel = None
            self._known.clear()
            while self._unanswered:
                keys, timer = self._unanswered.popleft()
                timer.cancel()
                self._outbox.tokens |= {key: [] for key in keys if key[0] in self.tokens}
        self.flush()

    def _receive(
        self, channel: Channel[str | Advance, Result | Advanced], message: Result | Advanced
    ) -> None:
        if isinstance(message, Advanced):
            self._unanswered.popleft()[1].cancel()
            self._is_catching_up = False
            if message.results:
                each = message.seconds / len(message.results)
                self._mean_mask_seconds += (each - self._mean_mask_seconds) / 8
                self._listener.advanced(message.results)
        elif isinstance(message, str):
            self._fail(message)
            channel.close()
        else:
            self._channel = channel
            self._is_catching_up &= bool(self._outbox.tokens)
            self._settle(message)

    def _fail(self, reason: str) -> None:
        if not isinstance(self.start, str):
            self._settle(reason)

    def _settle(self, start: Result) -> None:
        self.start = start
        while self._awaiting_compile:
            self._listener.compiled(self._awaiting_compile.pop(0), start)
        self.flush()
