"""Keeps each turn of a front end's event loop short."""

import asyncio
import enum
import time
from collections import deque
from collections.abc import Callable

# grpc.aio may read only one completion in a turn, and a write or a call makes at least one. With a
# task in every turn they would pile up, and new calls would wait unseen behind them.
_TURNS_FOR_TASK = 3
# Up to this many waiting streams get two thirds of the time, which keeps their gaps short. More
# streams end more often, so the calls that replace them need a full half.
_FEW_STREAMS = 500


class Work(enum.Enum):
    """The kinds of work that take turns."""

    STREAMING = enum.auto()  # the next piece of a reply that has begun
    START_OR_END = enum.auto()  # accepting a call, and its first and last messages


class Pacer:
    """Has tasks do their next piece of work one at a time, a few turns of the event loop apart.

    Accepting a call or answering a probe takes several turns. If every stream wrote in every turn,
    those would wait for seconds. A stream that waits here loses nothing: its next message carries
    all the tokens that have come meanwhile, and a message costs far more than a token.

    Each kind of work has a queue and a share of the time, so a burst of calls cannot stall the open
    streams, and thousands of streams cannot keep new calls out.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._queues = {work: deque[asyncio.Future[None]]() for work in Work}
        self._seconds = dict.fromkeys(Work, 0.0)  # that each is charged for
        self._is_busy = False

    async def wait(self, work: Work) -> None:
        """Waits for this task's turn. It returns at once if no other task has one."""
        if self._is_busy:
            self._queues[work].append(waiter := asyncio.get_running_loop().create_future())
            await waiter
        else:
            self._is_busy = True
            self._pass_turns(_TURNS_FOR_TASK, work, self._clock())

    def _pass_turns(self, count: int, work: Work, start: float) -> None:
        if count:
            asyncio.get_running_loop().call_soon(self._pass_turns, count - 1, work, start)
            return
        now = self._clock()
        is_favoured = work is Work.STREAMING and len(self._queues[work]) <= _FEW_STREAMS
        self._seconds[work] += (now - start) / (2 if is_favoured else 1)
        for next_work in sorted(Work, key=self._seconds.__getitem__):
            if self._wake_next(next_work):
                self._pass_turns(_TURNS_FOR_TASK, next_work, now)
                return
            self._seconds[next_work] = max(self._seconds.values())  # it cannot save up time
        self._is_busy = False

    def _wake_next(self, work: Work) -> bool:
        queue = self._queues[work]
        while queue:
            if not (waiter := queue.popleft()).cancelled():
                waiter.set_result(None)
                return True
        return False
