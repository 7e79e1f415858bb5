"""Tells the kernels what each chunk does with its sequence's recurrent state."""

from array import array
from dataclasses import dataclass, field

from octavo_common.protos.worker_pb2 import StateChange
from octavo_kernels.interface.recurrence import NO_STATE


@dataclass(slots=True)
class State:
    """A sequence's recurrent state. It has no blocks in a step that only warms up."""

    blocks: "array[int]" = field(default_factory=lambda: array("i"))
    change: StateChange | None = None  # for the sequence's next chunk

    def update(self, change: StateChange) -> None:
        self.change = change
        if change.blocks:
            self.blocks = array("i", change.blocks)


def state_records(
    chunks: list[tuple[State, int, int]], tables: "array[int]"
) -> tuple["array[int]", "array[int]"]:
    """Returns the `StateChunk`s and the `Save`s, and adds their blocks to `tables`."""
    records, saves = array("i"), array("i")
    first_token = 0
    for state, start, end in chunks:
        table, first_save = len(tables) if state.blocks else NO_STATE, len(saves) // 2
        tables += state.blocks
        position, commit = start, end
        if change := state.change:
            position, commit, state.change = change.position, change.commit, None
            for snapshot in change.snapshots:
                saves.extend((snapshot.position, len(tables)))
                tables.frombytes(snapshot.blocks)
        if state.blocks:
            saves.extend((commit, table))
        records.extend((first_token, start, end, table, position, first_save, len(saves) // 2))
        first_token += end - start
    return records, saves
