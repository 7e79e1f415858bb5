"""Turns token rules into masks: bad words, suppressed tokens, and a budget for reasoning."""

from typing import NamedTuple

from octavo_common import wire
from octavo_scheduler.core.request.state import RequestState, Sequence
from octavo_scheduler.core.tasks.reasoning_budget import NEVER, Reasoning
from octavo_scheduler.token_rules import EVERY_TOKEN, TokenRules, token_set


class _Situation(NamedTuple):
    """All that one sample's mask depends on."""

    grammar_mask: bytes | None
    forced_token: int | None
    banned_ids: list[int]  # the tokens that would finish a bad word of several tokens
    is_first: bool
    is_too_short: bool  # for `min_tokens`, so the worker bans the stop tokens


class RuleMasks:
    """Gives a sample a mask wherever a rule applies, or narrows the mask of its grammar."""

    def __init__(self, request: RequestState, rules: TokenRules) -> None:
        self._request = request
        self._rules = rules
        self._beginning_lengths = {len(each) for each in rules.banned_after}
        self._always_masks = bool(
            rules.banned or rules.banned_after or rules.allowed != EVERY_TOKEN
        )
        self._last_mask: tuple[_Situation, bytes] | None = None
        self._reasonings: dict[int, Reasoning] = {}  # by choice
        if rules.budget:
            prompt_len, choices = len(request.prompt), range(request.params.n)
            self._reasonings = {each: Reasoning(rules.budget, prompt_len) for each in choices}
        for sequence in request.sequences:  # a resumed request has generated tokens already
            for position in range(len(request.prompt), len(sequence.tokens)):
                self.note_token(sequence.choice, sequence.tokens[position], position)

    @property
    def needs_every_token(self) -> bool:
        return bool(self._reasonings)

    def note_token(self, choice: int, token: int, position: int) -> None:
        if reasoning := self._reasonings.get(choice):
            reasoning.add(token, position + 1)

    def first_masked(self, sequence: Sequence) -> int:
        """The first position after the answer's first that may have a mask."""
        return 0 if self._always_masks else self._deadline(sequence)

    def first_unknown(self, sequence: Sequence) -> int:
        """The first position whose rule depends on a token that has not been confirmed."""
        reads_from = 0 if self._rules.banned_after else self._deadline(sequence)
        return max(reads_from, len(sequence.tokens) + 1)

    def mask(self, sequence: Sequence, position: int, grammar_mask: bytes | None) -> bytes | None:
        """The mask for a position before `first_unknown`, or None if any token may be chosen."""
        num_generated = position - len(self._request.prompt)
        reasoning = self._reasonings.get(sequence.choice)
        forced = reasoning.forced_token(position) if reasoning else None
        is_first = not num_generated
        if forced is None and not (self._always_masks or (is_first and self._rules.banned_first)):
            return grammar_mask
        endings = (
            tuple(sequence.tokens[position - length : position])
            for length in self._beginning_lengths
            if length <= num_generated
        )
        banned = [token for each in endings for token in self._rules.banned_after.get(each, ())]
        is_too_short = num_generated < self._request.params.min_tokens and grammar_mask is None
        now = _Situation(grammar_mask, forced, banned, is_first, is_too_short)
        if not self._last_mask or self._last_mask[0] != now:
            self._last_mask = now, self._build(now)
        return self._last_mask[1]

    def _deadline(self, sequence: Sequence) -> int:
        reasoning = self._reasonings.get(sequence.choice)
        return reasoning.deadline if reasoning else NEVER

    def _build(self, now: _Situation) -> bytes:
        """A rule that would leave no token is ignored, so an answer never breaks its grammar."""
        rules = self._rules
        mask = (1 << rules.vocab_size) - 1
        if now.grammar_mask is not None:
            mask = int.from_bytes(now.grammar_mask, "little")
        banned = rules.banned | token_set(now.banned_ids) | rules.banned_first * now.is_first
        forced = 0 if now.forced_token is None else 1 << now.forced_token
        usable = mask & ~token_set(self._request.params.stop_ids) if now.is_too_short else mask
        choices = (forced, rules.allowed & ~banned, rules.allowed)
        mask &= next((each for each in choices if each & usable), EVERY_TOKEN)
        return mask.to_bytes(4 * wire.mask_words(rules.vocab_size), "little")
