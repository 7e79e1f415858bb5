"""How many tokens to draft: as many as give the worker the most tokens a second."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from octavo_scheduler.core.limits import StepSeconds
from octavo_scheduler.core.request.draft import Draft
from octavo_scheduler.core.request.state import RequestState, Sequence

_ROUND_TRIP_SECONDS = 0.001  # the worker's idle time, if its next step waits for a draft's result
_SHARE_TO_WAIT_FOR = 0.25  # of a worker's requests
_MIN_CHANCE = 0.15  # a row is never free, since it has attention to compute
_LIKELY = 0.9  # if even a token with this chance would not pay, no drafter is asked
_PRIOR_WEIGHT = 3.0  # the drafter's own estimates count as this many hits and as many misses
_DECAY = 0.99  # of a sequence's record, at each step


class Load(NamedTuple):
    """What a worker is running."""

    num_requests: int
    num_rows: int  # of a step that decodes them all
    drafting: set[RequestState]  # the requests that have a draft in flight

    def waits_for(self, num_drafting: int) -> bool:
        """Whether the worker's next step should wait for the drafts of that many requests.

        A sequence cannot go on until its draft is verified. If the step does not wait, the sequence
        sits it out. If many sat out, they would split into two half batches that take turns.
        """
        is_many = num_drafting > 1 and num_drafting >= _SHARE_TO_WAIT_FOR * self.num_requests
        return is_many or num_drafting == self.num_requests


class StepCost:
    """The seconds of a step of any size, interpolated from the steps that the worker timed."""

    def __init__(self, timed: StepSeconds) -> None:
        self._timed = [(0, 0.0), *timed]

    def __call__(self, rows: int) -> float:
        """Past the largest step timed, each row costs its full share."""
        index = bisect_left(self._timed, (rows, 0.0), lo=1)
        if index == len(self._timed):
            most_rows, seconds = self._timed[-1]
            return seconds * rows / max(1, most_rows)
        (low, low_seconds), (high, high_seconds) = self._timed[index - 1 : index + 1]
        return low_seconds + (high_seconds - low_seconds) * (rows - low) / (high - low)

    def without_drafts(self, rows: int) -> float:
        """A step with no draft is replayed, as the timed step of one row was, and so is cheaper."""
        return self(1) + max(0.0, self(rows) - self(2))


class Acceptance:
    """Corrects the drafter's estimates by one sequence's record of hits and misses.

    The record fades, so a sequence whose depth has fallen to 0 gets drafts again after a while.
    """

    def __init__(self) -> None:
        self._hits = self._misses = self._expected_hits = self._expected_misses = 0.0

    def note(self, chance: float, is_hit: bool) -> None:
        self._hits += is_hit
        self._misses += not is_hit
        self._expected_hits += chance
        self._expected_misses += 1 - chance

    def fade(self) -> None:
        self._hits *= _DECAY
        self._misses *= _DECAY
        self._expected_hits *= _DECAY
        self._expected_misses *= _DECAY

    def reaches(self, chances: Iterable[float]) -> Iterator[float]:
        """For each token of a draft, the chance that it and all earlier ones are accepted."""
        hits = (self._hits + _PRIOR_WEIGHT) / (self._expected_hits + _PRIOR_WEIGHT)
        misses = (self._misses + _PRIOR_WEIGHT) / (self._expected_misses + _PRIOR_WEIGHT)
        reach = 1.0
        for chance in chances:
            reach *= chance * hits / (chance * hits + (1 - chance) * misses)
            yield reach


class DepthPolicy:
    """Weighs each drafted token's chance against the time that it adds to the step."""

    def __init__(self, step_seconds: StepSeconds, draft_step_seconds: StepSeconds) -> None:
        self._cost = StepCost(step_seconds)
        self._draft_cost = StepCost(draft_step_seconds)

    def could_pay(self, num_rows: int) -> bool:
        """Whether even a likely draft would speed up a step that has this many rows already."""
        return self._least_chance(num_rows) < _LIKELY

    def cut(
        self,
        drafts: dict[Sequence, Draft],
        acceptance: Callable[[Sequence], Acceptance],
        load: Load,
    ) -> None:
        """Keeps the likeliest tokens of all the drafts, for as long as they raise the rate."""
        for sequence in drafts:
            acceptance(sequence).fade()
        num_rows = load.num_rows
        least = max(_MIN_CHANCE, self._least_chance(num_rows))
        candidates: list[tuple[float, int, Sequence]] = []
        for sequence, draft in drafts.items():
            reaches = [each for each in acceptance(sequence).reaches(draft.chances) if each > least]
            if sum(reaches) > draft.mask_steps:
                candidates += [(each, position, sequence) for position, each in enumerate(reaches)]
        candidates.sort(key=lambda candidate: -candidate[0])
        best_rate = num_rows / self._cost.without_drafts(num_rows)
        best_count = 0
        num_tokens = float(num_rows)
        overhead = 0.0
        drafting = set(load.drafting)
        pass_rows = Counter[int]()  # of the draft model's pass for each position
        for count, (reach, position, sequence) in enumerate(candidates, 1):
            drafting.add(sequence.request)
            num_tokens += reach - (0 if position else drafts[sequence].mask_steps)
            rows = pass_rows[position] = pass_rows[position] + 1
            overhead += self._draft_cost(rows) - self._draft_cost(rows - 1)
            overhead += 0 if position else drafts[sequence].setup_seconds
            seconds = self._cost(num_rows + count) + overhead
            if load.waits_for(len(drafting)):
                rate = num_tokens / (seconds + _ROUND_TRIP_SECONDS)
            else:  # each drafted sequence loses its token of the next step
                rate = (num_tokens - pass_rows[0]) / seconds
            if rate > best_rate:
                best_rate, best_count = rate, count
        depths = Counter(sequence for _, _, sequence in candidates[:best_count])
        for sequence, draft in drafts.items():
            draft.cut_to(depths[sequence])

    def _least_chance(self, num_rows: int) -> float:
        """What one more row costs, as a share of what a token costs now."""
        more = self._cost(2 * num_rows + 1) - self._cost(num_rows + 1)
        return (more + self._draft_cost(num_rows)) / self._cost.without_drafts(num_rows)
