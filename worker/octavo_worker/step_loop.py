"""Keeps the device fed: starts each step as it comes, and sends each result once it is done."""

import signal
import time
from typing import NoReturn

from octavo_common.protos.worker_pb2 import ToScheduler
from octavo_worker.link import Link
from octavo_worker.step_queue import StepQueue

_POLL_SECONDS = 50e-6  # a CUDA event and a socket cannot be waited for together


def run_steps(link: Link, steps: StepQueue, step_timeout: float) -> NoReturn:
    """Runs steps until the link raises, or the device has a fault, which is fatal."""

    def set_alarm(is_busy: bool) -> None:
        # Python cannot interrupt a hung kernel. SIGALRM's default action ends the process, and
        # its supervisor then replaces it.
        signal.setitimer(signal.ITIMER_REAL, step_timeout + 1 if is_busy else 0)

    try:
        while True:
            if not steps:
                message = link.receive()
                set_alarm(True)
                steps.add(message)
            elif result := steps.take_result():
                link.send(ToScheduler(result=result))
                set_alarm(bool(steps))
            elif steps.advance():
                pass
            elif polled := link.poll():
                steps.add(polled)
            elif steps.is_overdue():
                steps.stop_waiting()
            else:
                time.sleep(_POLL_SECONDS)
    finally:
        set_alarm(False)
