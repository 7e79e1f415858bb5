"""Checks on single fields. Each names the field that it refuses."""

from collections.abc import Collection, Sized
from typing import Any

from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet
from pydantic_core import from_json

from octavo_scheduler.errors import Reason, RequestError, invalid

MAX_MESSAGE_BYTES = 8 << 20
MAX_MESSAGES = 20_000  # of a chat, with their calls
MAX_TOP_LOGPROBS = 20
MAX_SILENT_SECONDS = 10  # for a new connection's handshake, and for an HTTP request's headers


def in_range(field: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:  # NaN fails too
        raise invalid(field, f"must be from {low:.10g} to {high:.10g}, and is {value:.10g}")


def at_most(field: str, items: Sized, limit: int, unit: str) -> None:
    if len(items) > limit:
        raise invalid(field, f"has {len(items)} {unit}, and the limit is {limit}")


def token_ids(field: str, ids: Collection[int], vocab_size: int) -> None:
    for token in (min(ids, default=0), max(ids, default=0)):
        if not 0 <= token < vocab_size:
            raise invalid(field, f"token ids run from 0 to {vocab_size - 1}, and one is {token}")


def json_value(field: str, text: str, kind: type, what: str = "") -> Any:
    """Parses a field that holds JSON text. `what` prefixes an error, and ends in a space."""
    try:
        value = from_json(text, allow_inf_nan=False)
    except ValueError as error:
        raise invalid(field, f"{what}must be JSON: {error}") from error
    if not isinstance(value, kind):
        raise invalid(field, f"{what}must be a JSON {'list' if kind is list else 'object'}")
    return value


def no_unknown_fields(request: Message) -> None:
    """Refuses fields that our protos lack, so that a newer client's option is not ignored."""
    known = type(request)()
    known.CopyFrom(request)
    known.DiscardUnknownFields()
    if known.ByteSize() != request.ByteSize():
        message = f"this server does not know {_first_unknown(request) or 'one of the fields'}"
        raise RequestError(Reason.UNKNOWN_FIELD, message)


def _first_unknown(message: Message) -> str | None:
    if unknown := UnknownFieldSet(message):
        return f"field {unknown[0].field_number} of {message.DESCRIPTOR.name}"
    for _, value in message.ListFields():
        if isinstance(value, Message) and (found := _first_unknown(value)):
            return found
    return None
