"""Encodes JSON a piece at a time, so that a reply of many megabytes holds up nobody."""

import json
from collections.abc import Iterable, Iterator
from typing import Any


def _decoded(items: "JsonList") -> Any:
    return json.loads(f"[{','.join(items.encoded)}]")


# To ASCII, so a character is a byte. It decodes a `JsonList`: use `pieces` for a long one.
encode = json.JSONEncoder(separators=(",", ":"), default=_decoded).encode


class JsonList:
    """A JSON list whose items are encoded as they are added."""

    def __init__(self) -> None:
        self.encoded: list[str] = []  # each holds one or more items

    def extend(self, items: list[Any]) -> None:
        if items:
            self.encoded.append(encode(items)[1:-1])


def pieces(value: Any) -> Iterator[str]:
    """The JSON text of a value that may hold `JsonList`s."""
    if isinstance(value, dict):
        yield "{"
        for index, (name, member) in enumerate(value.items()):
            yield f"{',' if index else ''}{encode(name)}:"
            yield from pieces(member)
        yield "}"
    elif isinstance(value, list | JsonList):
        yield "["
        for index, item in enumerate(value if isinstance(value, list) else value.encoded):
            if index:
                yield ","
            yield from pieces(item) if isinstance(value, list) else [item]
        yield "]"
    else:
        yield encode(value)


def joined(small_pieces: Iterable[str], size: int) -> Iterator[bytes]:
    """The pieces, joined into runs of at least `size` bytes. The last may be shorter."""
    run: list[str] = []
    length = 0
    for piece in small_pieces:
        run.append(piece)
        length += len(piece)
        if length >= size:
            yield "".join(run).encode()
            run.clear()
            length = 0
    if run:
        yield "".join(run).encode()
