"""`--max-lora-memory`: how large one more adapter may be."""

from collections.abc import Mapping
from typing import NamedTuple, Self

from octavo_scheduler.messages import AdapterInfo

MAX_ADAPTER_BYTES = 1 << 30


class Room(NamedTuple):
    """The limit on all adapters together, and the bytes that other adapters take."""

    limit: int = MAX_ADAPTER_BYTES
    taken: int = 0

    @classmethod
    def beside(cls, served: Mapping[str, AdapterInfo], name: str, limit: int) -> Self:
        """An adapter that is being replaced takes no room."""
        return cls(limit, sum(each.num_bytes for other, each in served.items() if other != name))

    def objection(self, num_bytes: int) -> str | None:
        """The reason to refuse an adapter of that size, or None if it fits."""
        if num_bytes > MAX_ADAPTER_BYTES:
            return f"its weights have {num_bytes} bytes, and the limit is {MAX_ADAPTER_BYTES}"
        if self.taken + num_bytes > self.limit:
            return (
                f"its weights have {num_bytes} bytes, the other adapters have {self.taken}, and "
                f"the limit on their sum is {self.limit}: unload one, or raise --max-lora-memory"
            )
        return None
