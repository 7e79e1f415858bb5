"""Reads a line of OpenAI's Batch format, and the options that HTTP spells otherwise than Python."""

from typing import Any

from octavo.errors import invalid
from octavo_common.response_formats import described

_RENAMED = {
    "max_completion_tokens": "max_tokens",
    "guided_json": "json_schema",
    "guided_regex": "regex",
    "guided_choice": "choice",
    "guided_grammar": "grammar",
}
OPTIONS = [*_RENAMED, "response_format", "structured_outputs"]
COMPLETION_TOKENS = 16  # OpenAI's default

_ROUTES = ("/v1/chat/completions", "/v1/completions")
_IGNORED = {"user", "store", "metadata", "service_tier", "safety_identifier", "stream"}
_IGNORED |= {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"}
_IGNORED |= {"stream_options", "verbosity", "prediction"}
_SETTLED = {"echo": False, "use_beam_search": False, "modalities": ["text"], "best_of": 1}


def is_batch_line(line: dict[str, Any]) -> bool:
    return isinstance(line.get("body"), dict) and ("url" in line or "custom_id" in line)


def body_of(line: dict[str, Any]) -> dict[str, Any]:
    """The fields of the line's body. Any that is unknown stays, to be refused."""
    if line.get("url") not in (None, *_ROUTES):
        raise invalid("url", f"must be {' or '.join(_ROUTES)}")
    fields = {
        name: value
        for name, value in line["body"].items()
        if name not in _IGNORED and value not in ([], _SETTLED.get(name))
    }
    if isinstance(prompts := fields.get("prompt"), list) and not isinstance(prompts[0], int):
        raise invalid("prompt", "is a list of prompts: give each a line of its own")
    if type(top := fields.get("logprobs")) is int:  # as /v1/completions has it
        fields |= {"logprobs": True, "top_logprobs": top}
    return fields


def as_options(fields: dict[str, Any]) -> dict[str, Any]:
    fields = dict(fields)
    stated = []
    match fields.pop("response_format", {"type": "text"}):
        case {"type": "json_schema", "json_schema": {"schema": schema, **named}}:
            stated.append(("json_schema", described(schema, named.get("description"))))
        case {"type": "json_object"}:
            stated.append(("json_object", True))
        case {"type": "text"}:
            pass
        case _:
            raise invalid("response_format", "must be text, json_object, or a json_schema")
    if not isinstance(outputs := fields.pop("structured_outputs", {}), dict):
        raise invalid("structured_outputs", "must be an object")
    for name, value in outputs.items():
        if name != "disable_fallback" and value not in (None, False):
            stated.append(("json_schema" if name == "json" else name, value))
    stated += [(_RENAMED.get(name, name), value) for name, value in fields.items()]
    options: dict[str, Any] = {}
    for name, value in stated:
        if options.setdefault(name, value) is not value and options[name] != value:
            raise invalid(name, "is given twice, under two names")
    if isinstance(messages := options.get("messages"), list):
        options["messages"] = [_message(m) if isinstance(m, dict) else m for m in messages]
    return options


def _message(message: dict[str, Any]) -> dict[str, Any]:
    message = {name: value for name, value in message.items() if value not in (None, [])}
    if message.get("role") == "developer":
        message["role"] = "system"
    if isinstance(parts := message.get("content"), list):
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts):
            raise invalid("messages", "a content's parts must be text")
        message["content"] = "\n".join(part["text"] for part in parts)
    return message
