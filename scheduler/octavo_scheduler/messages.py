"""The messages between the scheduler and one of its front ends. channel.py carries them.

A front end starts like this:     ModelLoaded ->   <- Keys, EngineStatus   Listening ->
A request goes like this:         Submit ->   <- Outputs ...   <- Outputs with `ended`   Closed ->

`Closed` comes before `ended` if the caller leaves, or a stop string ends the answer.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from octavo_common.protos.worker_pb2 import Model
from octavo_scheduler.access.keys import Keys
from octavo_scheduler.config import SchedulerConfig
from octavo_scheduler.errors import Reason, RequestError
from octavo_scheduler.grammar.messages import TokenizerSpec
from octavo_scheduler.outputs import FinishReason, PromptLogprobs, TokenDetails
from octavo_scheduler.params import Adapter, AdapterChat
from octavo_scheduler.request import Request
from octavo_scheduler.state.base import AdapterSource
from octavo_scheduler.state.files import Copy
from octavo_scheduler.transitions import Transition

# From a front end, as it starts.


@dataclass
class ModelWeights:
    """What is known of the model's weights: their files on this host, their digest, or nothing."""

    files: list[Path] = field(default_factory=list)
    digest: str = ""


@dataclass
class ModelLoaded:
    """What the first front end has read from the model's files."""

    spec: Model
    draft_spec: Model | None
    weights: ModelWeights
    tokenizer: TokenizerSpec
    snapshot: bytes  # gives later front ends the same tokenizer, even if the files change
    adapters: list["LoadAdapter"] = field(default_factory=list)  # the adapters named in `Setup`
    quantization: str = ""  # how the weights are stored, or are quantised as they load


@dataclass
class Listening:
    """The front end serves both ports."""


@dataclass
class StartFailed:
    """The front end cannot start, and exits."""

    reason: str


# From a front end, as it serves.


@dataclass
class Submit:
    """The prompts of one call. They are queued all together, or not at all."""

    requests: list[Request]


@dataclass
class StopChoice:
    """A stop string has ended a choice. The scheduler may have run past it by any distance."""

    request_id: str
    choice: int


@dataclass
class Cancel:
    """Ends a request. It may be repeated, and the request may have ended already."""

    request_id: str


@dataclass
class Closed:
    """The call is over. Cancels the request if it still runs, and reports its usage."""

    request_id: str
    outcome: str  # "complete", "cancelled", "deadline_exceeded", or an error's reason in lower case
    choice_lengths: list[int]  # in tokens, without any that a broken stream had delivered
    finish_reasons: list[FinishReason]
    total_seconds: float | None  # if it is complete


@dataclass
class ErrorSent:
    """A caller was given an error, for the metrics to count."""

    reason: Reason


@dataclass
class LogLinesDropped:
    """The front end has dropped this many more lines of its log."""

    count: int


@dataclass
class Alive:
    """Sent twice a second, to show that the front end's event loop runs."""


@dataclass
class GetStats:
    """Asks for the admin service's `GetStatsResponse`."""


@dataclass
class GetMetrics:
    """Asks for the text of `/metrics`."""


@dataclass
class DrainWorker:
    """Asks to drain a worker. The reply is an error, or None."""

    worker_id: str


@dataclass
class StagePiece:
    """One piece of the adapter that this front end will ask to load next. The reply is None."""

    index: int
    data: bytes


@dataclass
class LoadAdapter:
    """Asks to serve an adapter that has passed its checks. The reply is an error, or None.

    Once the front end serves, the pieces are staged first, and are not in this message.
    """

    name: str
    source: str  # its folder or its Hub name
    adapter: Adapter
    copy: Copy | None = None  # of its files, if the server keeps state


@dataclass
class UnloadAdapter:
    """Asks to serve an adapter no longer. The reply is an error, or None."""

    name: str


Query = GetStats | GetMetrics | DrainWorker | StagePiece | LoadAdapter | UnloadAdapter


@dataclass
class Ask:
    """A query, which gets the `Reply` of the same number."""

    number: int
    query: Query


StartUpMessage = ModelLoaded | Listening | StartFailed
ToEngine = Submit | StopChoice | Cancel | Closed | ErrorSent | LogLinesDropped | Alive | Ask


# To a front end.


@dataclass
class Setup:
    """A front end's argument: all that it needs in order to start."""

    config: SchedulerConfig
    log_level: str
    grpc_port: int
    http_fd: int  # the listening socket, which it has inherited
    adapters: list[AdapterSource]  # for the first front end to read
    incoming: Path | None  # where to copy an adapter that is loaded later
    snapshot: bytes | None = None  # from `ModelLoaded`; without one, it loads the model's files


class AdapterInfo(NamedTuple):
    """What a front end knows of an adapter that is served."""

    source: str
    digest: str
    chat: AdapterChat
    num_bytes: int = 0


@dataclass
class EngineStatus:
    """The scheduler's state. It is sent on a change, and twice a second as a heartbeat."""

    is_ready: bool
    max_model_len: int
    adapters: dict[str, AdapterInfo] = field(default_factory=dict)  # by name
    weights_id: str = ""


class FailedChoice(NamedTuple):
    """Fails the request with `error`, unless this choice has already ended at a stop string."""

    request_id: str
    choice: int
    error: RequestError


class Ended(NamedTuple):
    """A request's last message. Every submitted request gets exactly one."""

    request_id: str
    error: RequestError | None


class Tokens(NamedTuple):
    """Generated tokens as arrays, so that a token with no details needs no Python object.

    A stream may appear several times, and its tokens are then in order.
    """

    streams: bytes  # int32: for each token, its choice's number in `Request.streams`
    ids: bytes  # int32
    details: dict[int, TokenDetails]  # by the token's index, for the tokens that have any


@dataclass
class Outputs:
    """All that has happened to a front end's requests in one tick. Apply the lists in order."""

    prompt_logprobs: list[PromptLogprobs] = field(default_factory=list)
    tokens: Tokens | None = None
    transitions: list[Transition] = field(default_factory=list)
    failed_choices: list[FailedChoice] = field(default_factory=list)
    ended: list[Ended] = field(default_factory=list)

    def add_tokens(self, more: Tokens) -> None:
        if earlier := self.tokens:
            count = len(earlier.ids) // 4
            details = earlier.details | {count + i: each for i, each in more.details.items()}
            more = Tokens(earlier.streams + more.streams, earlier.ids + more.ids, details)
        self.tokens = more

    def __bool__(self) -> bool:
        return any(vars(self).values())


@dataclass
class Reply:
    """Answers a query."""

    number: int
    value: Any


@dataclass
class Shutdown:
    """The front end is to close its ports and exit."""


ToFrontend = Keys | EngineStatus | Outputs | Reply | Shutdown
