"""A request that has passed validation, as a front end keeps it, and the call that brought it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from octavo_scheduler.request import Request

REQUEST_ID_HEADER = "x-request-id"
MAX_LABEL_LENGTH = 256


@dataclass(frozen=True)
class TextRequest:
    """The request that the scheduler runs, and the parts of it that are text and so stay here."""

    core: Request
    correlation_id: str = ""
    stop_strings: tuple[str, ...] = ()


@dataclass(frozen=True)
class CallInfo:
    """What logs and traces need of a gRPC or HTTP call."""

    route: str = ""  # its method or its path
    headers: Mapping[str, str] = field(default_factory=dict)
    deadline: float = math.inf  # on the monotonic clock

    @property
    def request_id(self) -> str:
        return self.headers.get(REQUEST_ID_HEADER, "")[:MAX_LABEL_LENGTH]
