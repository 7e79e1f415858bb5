"""Rules on an answer's next token, beside any grammar: bad words, and a budget for reasoning."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

EVERY_TOKEN = -1  # a set of tokens is an int with a bit for each token


def token_set(token_ids: Collection[int]) -> int:
    bits = bytearray(max(token_ids, default=0) // 8 + 1)
    for token in token_ids:
        bits[token // 8] |= 1 << token % 8
    return int.from_bytes(bits, "little")


class Marker(NamedTuple):
    """Recognises a marker in a sequence of tokens, whether the marker is a token or is spelled.

    A state says how much of the marker has been written. `len(steps)` is all of it.
    """

    steps: tuple[dict[int, int], ...]  # for each state, the state that some tokens lead to
    next_ids: tuple[int, ...]  # for each state, a token that writes more of the marker


class ReasoningBudget(NamedTuple):
    """The most tokens between the markers of reasoning."""

    max_tokens: int
    # None if the prompt has opened the reasoning. A token that is in no table of `start` means that
    # the answer has no reasoning. A state past the last one continues into the end marker.
    start: Marker | None
    end: Marker  # a token that is not in a state's table is looked up in the first table


@dataclass(frozen=True, slots=True)
class TokenRules:
    """Everything that core/tasks/rules.py enforces."""

    vocab_size: int
    allowed: int = EVERY_TOKEN  # the request's `allowed_token_ids`
    banned: int = 0  # the bad words of one token
    banned_first: int = 0  # only as an answer's first token
    # For the longer bad words: the tokens that may not follow each beginning.
    banned_after: dict[tuple[int, ...], list[int]] = field(default_factory=dict)
    budget: ReasoningBudget | None = None
