"""Sends start-up's progress and events to the one process that draws them on a terminal.

That process names its pipe in a variable, which its descendants inherit. It closes the pipe when
the start is over, and from then on nothing can be sent.
"""

import json
import os
import select
import threading
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple, TypeVar

T = TypeVar("T")

PIPE_VARIABLE = "OCTAVO_START_DISPLAY"
_SECONDS_BETWEEN_UPDATES = 0.1


class Update(NamedTuple):
    """How far one task has come. Tasks with the same title share a bar."""

    task: str
    title: str
    done: int
    total: int
    is_in_bytes: bool = False
    state: Literal["running", "finished", "failed"] = "running"


def is_wanted() -> bool:
    return bool(os.environ.get(PIPE_VARIABLE))


def send(record: Mapping[str, Any]) -> bool:
    """Sends without blocking. Returns whether the record reached the display."""
    if not is_wanted():
        return False
    line = json.dumps({**record, "sender": os.getpid()}, default=str)
    if len(line) >= select.PIPE_BUF:  # a longer write could be mixed with another process's
        return send({"event": str(record.get("event"))[:200]})
    try:
        pipe = os.open(os.environ[PIPE_VARIABLE], os.O_WRONLY | os.O_NONBLOCK)
        try:
            os.write(pipe, f"{line}\n".encode())
        finally:
            os.close(pipe)
    except OSError:
        return False
    return True


@contextmanager
def bar(
    title: str, measure: Callable[[], tuple[int, int]], *, is_in_bytes: bool = False
) -> Iterator[None]:
    """Shows a bar while the block runs. A thread calls `measure`, for the work done and its total.

    Nothing is shown while the total is 0.
    """
    if not is_wanted():
        yield
        return
    task = uuid.uuid4().hex
    has_ended = threading.Event()

    def report(state: Literal["running", "finished", "failed"]) -> bool:
        update = Update(task, title, *measure(), is_in_bytes, state)
        return not update.total or send({"update": update})

    def report_until_the_end() -> None:
        while report("running") and not has_ended.wait(_SECONDS_BETWEEN_UPDATES):
            pass

    reporter = threading.Thread(target=report_until_the_end, daemon=True)
    reporter.start()
    has_finished = False
    try:
        yield
        has_finished = True
    finally:
        has_ended.set()
        reporter.join()
        report("finished" if has_finished else "failed")


def over(items: Sequence[T], title: str) -> Iterator[T]:
    """Yields the items, with a bar for those that have been handled."""
    done = 0
    with bar(title, lambda: (done, len(items))):
        for item in items:
            yield item
            done += 1
