"""The position policy: which rows of a model's RoPE table a sequence uses."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self


class PositionPolicy(NamedTuple):
    """Most models encode a position in one way, whatever the sequence's length.

    LongRoPE is the exception. Once a sequence is longer than `switch_len`, all its positions get
    other factors, so all its keys must be computed again. The RoPE table has the rows for short
    sequences first, and then the rows for long ones.
    """

    switch_len: int = 0  # 0 if the model never switches

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> Self:
        rope = config.get("rope_parameters") or {}
        switches = rope.get("rope_type") == "longrope"
        return cls(rope["original_max_position_embeddings"] if switches else 0)

    def offset(self, length: int) -> int:
        """The table's row for position 0 of a sequence that has this length."""
        return self.switch_len if length > self.switch_len else 0

    def next_switch(self, length: int) -> int | None:
        """The next greater length at which the offset changes, if there is one."""
        return self.switch_len + 1 if length <= self.switch_len else None
