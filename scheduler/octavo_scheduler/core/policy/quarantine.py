"""Finds a request that crashes workers, so that it fails alone.

Each request in a lost worker's steps gets a strike, and its strikes are cleared when it gets past
that point. With two it is a suspect, and runs in steps of its own. With four it fails.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from octavo_scheduler.core.sequence_group import SequenceGroup

_SUSPECT_STRIKES = 2
_FATAL_STRIKES = 4


class Strikes:
    """The workers that were lost while they ran one request, since it last made progress."""

    def __init__(self) -> None:
        self._process_ids: list[str] = []  # one for each strike; empty if it cannot be withdrawn
        # Where the request stood at the last strike.
        self._num_generated = 0
        self._prefill_end: int | None = None  # of the chunks in flight, if it was in a prefill

    def add(self, group: "SequenceGroup", process_id: str) -> bool:
        """Records a strike. Returns whether the request must now fail."""
        self._clear_after_new_token(group)
        self._process_ids.append(process_id)
        first = group.sequences[0]
        self._prefill_end = first.num_computed_tokens if first.is_prefilling else None
        return len(self._process_ids) == _FATAL_STRIKES

    def withdraw(self, process_id: str) -> None:
        """Takes back the strikes for a worker that has joined again, and so had not crashed."""
        self._process_ids = [each for each in self._process_ids if each != process_id]

    def note_chunk(self, end: int) -> None:
        """Clears the strikes if a prefill has now got past the chunks that were in flight."""
        if self._prefill_end is not None and end >= self._prefill_end:
            self._prefill_end = None
            self._process_ids.clear()

    def is_suspect(self, group: "SequenceGroup") -> bool:
        if self._process_ids:
            self._clear_after_new_token(group)
        return len(self._process_ids) >= _SUSPECT_STRIKES

    def _clear_after_new_token(self, group: "SequenceGroup") -> None:
        """Notices new tokens afterwards, so that a token of a healthy request costs nothing."""
        num_generated = sum(s.num_confirmed_tokens - len(group.prompt) for s in group.sequences)
        if num_generated != self._num_generated:
            self._num_generated = num_generated
            self._process_ids.clear()
