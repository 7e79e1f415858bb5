"""Reads one line of a batch as a request, as people and their tools really write it."""

from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal
from functools import cache
from typing import Any, get_args, get_type_hints

from octavo import requests
from octavo.commands.batches import http_options, openai_format
from octavo.errors import Error, invalid
from octavo_common import slips
from octavo_common.protos.generation_pb2 import ChatMessage, GenerateRequest
from octavo_scheduler.errors import RequestError

_TYPES = {name: get_args(hint)[0] for name, hint in get_type_hints(requests.Options).items()}
_KEYS = (*_TYPES, *http_options.KEYS, "prompt", "messages", "id", "custom_id")
# Other names for `system`, in datasets and in other APIs.
_SYSTEM_KEYS = (
    *("system_prompt", "system_message", "system_instruction", "system_instructions"),
    *("system_content", "system_text", "system_msg", "sys_prompt", "instructions"),
    *("developer_prompt", "developer_message"),
)
_NAMES = {slips.letters(name): name for name in _KEYS}
_NAMES |= {slips.letters(name): "system" for name in ("system", *_SYSTEM_KEYS)}
_UNSUPPORTED = {"use_beam_search", "best_of", "suffix", "functions"}
_ABBREVIATIONS = {"temp": "temperature", "schema": "json_schema", "max_length": "max_tokens"}


def id_of(value: Any) -> Any:
    """The caller's own name for the line, if it has one."""
    fields = {_key_for(key): each for key, each in value.items()} if isinstance(value, dict) else {}
    return fields.get("id", fields.get("custom_id"))


def request_of(
    value: Any, defaults: dict[str, Any], as_chat: bool, ignore: Callable[[str], None]
) -> GenerateRequest | Error:
    """The line's request, or its error. `ignore` is called with each key that is not an option."""
    if isinstance(value, ValueError):
        return Error(str(value))
    line = {"prompt": value} if isinstance(value, str) else value
    if not isinstance(line, dict):
        return Error("is neither a JSON object nor a string")
    try:
        if openai_format.is_batch_line(line):
            _check_keys_beside_body(line, ignore)
            return openai_format.request_of(line, defaults)
        return _request(_known_fields(line, ignore), defaults, as_chat)
    except RequestError as error:
        return Error(str(error), reason=error.reason.name, field=error.field)
    except Error as error:
        return error


def _request(fields: dict[str, Any], defaults: dict[str, Any], as_chat: bool) -> GenerateRequest:
    typed = {name: _typed(name, each) for name, each in fields.items()}
    stated = {name: each for name, each in typed.items() if each is not None}
    options = defaults | http_options.as_options(stated)
    prompt = options.pop("prompt", None)
    messages = options.pop("messages", None)
    system = http_options.text_of("system", options.pop("system", ""))
    if (prompt is None) == (messages is None):
        raise Error("needs either a prompt or messages")
    if not isinstance(system, str):
        raise invalid("system", "must be a string")
    if messages is None and not (as_chat and isinstance(prompt, str)):
        if system:
            causes = "--raw, a model with no chat template, or a prompt of token ids"
            raise invalid("system", f"needs a chat, which {causes} rules out: put it in the prompt")
        return requests.for_prompt(prompt, options)
    request = requests.for_chat(prompt if messages is None else messages, options)
    opening = ChatMessage(role="system", content=system)
    if system and opening not in request.chat.messages[:1]:  # some datasets have it in both places
        request.chat.messages.insert(0, opening)
    return request


def _check_keys_beside_body(line: dict[str, Any], ignore: Callable[[str], None]) -> None:
    for key, value in line.items():
        if value and _key_for(key) == "system":
            raise invalid(key, "belongs in the body, as a system message or as instructions")
        if value is not None and (_key_for(key) or key) not in (*openai_format.KEYS, "id"):
            ignore(key)


def _known_fields(line: dict[str, Any], ignore: Callable[[str], None]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in line.items():
        if (name := _key_for(key)) == "system" and value in (None, "", fields.get(name)):
            continue
        if name:
            if name in fields:
                raise invalid(key, f"is a second {name}")
            fields[name] = value
        elif value and key in _UNSUPPORTED:
            raise invalid(key, "is not an option, and ignoring it would change the answer")
        elif value is not None and (meant := _mistyped_for(key)):
            raise invalid(key, f"is not an option; did you mean {meant}?")
        elif value is not None:
            ignore(key)
    return {name: value for name, value in fields.items() if name not in ("id", "custom_id")}


@cache
def _key_for(key: str) -> str | None:
    """Our name for a key, ignoring its case and its word separators."""
    return _NAMES.get(slips.letters(key))


def _mistyped_for(key: str) -> str | None:
    # Two calls, since `meant` would not take a key that starts with "system_" for "system".
    if slips.meant(key, (*_SYSTEM_KEYS, "instruction")) or slips.meant(key, ("system",)):
        return "system"
    return slips.meant(key, _KEYS) or _ABBREVIATIONS.get(key.lower())


def _typed(name: str, value: Any) -> Any:
    """Parses a spreadsheet's spelling of a number or a boolean. An empty cell is None."""
    kind = _TYPES.get("max_tokens" if name == "max_completion_tokens" else name)
    if value == "" and name != "prompt":
        return None
    if kind not in (int, float, bool) or type(value) not in (str, float):
        return value
    if not (text := str(value).strip().lower()):
        return None
    if kind is bool:
        return {"true": True, "false": False, "1": True, "0": False}.get(text, value)
    with suppress(ArithmeticError, ValueError):
        number = Decimal(text)
        if kind is float:
            return float(number)
        if abs(number) < 2**64 and number == int(number):
            return int(number)
    raise invalid(name, f"must be a {'whole ' * (kind is int)}number, and is {value!r}")
