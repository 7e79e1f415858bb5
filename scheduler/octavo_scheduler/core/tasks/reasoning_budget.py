"""Follows one choice through its reasoning, to end the reasoning when its budget is spent."""

import sys

from octavo_scheduler.token_rules import Marker, ReasoningBudget

NEVER = sys.maxsize  # as a position


class Reasoning:
    """How far a choice's confirmed tokens have come: before, within or after its reasoning."""

    def __init__(self, budget: ReasoningBudget, prompt_len: int) -> None:
        self._budget = budget
        self._start = budget.start  # None once the start marker has been written
        self._state = 0  # how much of the next marker has been written
        # The first position at which the end marker may have to be forced. It never falls.
        self.deadline = prompt_len + budget.max_tokens + (self._start is not None)

    def forced_token(self, position: int) -> int | None:
        """The token for the position after the confirmed tokens, if the budget is spent."""
        return self._budget.end.next_ids[self._state] if position >= self.deadline else None

    def add(self, token: int, length: int) -> None:
        """Takes the next confirmed token, which brings the sequence to `length`."""
        if self.deadline == NEVER:
            return
        if self._start is None:
            steps = self._budget.end.steps
            self._state = steps[self._state].get(token, steps[0].get(token, 0))
        else:
            self._look_for_start(self._start, token, length)
        if self._start is None and self._state == len(self._budget.end.steps):
            self.deadline = NEVER

    def _look_for_start(self, start: Marker, token: int, length: int) -> None:
        if (state := start.steps[self._state].get(token)) is None:
            self.deadline = NEVER  # the answer has begun without reasoning
        elif state < len(start.steps):
            self._state = state
            self.deadline = length + 1 + self._budget.max_tokens
        else:
            self._start, self._state = None, state - len(start.steps)
            self.deadline = length + self._budget.max_tokens
