"""Holds newcomers back until enough wait, so that their prefills interrupt decoding less often."""

from octavo_scheduler.core.limits import Limits


class Pacing:
    def __init__(self, limits: Limits) -> None:
        self._ratio, self._max_steps = limits.waiting_served_ratio, limits.max_waiting_steps
        self._last_admission = 0  # a step's id
        self._let_through = 0  # how many may still follow: the budget can split them over steps

    def allows(self, step_id: int, num_waiting: int, num_running: int) -> bool:
        is_overdue = step_id - self._last_admission > self._max_steps
        if is_overdue or num_waiting >= int(num_running * self._ratio):
            self._let_through = num_waiting
        self._let_through = min(self._let_through, num_waiting)
        return self._let_through > 0

    def note_admission(self, step_id: int) -> None:
        self._last_admission = step_id
        self._let_through -= 1
