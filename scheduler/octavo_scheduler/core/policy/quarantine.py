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
        self._count = 0
        self._num_generated = 0  # the request's generated tokens, at the last strike

    def add(self, group: "SequenceGroup") -> bool:
        """Records a strike. Returns whether the request must now fail."""
        self._clear_after_new_token(group)
        self._count += 1
        return self._count == _FATAL_STRIKES

    def is_suspect(self, group: "SequenceGroup") -> bool:
        if self._count:
            self._clear_after_new_token(group)
        return self._count >= _SUSPECT_STRIKES

    def _clear_after_new_token(self, group: "SequenceGroup") -> None:
        """Notices new tokens afterwards, so that a token of a healthy request costs nothing."""
        num_generated = sum(s.num_confirmed_tokens - len(group.prompt) for s in group.sequences)
        if num_generated != self._num_generated:
            self._num_generated = num_generated
            self._count = 0
