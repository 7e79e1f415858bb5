"""What the core reports as a request starts and stops running, for logs, traces and metrics."""

import enum
from typing import NamedTuple


class Admitted(NamedTuple):
    """A request has begun to run on a worker, for the first time or after an interruption."""

    request_id: str
    worker_id: str
    fingerprint: str
    cached_tokens: int
    has_output: bool  # whether it goes on from results of an earlier admission
    max_tokens: int  # as it was fitted to the KV cache
    weights: str = ""  # the engine fills it in; see `GenerateResponse.weights`


class Cause(enum.Enum):
    """Why a running request is back in the queue. The values name that wait in logs and traces."""

    PREEMPTED = "preempted"  # it has lost its blocks
    MOVED = "moving"  # its worker has left


class Interrupted(NamedTuple):
    """A running request is back in the queue."""

    request_id: str
    cause: Cause


Transition = Admitted | Interrupted
