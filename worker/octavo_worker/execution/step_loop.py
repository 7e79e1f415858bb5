"""Keeps the device fed: starts each step as it comes, and sends each result once it is done."""

import signal
import time
from collections import deque
from collections.abc import Callable
from typing import NoReturn

from octavo_common.protos.worker_pb2 import ToScheduler, ToWorker
from octavo_worker.execution.runner import StartedStep
from octavo_worker.link import Link

_POLL_SECONDS = 50e-6  # a CUDA event and a socket cannot be waited for together


def run_steps(
    link: Link, start: Callable[[ToWorker], StartedStep], step_timeout: float
) -> NoReturn:
    """Runs steps until the link raises, or the device has a fault, which is fatal."""
    started: deque[StartedStep] = deque()

    def set_alarm(is_busy: bool) -> None:
        # Python cannot interrupt a hung kernel. SIGALRM's default action ends the process, and
        # its supervisor then replaces it.
        signal.setitimer(signal.ITIMER_REAL, step_timeout + 1 if is_busy else 0)

    try:
        while True:
            if started and started[0].is_done():
                link.send(ToScheduler(result=started.popleft().result()))
                set_alarm(bool(started))
            elif message := link.poll() if started else link.receive():
                if not started:
                    set_alarm(True)
                started.append(start(message))
            else:
                time.sleep(_POLL_SECONDS)
    finally:
        set_alarm(False)
