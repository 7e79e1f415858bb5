"""Tells a frozen process from a slow one.

A time limit cannot do that: a long compile runs only on an idle core, so it can take any time.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

FROZEN_SECONDS = 3


async def freezes(
    pid: int,
    work: Awaitable[object],
    owed: Callable[[], object],
    frozen_seconds: int = FROZEN_SECONDS,
    stuck_seconds: int | None = None,
) -> bool:
    """Awaits `work`, or returns True if the process freezes first.

    `owed` identifies the answer that the process owes, if any. A process is frozen if it owes the
    same answer for `frozen_seconds`, and meanwhile neither runs nor waits for a core. After
    `stuck_seconds` with the same answer owed, it counts as frozen even if it does run.
    """
    task = asyncio.ensure_future(work)
    last: tuple[object, int | None] = None, None
    seconds = seconds_owed = 0
    try:
        while not (await asyncio.wait([task], timeout=1))[0]:
            answer = owed()
            ticks = _ticks_if_asleep(pid) if answer else None
            seconds = seconds + 1 if ticks is not None and (answer, ticks) == last else 0
            seconds_owed = seconds_owed + 1 if answer and answer == last[0] else 0
            last = answer, ticks
            if seconds == frozen_seconds or seconds_owed == stuck_seconds:
                return True
        return False
    finally:
        if task.cancel():
            await asyncio.wait([task])  # so that the caller may close what the work used


def _ticks_if_asleep(pid: int) -> int | None:
    """The processor time of the process's threads, if none of them is runnable."""
    with suppress(OSError):
        paths = Path(f"/proc/{pid}/task").glob("*/stat")
        threads = [path.read_text().rpartition(")")[2].split() for path in paths]
        if threads and all(fields[0] != "R" for fields in threads):
            return sum(int(fields[11]) + int(fields[12]) for fields in threads)  # utime, stime
    return None
