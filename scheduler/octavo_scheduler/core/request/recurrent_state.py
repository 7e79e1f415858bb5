"""The recurrent state that a sequence holds."""

from dataclasses import dataclass, field


@dataclass(eq=False, slots=True)
class RecurrentState:
    """A bundle of the pool's blocks. Forks share this object until their next chunks."""

    bundle: int
    # The tokens that it has taken. None stands for the sequence's `num_computed`, so that a steady
    # decode need not update it.
    position: int | None = None
    sent_to: int | None = None  # the id of the sequence for which the worker has its blocks
    is_awaited: bool = False  # whether a sibling has yet to write it
    heirs: list[tuple[int, "RecurrentState"]] = field(default_factory=list)  # with their positions
    num_passed: int = 0  # the block boundaries that have had their chance of a snapshot
    snapshots: tuple[bytes, ...] = ()  # the keys of those that it came from, or has left behind
    latest: bytes = b""  # the key of the snapshot that the answer's next one replaces
