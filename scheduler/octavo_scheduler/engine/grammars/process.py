"""One grammar's process, and the choices that follow that grammar."""

import asyncio
import os
import signal
import time
from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Protocol

import structlog

from octavo_scheduler.channel import Channel
from octavo_scheduler.engine.grammars.fork_server import Child, ForkServer
from octavo_scheduler.engine.tasks import spawn
from octavo_scheduler.engine.watchdog import freezes
from octavo_scheduler.errors import Reason, RequestError
from octavo_scheduler.grammar import messages
from octavo_scheduler.grammar.messages import (
    Advance,
    Advanced,
    ChoiceKey,
    Continuation,
    Result,
    Run,
)

log = structlog.get_logger()

Outcome = Result | RequestError  # the error is the server's own, and no fault of the grammar's
_Channel = Channel[str | Advance, Result | Advanced]

_PATIENCE_SECONDS = 0.02  # the longest that a worker's next step waits for masks
_SLOW_MASK_SECONDS = 0.001  # while a grammar's masks average more, no step waits for them
_OVER_LIMITS = (
    f"it needs more than the limit of {messages.MAX_COMPILE_SECONDS} s to compile, "
    f"{messages.MAX_MASK_SECONDS} s for a token, or {messages.MAX_MEMORY_BYTES >> 30} GiB"
)


class Listener(Protocol):
    """What a grammar's process tells the engine."""

    def compiled(self, request_ids: list[str], result: Outcome) -> None: ...
    def advanced(self, results: Mapping[ChoiceKey, Outcome]) -> None: ...
    def running_late(self, choices: Iterable[ChoiceKey]) -> None: ...


