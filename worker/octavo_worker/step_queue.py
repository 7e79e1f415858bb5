"""Orders a worker's steps, and holds back a step's sampling until its late masks arrive."""

import time
from array import array
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from octavo_common import wire
from octavo_common.protos.worker_pb2 import LateMasks, Step, StepResult, ToWorker
from octavo_worker.execution.runner import StartedStep
from octavo_worker.rank_group import RankGroup


class StepQueue:
    """The steps whose results have not been taken. They run, and finish, in the order of arrival.

    A step with late samples pauses after its forward pass, and later steps wait behind it. Masks
    are merged into their step as they arrive, so `late_samples` always lists the samples that still
    have none. Those are the samples that the sampler skips.
    """

    def __init__(self, ranks: RankGroup, vocab_size: int) -> None:
        self._ranks = ranks
        self._mask_bytes = 4 * wire.mask_words(vocab_size)
        self._unsampled: deque[tuple[Step, set[int]]] = deque()  # with the samples to wait for
        self._pause: _Pause | None = None  # of the first unsampled step
        self._started: deque[StartedStep] = deque()

    def __bool__(self) -> bool:
        return bool(self._started or self._unsampled)

    def add(self, message: ToWorker) -> None:
        """Takes a step, or late masks. Masks for a step that has been sampled are ignored."""
        if message.HasField("late_masks"):
            for step, awaited in self._unsampled:
                if step.id == message.late_masks.step_id:
                    _merge(message.late_masks, step, awaited, self._mask_bytes)
        elif self._unsampled or message.step.late_samples:
            self._unsampled.append((message.step, set(array("i", message.step.late_samples))))
        else:
            self._started.append(self._ranks.start(message.step))

    def advance(self) -> bool:
        """Queues the next forward pass or sampling, if one can start. Returns whether it did."""
        if not self._unsampled:
            return False
        step, awaited = self._unsampled[0]
        if not awaited:
            start = self._ranks.resume if self._pause else self._ranks.start
            self._started.append(start(step))
            self._unsampled.popleft()
            self._pause = None
        elif not self._pause:
            began = time.monotonic()
            self._pause = _Pause(self._ranks.pause(step), began)
        else:
            return False
        return True

    def take_result(self) -> StepResult | None:
        """The oldest step's result, if that step is done."""
        if not (self._started and self._started[0].is_done()):
            return None
        if self._pause:  # the device starts the paused step's forward pass only now
            self._pause.began = time.monotonic()
        return self._started.popleft().result()

    def is_overdue(self) -> bool:
        """Whether a step has waited for its masks as long as `wire.mask_wait_seconds` allows."""
        if not (pause := self._pause) or self._started or not pause.is_forward_done():
            return False
        now = time.monotonic()
        pause.ended = pause.ended or now
        step, awaited = self._unsampled[0]
        num_samples = len(step.samples) // wire.SAMPLE.itemsize
        forward_seconds = pause.ended - pause.began
        return now - pause.ended >= wire.mask_wait_seconds(
            forward_seconds, len(awaited), num_samples
        )

    def stop_waiting(self) -> None:
        """Lets `advance` sample the first unsampled step without its missing masks."""
        self._unsampled[0][1].clear()


@dataclass
class _Pause:
    """The forward pass of a step that waits for masks."""

    is_forward_done: Callable[[], bool]
    began: float
    ended: float = 0  # until the pass is seen to be done


def _merge(late: LateMasks, step: Step, awaited: set[int], mask_bytes: int) -> None:
    """Adds the masks to the step, and removes their samples from `awaited`."""
    pairs = array("i", late.masked_samples)
    given = {s: mask for s, mask in zip(pairs[::2], pairs[1::2], strict=True) if s in awaited}
    awaited.difference_update(given)
    given = {sample: mask for sample, mask in given.items() if mask != wire.NO_MASK}
    if given:
        first = len(step.masks) // mask_bytes
        step.masks += late.masks
        for sample, mask in given.items():
            step.masked_samples += array("i", (sample, first + mask)).tobytes()
        unmasked = [sample for sample in array("i", step.late_samples) if sample not in given]
        step.late_samples = array("i", unmasked).tobytes()
