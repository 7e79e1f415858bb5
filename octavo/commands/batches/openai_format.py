"""Reads a line of OpenAI's Batch format, and the options that HTTP spells otherwise than Python."""

from typing import Any

from octavo.errors import invalid

_RENAMED = {
    "max_completion_tokens": "max_tokens",
    "guided_json": "json_schema",
    "guided_regex": "regex",
    "guided_choice": "choice",
    "guided_grammar": "grammar",
}
OPTIONS = [*_RENAMED, "response_format", "structured_outputs"]

_ROUTES = ("/v1/chat/completions", "/v1/completions")
_IGNORED = {"user", "store", "metadata", "service_tier", "safety_identifier", "stream"}
_IGNORED |= {"prompt_cache_key", "prompt_cache_retention"}


def is_batch_line(line: dict[str, Any]) -> bool:
    return isinstance(line.get("body"), dict) and ("url" in line or "custom_id" in line)


def body_of(line: dict[str, Any]) -> dict[str, Any]:
    """The fields of the line's body. Any that is unknown stays, to be refused."""
    if line.get("url") not in (None, *_ROUTES):
        raise invalid("url", f"must be {' or '.join(_ROUTES)}")
    fields = {name: value for name, value in line["body"].items() if name not in _IGNORED}
    if type(top := fields.get("logprobs")) is int:  # as /v1/completions has it
        fields |= {"logprobs": True, "top_logprobs": top}
    return fields


def as_options(fields: dict[str, Any]) -> dict[str, Any]:
    options = {_RENAMED.get(name, name): value for name, value in fields.items()}
    match options.pop("response_format", {"type": "text"}):
        case {"type": "json_schema", "json_schema": {"schema": schema}}:
            options["json_schema"] = schema
        case {"type": "json_object"}:
            options["json_object"] = True
        case {"type": "text"}:
            pass
        case _:
            raise invalid("response_format", "must be text, json_object, or a json_schema")
    if not isinstance(outputs := options.pop("structured_outputs", {}), dict):
        raise invalid("structured_outputs", "must be an object")
    options |= {"json_schema" if name == "json" else name: each for name, each in outputs.items()}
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
