"""Lines in OpenAI's Batch format, and their records. HTTP's own code translates the bodies."""

import json
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeGuard

from octavo.commands.batches.records import Record, message_of
from octavo.errors import Error
from octavo.replies import Reply
from octavo_common.protos import generation_pb2 as pb
from octavo_scheduler.errors import Reason, RequestError, invalid
from octavo_scheduler.frontend.http import errors as http_errors
from octavo_scheduler.frontend.http.body import strict
from octavo_scheduler.frontend.http.call import Call, with_callers_names
from octavo_scheduler.frontend.http.openai import bodies, readings, requests, writers
from octavo_scheduler.frontend.http.reply import json_pieces
from octavo_scheduler.frontend.http.reply.writer import Writer
from octavo_scheduler.frontend.http.responses.request import ResponsesBody, responses_call
from octavo_scheduler.frontend.http.responses.writer import ResponseWriter

KEYS = ("custom_id", "method", "url", "body")


class _Route(NamedTuple):
    """What translates a route's body, and what writes the route's reply."""

    input: str  # the field that holds the prompt
    limits: tuple[str, ...]  # the fields that mean `max_tokens`
    body: type[strict.Strict]
    translate: Callable[[Any], Call]
    writer: Callable[[Any, Any, readings.Reading], Writer[Any]]


_LIMITS = ("max_tokens", "max_completion_tokens")
_ROUTES = {
    "/v1/chat/completions": _Route(
        "messages", _LIMITS, bodies.ChatBody, requests.chat_call, writers.ChatWriter
    ),
    "/v1/completions": _Route(
        "prompt", _LIMITS, bodies.CompletionBody, requests.completion_call, writers.CompletionWriter
    ),
    "/v1/responses": _Route(
        "input", ("max_output_tokens",), ResponsesBody, responses_call, ResponseWriter
    ),
}


@dataclass
class _Totals:
    """The writers' `Totals`, for a reply that has ended."""

    id: str
    model_name: str
    fingerprint: str
    usage: pb.Usage


def is_batch_line(line: Any) -> TypeGuard[dict[str, Any]]:
    if not isinstance(line, dict):
        return False
    if isinstance(line.get("body"), dict):
        return "url" in line or "custom_id" in line
    return line.keys() >= {"custom_id", "method", "url"}  # Batch format, with a bad body


def request_of(line: dict[str, Any], defaults: dict[str, Any]) -> pb.GenerateRequest:
    """Raises `RequestError` as the route would. `defaults` fill in what the body leaves unset."""
    return _call_of(line, defaults).requests[0]


def outcome_fields(
    line: dict[str, Any], defaults: dict[str, Any], outcome: Reply | Error, record: Record
) -> Record:
    """What OpenAI's output adds to the record of an outcome."""
    if isinstance(outcome, Reply):
        return _answer_fields(line, defaults, record, outcome.id)
    fields = {"custom_id": line.get("custom_id", record["id"]), "response": None}
    if outcome.reason not in Reason.__members__:  # an error that HTTP never gives
        return fields
    try:
        names = _call_of(line, defaults).field_names
    except RequestError as refusal:
        error = refusal
    else:
        message = str(outcome).removeprefix(f"{outcome.field}: ")
        error = RequestError(Reason[outcome.reason], message, outcome.field)
        error = with_callers_names(error, names)
    status = http_errors.response(error).status_code
    response = {"status_code": status, "request_id": "", "body": http_errors.body(error)}
    return fields | {"response": response, "error": record["error"] | {"message": str(error)}}


def completed(line: Any, defaults: dict[str, Any], record: Record) -> Record:
    """Adds OpenAI's fields to a kept answer, if its line needs them and the record lacks them."""
    if is_batch_line(line) and "response" not in record:
        # An answer is kept even if its body is now refused, or someone has trimmed its record.
        with suppress(RequestError, LookupError, TypeError, ValueError):
            return record | _answer_fields(line, defaults, record, uuid.uuid4().hex)
    return record


def _answer_fields(
    line: dict[str, Any], defaults: dict[str, Any], record: Record, request_id: str
) -> Record:
    call, message = _call_of(line, defaults), message_of(record)
    totals = _Totals(request_id, message.model, message.fingerprint, message.usage)
    writer = _route_of(line).writer(call, [totals], readings.from_reply(call.requests[0], message))
    writer.add(0, message)
    body = json.loads(json_pieces.encode(writer.whole()))
    response = {"status_code": 200, "request_id": request_id, "body": body}
    return {"custom_id": line.get("custom_id", record["id"]), "response": response, "error": None}


def _route_of(line: dict[str, Any]) -> _Route:
    """The route that `url` names, with or without /v1, or else the one that the body suits."""
    if url := str(line.get("url") or "").strip():
        route = _ROUTES.get("/v1/" + url.strip("/").removeprefix("v1/"))
    else:
        route = next((each for each in _ROUTES.values() if each.input in line["body"]), None)
    if not route:
        raise invalid("url", f"must be one of {', '.join(_ROUTES)}")
    return route


def _call_of(line: dict[str, Any], defaults: dict[str, Any]) -> Call:
    if not isinstance(line.get("body"), dict):
        raise invalid("body", "must be an object")
    route = _route_of(line)
    body = {
        name: value
        for name, value in line["body"].items()
        if value not in (None, "", []) or name == route.input
    }
    flags = dict(defaults)
    max_tokens = flags.pop("max_tokens", None)
    if body.keys().isdisjoint(route.limits):
        flags[route.limits[0]] = max_tokens
    text = json.dumps(flags | body | {"stream": False})
    call = route.translate(strict.parse(route.body, text.encode()))
    request, *others = call.requests
    if others:
        raise invalid("prompt", "is a list of prompts: give each a line of its own")
    if isinstance(call, requests.CompletionCall) and call.echo:
        # The writer needs prompt logprobs to spell a prompt that is ids, or has been truncated.
        request.prompt_logprobs |= not request.prompt or request.HasField("truncate_prompt_tokens")
    return call
