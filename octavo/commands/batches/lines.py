"""Reads one line of a batch as a request, as people and their tools really write it."""

from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal
from functools import cache
from typing import Any, get_args, get_type_hints

from octavo import requests
from octavo.commands.batches import openai_format
from octavo.errors import Error, invalid
from octavo_common import slips
from octavo_common.protos.generation_pb2 import GenerateRequest

_TYPES = {name: get_args(hint)[0] for name, hint in get_type_hints(requests.Options).items()}
_KEYS = (*_TYPES, *openai_format.OPTIONS, "prompt", "messages", "id", "custom_id")
_UNSUPPORTED = {"use_beam_search", "best_of", "suffix", "functions"}
_ABBREVIATIONS = {"temp": "temperature", "schema": "json_schema", "max_length": "max_tokens"}


def id_of(value: Any) -> Any:
    """The caller's own name for the line, if it has one."""
    fields = {_key_for(key): each for key, each in value.items()} if isinstance(value, dict) else {}
    return fields.get("id", fields.get("custom_id"))


def request_of(
    value: Any, defaults: dict[str, Any], as_chat: bool, ignore: Callable[[str], None]
) -> GenerateRequest | Error:
    """The line's request, or what is wrong with it. `ignore` is told each key that is no option."""
    if isinstance(value, ValueError):
        return Error(str(value))
    line = {"prompt": value} if isinstance(value, str) else value
    if not isinstance(line, dict):
        return Error("is neither a JSON object nor a string")
    try:
        if openai_format.is_batch_line(line):
            fields = openai_format.body_of(line)
            as_chat = False
            if "prompt" in fields and defaults.get("max_tokens") is None:
                defaults = defaults | {"max_tokens": openai_format.COMPLETION_TOKENS}
        else:
            fields = _known_fields(line, ignore)
        typed = {name: _typed(name, each) for name, each in fields.items()}
        stated = {name: each for name, each in typed.items() if each is not None}
        options = defaults | openai_format.as_options(stated)
        prompt = options.pop("prompt", None)
        messages = options.pop("messages", None)
        if (prompt is None) == (messages is None):
            return Error("needs either a prompt or messages")
        if messages is not None or (as_chat and isinstance(prompt, str)):
            return requests.for_chat(prompt if messages is None else messages, options)
        return requests.for_prompt(prompt, options)
    except Error as error:
        return error


def _known_fields(line: dict[str, Any], ignore: Callable[[str], None]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in line.items():
        if name := _key_for(key):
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
    """Our name for a key, whatever its case and whatever parts its words."""
    return next((name for name in _KEYS if slips.letters(name) == slips.letters(key)), None)


def _mistyped_for(key: str) -> str | None:
    return slips.meant(key, _KEYS) or _ABBREVIATIONS.get(key.lower())


def _typed(name: str, value: Any) -> Any:
    """A number or a truth value in any of a spreadsheet's spellings. An empty cell is None."""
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
