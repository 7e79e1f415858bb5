"""Finds a request that crashes workers, and lets it fail alone.

Every request in a lost worker's steps gets a strike, and loses its strikes with its next token.
After two it is a suspect, and runs in steps of its own. Two more, and it has failed.
"""

from collections.abc import Iterable

from octavo_scheduler.core.sequence_group import SequenceGroup

_SUSPECT, _GUILTY = 2, 4


def strike(groups: Iterable[SequenceGroup]) -> list[SequenceGroup]:
    """Gives those that are now shown to be the cause."""
    guilty = []
    for group in groups:
        group.strikes = (_count(group) + 1, _progress(group))
        if _count(group) == _GUILTY:
            guilty.append(group)
    return guilty


def is_suspect(group: SequenceGroup) -> bool:
    return _count(group) >= _SUSPECT


def _count(group: SequenceGroup) -> int:
    count, progress_then = group.strikes
    return count if count and progress_then == _progress(group) else 0


def _progress(group: SequenceGroup) -> int:
    return sum(sequence.num_confirmed_tokens - len(group.prompt) for sequence in group.sequences)
