"""vLLM's other spelling of a JSON option: a flag for each key, as in `--hf-overrides.a.b 1`."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import fields
from typing import Any

from octavo_common.errors import FatalError
from octavo_common.options import parse_json_object
from octavo_scheduler.config import SchedulerConfig

_FLAGS = {
    f"--{field.name.replace('_', '-')}"
    for field in fields(SchedulerConfig)
    if field.metadata.get("parser") is parse_json_object
}


def joined(arguments: Sequence[str]) -> list[str]:
    """The arguments, with one JSON value for each option that has dotted flags."""
    left = list(arguments)
    kept: list[str] = []
    objects: dict[str, dict[str, Any]] = {}
    while left:
        word = left.pop(0)
        dotted, has_value, text = word.partition("=")
        flag, *path = dotted.split(".")
        if (flag := flag.replace("_", "-")) not in _FLAGS or not path:
            kept.append(word)
            continue
        if not (has_value or left):
            raise FatalError(f"{dotted} needs a value")
        _put(objects.setdefault(flag, {}), path, text if has_value else left.pop(0))
    if twice := objects.keys() & {word.partition("=")[0].replace("_", "-") for word in kept}:
        raise FatalError(f"give {min(twice)} as JSON or with dotted keys, not both")
    return kept + [f"{flag}={json.dumps(value)}" for flag, value in objects.items()]


def _put(target: dict[str, Any], path: list[str], text: str) -> None:
    """Sets the value at `path`. A last key that ends in + appends comma-separated items."""
    *outer, last = path
    for key in outer:
        if not isinstance(target.get(key), dict):
            target[key] = {}
        target = target[key]
    if last.endswith("+"):
        before = target.get(last[:-1])
        items = list(map(_value, text.split(",")))
        target[last[:-1]] = before + items if isinstance(before, list) else items
    else:
        target[last] = _value(text)


def _value(text: str) -> Any:
    with suppress(ValueError):
        return json.loads(text)
    return text
