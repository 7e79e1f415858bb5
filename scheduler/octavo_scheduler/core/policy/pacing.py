"""Keeps forced tokens from slowing the plain streams that share their worker.

Each forced token is one more row, and so lengthens its step for everyone. Beside a plain stream, a
request that has taken extra rows therefore sits out until it is level. It still saves their
sampling and their logits. Where all requests are constrained, none waits.
"""

from functools import cached_property

from octavo_scheduler.core.sequence_group import SequenceGroup


class Pacing:
    """Decides which of a step's requests sit it out."""

    def __init__(self, groups: list[SequenceGroup]) -> None:
        self._groups = groups

    def sits_out(self, group: SequenceGroup) -> bool:
        """For a request that is ahead. Either way, it is then less so."""
        is_paced = self._has_plain_stream
        group.num_rows_ahead = max(0, group.num_rows_ahead - len(group.sequences)) * is_paced
        return is_paced

    @cached_property
    def _has_plain_stream(self) -> bool:
        return any(not group.params.grammar for group in self._groups)
