"""Follows one choice through its grammar, which runs outside the core."""

from octavo_scheduler.core.request.state import RequestState
from octavo_scheduler.grammar.messages import Continuation


class GrammarCursor:
    """Holds the grammar's latest answer: some forced tokens, and the mask after them.

    The answer belongs to the choice's confirmed tokens, so it outlives a worker.
    """

    def __init__(self, request: RequestState, continuation: Continuation) -> None:
        self._request = request
        self._continuation = continuation
        self.is_known = True  # False from a sampled token until the grammar's answer to it
        self.is_overdue = False  # whether that answer is too slow for any step to wait for
        self._was_overdue = False  # likewise, for the answer before
        self.is_repeating = False  # whether the last two masks were equal, as within a string

    @property
    def forced(self) -> tuple[int, ...]:
        return self._continuation.forced

    @property
    def is_slow(self) -> bool:
        """A step may be planned before a new answer is asked for, so the last one counts too."""
        return self.is_overdue or self._was_overdue

    def advance(self) -> None:
        """Passes one confirmed token. A token that was not forced needs a new answer."""
        if self.forced:
            self._continuation = self._continuation._replace(forced=self.forced[1:])
        else:
            self._was_overdue = self.is_overdue
            self.is_known = self.is_overdue = False

    def set(self, continuation: Continuation) -> None:
        self.is_repeating = continuation == self._continuation
        self._continuation = continuation
        self.is_known = True

    def mask(self, position: int, num_pending: int) -> bytes:
        """The mask for a position that follows `num_pending` unconfirmed tokens. It is never empty.

        After a drafted token, the real mask is not known in time, so the present one stands in.
        """
        if num_pending < len(self.forced):
            nothing = bytes(len(self._continuation.mask))
            return _with_tokens(nothing, frozenset([self.forced[num_pending]]))
        return _with_tokens(self._continuation.mask, self.end_ids(position))

    def end_ids(self, position: int) -> frozenset[int]:
        """The tokens that end the answer at the position after the forced tokens.

        Within a value, a stop id is only text. A finished grammar ends the answer in spite of
        `min_tokens` and `ignore_eos`.
        """
        params, (_, mask, can_end) = self._request.params, self._continuation
        if not can_end:
            return frozenset()
        if mask == bytes(len(mask)):
            assert params.grammar
            return frozenset([params.grammar.end_id])
        may_stop = position - len(self._request.prompt) >= params.min_tokens
        return params.stop_ids if may_stop else frozenset()


def _with_tokens(mask: bytes, tokens: frozenset[int]) -> bytes:
    if not tokens:
        return mask
    bits = bytearray(mask)
    for token in tokens:
        bits[token // 8] |= 1 << token % 8
    return bytes(bits)
