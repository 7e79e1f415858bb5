"""`--waiting-served-ratio`: admits requests in batches, so prefills interrupt decoding less."""

from octavo_scheduler.core.limits import Limits


class PrefillDelay:
    """Holds back one worker's admissions until enough requests wait, or too many steps pass."""

    def __init__(self, limits: Limits) -> None:
        self._ratio = limits.waiting_served_ratio
        self._max_steps = limits.max_waiting_steps
        self._last_admission = 0  # a step's id
        self._left_in_batch = 0  # the token budget may spread a batch over several steps

    def allows(self, step_id: int, num_waiting: int, num_running: int) -> bool:
        """Whether this step may admit requests."""
        is_overdue = step_id - self._last_admission > self._max_steps
        if is_overdue or num_waiting >= int(num_running * self._ratio):
            self._left_in_batch = num_waiting
        self._left_in_batch = min(self._left_in_batch, num_waiting)
        return self._left_in_batch > 0

    def note_admission(self, step_id: int) -> None:
        self._last_admission = step_id
        self._left_in_batch -= 1