class GrammarProcess:
    """Asks for masks a batch at a time, and never waits for them.

    Every choice's sampled tokens are kept here, so a new process can replace a dead or frozen one.
    The new process catches up one choice at a time, and a choice that kills two processes fails.
    """

    def __init__(self, text: str, fork_server: ForkServer, listener: Listener) -> None:
        self.text = text
        self._fork_server = fork_server
        self._listener = listener
        self.start: Outcome | None = None  # the first continuation, or why it cannot be used
        self.tokens: dict[str, dict[int, list[Run]]] = {}  # by request id, and then by choice
        self._awaiting_compile: list[list[str]] = []  # the request ids of each call
        self._channel: _Channel | None = None  # once the present process has compiled
        self._outbox = Advance()
        self._behind: set[ChoiceKey] = set()  # the choices that only an earlier process has seen
        self._suspects: set[ChoiceKey] = set()  # the choices that a process has died on
        self._unanswered: deque[tuple[list[ChoiceKey], asyncio.TimerHandle]] = deque()
        self._mean_mask_seconds = 0.0
        self._task = spawn(self._run())

    @property
    def has_failed(self) -> bool:
        return not isinstance(self.start, Continuation | None)

    def add_call(self, request_ids: list[str]) -> None:
        self.tokens |= {request_id: {} for request_id in request_ids}
        if self.start is None:
            self._awaiting_compile.append(request_ids)
        else:
            self._listener.compiled(request_ids, self.start)

    def advance(self, key: ChoiceKey, run: Run) -> None:
        """Asks, with the next `flush`, what may follow these next tokens of a choice."""
        request_id, choice = key
        self.tokens[request_id].setdefault(choice, []).append(run)
        self._outbox.tokens[key] = [run]

    def release(self, request_id: str) -> None:
        for choice in self.tokens.pop(request_id):
            self._outbox.tokens.pop((request_id, choice), None)
            self._outbox.released.append((request_id, choice))

    def flush(self) -> None:
        batch = self._outbox
        if self.start is not None and self.has_failed:
            self._outbox = Advance()
            self._listener.advanced(dict.fromkeys(batch.tokens, self.start))
            return
        if not self._channel or self._mean_mask_seconds > _SLOW_MASK_SECONDS:
            self._listener.running_late(batch.tokens)
        if not self._channel:
            return
        self._outbox = Advance()
        behind = sorted(self._behind & batch.tokens.keys(), key=self._suspects.__contains__)
        self._behind.difference_update(behind, batch.released)
        self._suspects.difference_update(batch.released)
        for key in behind:
            del batch.tokens[key]
        if batch.tokens or batch.released:
            self._send(self._channel, batch)
        for request_id, choice in behind:
            history = self.tokens[request_id][choice]
            self._send(self._channel, Advance({(request_id, choice): history}))

    def close(self) -> None:
        self._task.cancel()

    def _send(self, channel: _Channel, batch: Advance) -> None:
        channel.send(batch)
        keys = list(batch.tokens)
        loop = asyncio.get_running_loop()
        timer = loop.call_later(_PATIENCE_SECONDS, self._listener.running_late, keys)
        self._unanswered.append((keys, timer))

    async def _run(self) -> None:
        """Replaces the process for as long as a request needs one."""
        may_retry = True  # whether a failed compile gets a second try
        while self.tokens and not self.has_failed:
            try:
                child = await self._fork_server.fork()
            except OSError as error:
                message = f"no process can be started for the constraint now: {error.strerror}"
                self._fail(RequestError(Reason.QUEUE_FULL, message))
                return
            began = time.monotonic()
            has_frozen = await self._serve(child)
            if self._channel:
                may_retry = True
                self._take_back_unanswered()
                continue
            is_too_soon = time.monotonic() - began < messages.MAX_COMPILE_SECONDS
            if not (may_retry and (has_frozen or is_too_soon or self.start)):
                break
            may_retry = False
        self._fail(_OVER_LIMITS)

    async def _serve(self, child: Child) -> bool:
        """Returns when the process is gone, and says whether it had frozen."""
        channel: _Channel = Channel(lambda message: self._receive(channel, message))
        await channel.open(child.end)
        try:
            channel.send(self.text)
            if has_frozen := await freezes(child.pid, channel.closed.wait(), self._owed):
                log.warning("grammar process frozen", pid=child.pid)
            return has_frozen
        finally:
            if not channel.closed.is_set():
                with suppress(ProcessLookupError):
                    os.kill(child.pid, signal.SIGKILL)
            channel.close()

    def _owed(self) -> object:
        if not self._channel:
            return "the first continuation"
        return self._unanswered[0] if self._unanswered else None

    def _take_back_unanswered(self) -> None:
        """Queues the unanswered choices again, except one that has now killed two processes."""
        self._channel = None
        self._behind = {(key, choice) for key, choices in self.tokens.items() for choice in choices}
        last = self._unanswered[0][0] if self._unanswered else []
        while self._unanswered:
            keys, timer = self._unanswered.popleft()
            timer.cancel()
            self._outbox.tokens |= {key: [] for key in keys if key[0] in self.tokens}
        if len(last) == 1 and last[0] in self._outbox.tokens:
            if last[0] in self._suspects:
                del self._outbox.tokens[last[0]]
                self._listener.advanced({last[0]: _OVER_LIMITS})
            self._suspects.add(last[0])
        self.flush()

    def _receive(self, channel: _Channel, message: Result | Advanced) -> None:
        if isinstance(message, Advanced):
            self._unanswered.popleft()[1].cancel()
            if message.results:
                self._suspects.difference_update(message.results)
                each = message.seconds / len(message.results)
                self._mean_mask_seconds += (each - self._mean_mask_seconds) / 8
                self._listener.advanced(message.results)
        elif isinstance(message, str):
            self._fail(message)
            channel.close()
        else:
            self._channel = channel
            self._settle(message)

    def _fail(self, reason: str | RequestError) -> None:
        if not self.has_failed:
            self._settle(reason)

    def _settle(self, start: Outcome) -> None:
        self.start = start
        while self._awaiting_compile:
            self._listener.compiled(self._awaiting_compile.pop(0), start)
        self.flush()
