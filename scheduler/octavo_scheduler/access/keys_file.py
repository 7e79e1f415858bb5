"""Reads `--keys-file`. An error names a line and never quotes it, since any word may be a key."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from octavo_common import yaml_files
from octavo_common.errors import FatalError
from octavo_common.options import parse_tokens
from octavo_scheduler.config import keys_in
from octavo_scheduler.teams import Team

_MAX_NAME_LENGTH = 64
_SHAPE = "the file must have `teams:`, and under that each team's name with its `keys:`"


class ListedKey(NamedTuple):
    """One key, and its team."""

    key: str
    team: Team
    place: str  # where it is listed, for an error to name


class _BadLineError(Exception):
    def __init__(self, node: yaml.Node, message: str) -> None:
        super().__init__(f"line {node.start_mark.line + 1}: {message}")


def read(file: Path) -> list[ListedKey]:
    """Returns every key in the file. Raises FatalError."""
    root = yaml_files.root_of(file, "--keys-file")
    try:
        teams = _settings(root, ["teams"])["teams"]
        if not isinstance(teams, yaml.MappingNode):
            raise _BadLineError(teams, _SHAPE)
        return [
            ListedKey(key, team, f"{file}, line {node.start_mark.line + 1}")
            for team, nodes in _teams(teams)
            for node in nodes
            for key in _keys_in(node)
        ]
    except _BadLineError as error:
        raise FatalError(f"{file}, {error}") from None


def _teams(teams: yaml.MappingNode) -> Iterator[tuple[Team, list[yaml.Node]]]:
    names = set()
    for label, body in teams.value:
        name = label.value.strip() if isinstance(label, yaml.ScalarNode) else ""
        if not (0 < len(name) <= _MAX_NAME_LENGTH and name.isprintable()):
            raise _BadLineError(label, f"a team's name has 1 to {_MAX_NAME_LENGTH} characters")
        if name in names:
            raise _BadLineError(label, "this team is named twice")
        names.add(name)
        settings = _settings(body, ["keys", *_SETTINGS])
        if not (keys := settings.pop("keys", None)) or yaml_files.is_null(keys):
            raise _BadLineError(label, "this team needs `keys:`, which may be []")
        values = {each.replace("-", "_"): _value(each, node) for each, node in settings.items()}
        yield Team(name, **{k: v for k, v in values.items() if v is not None}), _items(keys)


def _settings(node: yaml.Node, known: list[str]) -> dict[str, yaml.Node]:
    """A mapping's values by name, with those that it merges by `<<`."""
    if not isinstance(node, yaml.MappingNode):
        raise _BadLineError(node, _SHAPE)
    own = [name for _, name, _ in yaml_files.settings_of(node)]
    try:
        yaml.constructor.SafeConstructor().flatten_mapping(node)
    except (yaml.YAMLError, RecursionError):
        raise _BadLineError(node, "`<<` takes another team's anchor") from None
    if not node.value:
        raise _BadLineError(node, _SHAPE)
    found = {}
    for (label, _), (_, name, value) in zip(node.value, yaml_files.settings_of(node), strict=True):
        if name not in known:
            near = get_close_matches(name, known, 1)
            hint = f"did you mean {near[0]}?" if near else f"here, those are: {', '.join(known)}"
            raise _BadLineError(label, f"this is not a setting; {hint}")
        if own.count(name) > 1:
            raise _BadLineError(label, f"{name} is given twice")
        found[name] = value
    return found


def _value(name: str, node: yaml.Node) -> Any:
    """Parses and checks one setting. Returns None for an empty value."""
    meaning, parse = _SETTINGS[name]
    if name == "models":
        if names := frozenset(_text(each) for each in _items(node)) - {""}:
            return names
    elif isinstance(node, yaml.ScalarNode):
        with suppress(ValueError):
            return parse(_text(node)) if _text(node) else None
    raise _BadLineError(node, f"{name} must be {meaning}")


def _text(node: yaml.Node) -> str:
    return "" if yaml_files.is_null(node) else str(node.value).strip()


def _items(node: yaml.Node) -> list[yaml.Node]:
    items: list[yaml.Node] = node.value if isinstance(node, yaml.SequenceNode) else [node]
    if not all(isinstance(each, yaml.ScalarNode) for each in items):
        raise _BadLineError(node, "this takes a value, or a list of values")
    return items


def _keys_in(node: yaml.Node) -> list[str]:
    """Commas separate keys, as in `--api-key`."""
    keys = keys_in([_text(node)])
    if not keys:
        raise _BadLineError(node, "a key is empty")
    if not all(key.isascii() and key.isprintable() and " " not in key for key in keys):
        raise _BadLineError(node, "a key is printable ASCII, with no space or curly quote")
    if any(key.startswith("$") for key in keys):
        raise _BadLineError(node, "a key cannot start with $: variables are not expanded here")
    return keys


def _within(parse: Callable[[str], float], low: float, high: float) -> Callable[[str], float]:
    def checked(text: str) -> float:
        if not low <= (number := parse(text)) <= high:
            raise ValueError
        return number

    return checked


_SETTINGS: dict[str, tuple[str, Callable[[str], object]]] = {
    "weight": ("a number from 0.001 to 1000000", _within(float, 1e-3, 1e6)),
    "priority": ("a whole number from -1000 to 1000", _within(int, -1000, 1000)),
    "max-concurrent-requests": ("a whole number from 1 up", _within(parse_tokens, 1, 2**31)),
    "tokens-per-minute": ("a number such as 50000 or 50k", _within(parse_tokens, 1, 2**53)),
    "models": ("a list of one name or more; leave it out to allow all", str),
    "prefix-cache": ("a name", str),
}
