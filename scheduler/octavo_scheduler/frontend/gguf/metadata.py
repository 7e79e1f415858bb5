"""Typed access to a GGUF file's metadata."""

from collections.abc import Mapping
from typing import Any, TypeVar

from octavo_common.errors import FatalError

T = TypeVar("T")


class Metadata:
    """Reads the keys that start with `prefix`. An error about a bad value names its key."""

    def __init__(self, values: Mapping[str, Any], prefix: str) -> None:
        self.values = {k.removeprefix(prefix): v for k, v in values.items() if k.startswith(prefix)}
        self._prefix = prefix

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        value = self.values.get(key, default)
        if kind is float and isinstance(value, int):
            value = float(value)
        if not isinstance(value, kind):
            raise FatalError(f"its {self._prefix}{key} is missing, or is not one {kind.__name__}")
        return value

    def size(self, key: str, default: int | None = None) -> int:
        if not 0 < (value := self.get(key, int, default)) < 2**31:
            raise FatalError(f"its {self._prefix}{key} is {value}")
        return value

    def sizes(self, key: str, count: int) -> list[int]:
        """A size for each of `count` layers. The file has only one if they are all the same."""
        is_list = isinstance(self.values.get(key), list)
        return self.array(key, int, count) if is_list else [self.size(key)] * count

    def array(self, key: str, kind: type[T], length: int | None = None) -> list[T]:
        values = self.get(key, list)
        if not values or not isinstance(values[0], kind) or length not in (None, len(values)):
            raise FatalError(f"its {self._prefix}{key} is damaged")
        return values
