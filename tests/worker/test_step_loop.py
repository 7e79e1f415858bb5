from types import SimpleNamespace

import pytest

from octavo_common.protos.worker_pb2 import StepResult
from octavo_worker.execution.step_loop import run_steps


def test_a_step_starts_while_the_last_runs_and_a_fault_ends_the_loop():
    inbox, history = [1, 2, 3], []

    def start(number):
        if number == 3:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        history.append(("started", number))
        return SimpleNamespace(
            is_done=lambda: ("started", 2) in history, result=lambda: StepResult(id=number)
        )

    link = SimpleNamespace(
        poll=lambda: inbox.pop(0),
        receive=lambda: inbox.pop(0),
        send=lambda message: history.append(("sent", message.result.id)),
    )
    with pytest.raises(RuntimeError, match="CUDA error"):
        run_steps(link, start, step_timeout=100)
    assert history == [("started", 1), ("started", 2), ("sent", 1), ("sent", 2)]
