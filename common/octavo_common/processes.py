"""How Octavo's processes are stopped: by signals, or by their parents."""

import ctypes
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

# The launcher stops its scheduler with these, so that they never count as a user's second signal.
STOP = signal.SIGUSR1
STOP_NOW = signal.SIGUSR2

_PR_SET_PDEATHSIG = 1


def stop_signals() -> list[signal.Signals]:
    """The signals with which users stop a process. Under `nohup`, SIGHUP is not one."""
    is_hangup_ignored = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [signal.SIGINT, signal.SIGTERM, *([] if is_hangup_ignored else [signal.SIGHUP])]


def interrupt() -> None:
    raise KeyboardInterrupt


@contextmanager
def on_stop_signals(stop: Callable[[], object], stop_now: Callable[[], object]) -> Iterator[None]:
    """Calls `stop` at the first signal, and `stop_now` at a second SIGINT or SIGTERM.

    SIGHUP is never a second signal: a closing terminal sends it twice, and systemd may add it.
    """
    has_stopped = False
    num_insisting = 0

    def handle(number: int, _frame: object) -> None:
        nonlocal has_stopped, num_insisting
        num_insisting += number in (signal.SIGINT, signal.SIGTERM)
        if not has_stopped:
            has_stopped = True
            stop()
        if number == STOP_NOW or (num_insisting > 1 and number not in (signal.SIGHUP, STOP)):
            stop_now()

    previous = {each: signal.signal(each, handle) for each in (*stop_signals(), STOP, STOP_NOW)}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def follow_parent() -> None:
    """Leaves stopping this process to its parent. The system kills it if the parent dies."""
    for stop in stop_signals():
        signal.signal(stop, signal.SIG_IGN)
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
