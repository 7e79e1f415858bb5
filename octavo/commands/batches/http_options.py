"""Lets a line in Octavo's own format use the HTTP API's spellings of options."""

import json
from typing import Any

from octavo.errors import invalid
from octavo_common.protos.generation_pb2 import GenerateRequest
from octavo_scheduler.frontend.http.body import strict
from octavo_scheduler.frontend.http.openai.bodies import ConstraintFields
from octavo_scheduler.frontend.http.openai.requests import constrain

_CONSTRAINTS = tuple(ConstraintFields.model_fields)
KEYS = (*_CONSTRAINTS, "max_completion_tokens")


def as_options(fields: dict[str, Any]) -> dict[str, Any]:
    """The fields, as Python's options. Raises `RequestError` for a constraint that HTTP refuses."""
    options = {name: value for name, value in fields.items() if name not in KEYS}
    renamed = _constraint({name: fields[name] for name in _CONSTRAINTS if name in fields})
    if "max_completion_tokens" in fields:
        renamed["max_tokens"] = fields["max_completion_tokens"]
    for name, value in renamed.items():
        if options.setdefault(name, value) != value:
            raise invalid(name, "is given twice, under two names")
    if isinstance(messages := options.get("messages"), list):
        options["messages"] = [_message(m) if isinstance(m, dict) else m for m in messages]
    return options


def text_of(field: str, content: Any) -> Any:
    """Joins a content that is a list of parts into one string."""
    if not isinstance(content, list):
        return content
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
        raise invalid(field, "a content's parts must be text")
    return "\n".join(part["text"] for part in content)


def _constraint(fields: dict[str, Any]) -> dict[str, Any]:
    if not fields:
        return {}
    body, request = strict.parse(ConstraintFields, json.dumps(fields).encode()), GenerateRequest()
    constrain(request, body)
    options = {
        field.name: list(value.values) if field.name == "choice" else value
        for field, value in request.constraint.ListFields()
    }
    if body.structured_outputs.disable_any_whitespace:
        options["disable_any_whitespace"] = True
    return options


def _message(message: dict[str, Any]) -> dict[str, Any]:
    message = {name: value for name, value in message.items() if value not in (None, [])}
    if message.get("role") == "developer":
        message["role"] = "system"
    if "content" in message:
        message["content"] = text_of("messages", message["content"])
    return message
