"""Keeps each turn of a front end's event loop short."""

import asyncio
import enum
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from operator import attrgetter

# Tasks run in rounds of about this long, since the same code runs faster the second time. grpc.aio
# accepts only about one new call between two rounds, so longer rounds would leave workers idle.
_ROUND_SECONDS = 0.0005
_MAX_TASKS_IN_ROUND = 32
# Up to this many waiting streams get two thirds of the time, which keeps their gaps short. More
# streams end more often, so the calls that replace them need a full half.
_FEW_STREAMS = 500

_seconds_of = attrgetter("seconds")


class Work(enum.IntEnum):
    """The kinds of work that take turns."""

    NEW_TOKENS = 0  # a stream's next message, which grows for as long as it waits
    NEXT_PIECE = 1  # the next piece of a large reply
    START_OR_END = 2  # accepting a call, and its first and last messages


@dataclass(slots=True)
class _Line:
    """The tasks that wait to do one kind of work."""

    work: Work
    waiters: deque[asyncio.Future[None]] = field(default_factory=deque)
    seconds: float = 0  # charged for its rounds
    round_size: int = 1


class Pacer:
    """Lets tasks do their next piece of work in short rounds, a few turns of the event loop apart.

    Accepting a call or answering a probe takes several turns. If every stream wrote in every turn,
    those would wait for seconds. A stream that waits here loses nothing: its next message carries
    all the tokens that have come meanwhile, and a message costs far more than a token.

    Each kind of work has a line and a share of the time, so a burst of calls cannot stall the open
    streams, and thousands of streams cannot keep new calls out.
    """

    def __init__(self, clock: Callable[[], float] = time.thread_time) -> None:
        self._clock = clock
        self._lines = [_Line(work) for work in Work]
        self._is_busy = False

    async def wait(self, work: Work) -> None:
        """Waits for this task's round. Returns at once if no round is running."""
        self.enqueue(work, waiter := asyncio.get_running_loop().create_future())
        await waiter

    def enqueue(self, work: Work, waiter: asyncio.Future[None]) -> None:
        """Resolves `waiter` in its round. A waiter may be in several lines, and the first wins."""
        line = self._lines[work]
        line.waiters.append(waiter)
        if not self._is_busy:
            self._is_busy = self._begin_round(line, self._clock())

    def _begin_round(self, line: _Line, now: float) -> bool:
        """Returns False if no task waits in the line."""
        count = 0
        while line.waiters and count < line.round_size:
            if not (waiter := line.waiters.popleft()).done():
                waiter.set_result(None)
                count += 1
        if count:
            # grpc.aio may read only one completion in a turn, and each task makes at least one.
            # With fewer turns they would pile up, and new calls would wait unseen behind them.
            self._pass_turns(count + 2, line, count, now)
        return count > 0

    def _pass_turns(self, turns: int, line: _Line, count: int, start: float) -> None:
        if turns:
            asyncio.get_running_loop().call_soon(self._pass_turns, turns - 1, line, count, start)
            return
        now = self._clock()
        self._charge(line, count, now - start)
        self._next(now)

    def _next(self, now: float) -> None:
        """Begins a round for the waiting line that has had the least time."""
        for line in sorted(self._lines, key=_seconds_of):
            if self._begin_round(line, now):
                return
            line.seconds = max(map(_seconds_of, self._lines))  # an idle line cannot save up time
        self._is_busy = False

    def _charge(self, line: _Line, count: int, seconds: float) -> None:
        """Charges a line for a round of `count` tasks, and sizes its next round."""
        is_crowded = len(line.waiters) > _FEW_STREAMS
        line.seconds += seconds if is_crowded or line.work is Work.START_OR_END else seconds / 2
        if line.work is not Work.NEXT_PIECE:  # one piece may fill a round
            fitting = int(count * _ROUND_SECONDS / max(seconds, 1e-6))
            line.round_size = max(1, min(fitting, 2 * count, _MAX_TASKS_IN_ROUND))
