"""What each route's format must supply, to be sent whole or as a stream."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Generic, NamedTuple, Protocol, TypeVar

from octavo_common.protos import generation_pb2 as pb
from octavo_scheduler.errors import RequestError
from octavo_scheduler.frontend.calls.reader import Kind
from octavo_scheduler.frontend.http.call import Call
from octavo_scheduler.frontend.output.joining import joined_fingerprint
from octavo_scheduler.json_values import Json

C = TypeVar("C", bound=Call)


class Totals(Protocol):
    """What a writer reads of one prompt's answer as a whole, in a front end or in a batch."""

    id: str
    model_name: str
    fingerprint: str

    @property
    def usage(self) -> pb.Usage: ...


class Event(NamedTuple):
    """One server-sent event."""

    data: Json | str  # a string is sent as it is
    name: str = ""


class Part(NamedTuple):
    """Some reasoning, some text, or some of a call's arguments."""

    kind: Kind
    text: str
    call: pb.ToolCall | None = None  # if the part begins one


def parts_of(choice: pb.Choice) -> Iterator[Part]:
    """What a message adds to a choice, in order, for the formats that list an answer's parts."""
    if choice.reasoning:
        yield Part(Kind.REASONING, choice.reasoning)
    for call in choice.tool_calls:
        if not call.name:
            yield Part(Kind.ARGUMENTS, call.arguments)
    if choice.text:
        yield Part(Kind.TEXT, choice.text)
    for call in choice.tool_calls:
        if call.name:
            yield Part(Kind.ARGUMENTS, call.arguments, call)


class Writer(ABC, Generic[C]):
    """Collects one call's messages. Use `add` and `whole`, or the `events` methods to stream."""

    def __init__(self, call: C, answers: Sequence[Totals]) -> None:
        self._call = call
        self._answers = answers

    def add(self, prompt: int, message: pb.StreamGenerateResponse) -> None:
        """Takes the next message of that prompt's answer."""
        for _ in self.events(prompt, message):
            pass

    @abstractmethod
    def whole(self) -> Json:
        """The reply, once every answer has ended."""

    @abstractmethod
    def events(self, prompt: int, message: pb.StreamGenerateResponse) -> Iterator[Event]:
        """Takes the next message of that prompt's answer, and gives the events for it."""

    @abstractmethod
    def last_events(self) -> Iterator[Event]:
        """At least one event, once every answer has ended."""

    @abstractmethod
    def error_events(self, error: RequestError) -> Iterator[Event]:
        """At least one event, for a stream that fails after it has begun."""

    @property
    def _fingerprint(self) -> str:
        return joined_fingerprint(answer.fingerprint for answer in self._answers)
