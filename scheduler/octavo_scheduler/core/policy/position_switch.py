"""Recomputes a request whose position policy switches at some length. See positions.py.

A sequence's `stop_len` first halts it at that length. When all of the request's sequences are
there, the request is preempted. It returns with the new offset, and with new block hashes.
"""

from octavo_scheduler.core.request.state import RequestState, Sequence


def is_due(request: RequestState) -> bool:
    return all(map(_has_halted, request.sequences))


def prepare(request: RequestState) -> bool:
    """Readies a request that has no blocks for its next prefill. Returns whether it switched."""
    # A halted sequence computes nothing, so no sibling may rely on it for their shared blocks.
    request.sequences.sort(key=_has_halted)
    if not is_due(request):
        return False
    for sequence in request.sequences:
        sequence.stop_len = request.max_len
        sequence.position_offset = request.params.positions.offset(sequence.length)
        sequence.cache_root = request.params.cache_root(sequence.length)
        sequence.hashes = []
    return True


def _has_halted(sequence: Sequence) -> bool:
    return len(sequence.tokens) == sequence.stop_len
