"""Reads a workload from a file in ShareGPT's format: a JSON list, or JSON Lines."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from octavo.commands import json_lines
from octavo_common.errors import FatalError

_USER_ROLES = ("human", "user")
_ASSISTANT_ROLES = ("gpt", "chatgpt", "assistant", "bing", "bard")


def read(file: Path) -> list[tuple[str, str]]:
    """Returns the first (question, answer) pair of each conversation."""
    records = list(_records(file))
    pairs = [pair for pair in map(_first_exchange, records) if pair]
    if not pairs:
        raise FatalError(
            f'{file} has no record such as {{"conversations": [{{"from": "human", "value": "Hi"}}, '
            '{"from": "gpt", "value": "Hello"}]}'
        )
    if skipped := len(records) - len(pairs):
        print(f"Skipped {skipped} conversations with no question and answer.", file=sys.stderr)
    return pairs


def _records(file: Path) -> Iterator[Any]:
    """Yields the file's JSON records. Raises at the first that is not valid JSON."""
    text = json_lines.read_text(file)
    lines = json_lines.parse(text)
    if text.lstrip().startswith("[") and lines and isinstance(lines[0][1], ValueError):
        raise FatalError(f"{file} {json_lines.value_of(text)}")
    for number, value in lines:
        if isinstance(value, ValueError):
            raise FatalError(f"line {number} of {file} {value}")
        yield value


def _first_exchange(record: Any) -> tuple[str, str] | None:
    """Returns a record's first answered user message and its answer, or None."""
    turns = record.get("conversations") if isinstance(record, dict) else None
    question = None
    for turn in turns if isinstance(turns, list) else ():
        if not isinstance(turn, dict) or not isinstance(text := turn.get("value"), str):
            continue
        text = text.encode(errors="replace").decode()  # JSON can hold lone surrogates
        if turn.get("from") in _USER_ROLES:
            question = text
        elif turn.get("from") in _ASSISTANT_ROLES and question and text:
            return question, text
    return None
