"""Finds the masks that steps in flight are waiting for."""

from collections import defaultdict
from collections.abc import Iterable

from octavo_common.protos.worker_pb2 import LateMasks
from octavo_scheduler.core.request.state import Sequence
from octavo_scheduler.core.step.step import Step
from octavo_scheduler.core.worker_state import WorkerState


def messages(worker: WorkerState, sequences: Iterable[Sequence]) -> list[LateMasks]:
    """Tells each step what has become of those sequences' late samples: a mask, or a drop."""
    news = defaultdict[Step, dict[Sequence, bytes]](dict)
    for sequence in sequences:
        for step in worker.in_flight:
            if (mask := _mask(worker, step, sequence)) is not None:
                news[step][sequence] = mask
    return [step.masks.send_late(step.id, masks) for step, masks in news.items()]


def _mask(worker: WorkerState, step: Step, sequence: Sequence) -> bytes | None:
    """None if the step has nothing to hear yet, and empty if its sample has been dropped."""
    if (index := step.masks.owed.get(sequence)) is None:
        return None
    if not worker.batch.sequence_of(step.samples.lineup, index):
        return b""
    position = step.samples.positions.item(index)
    return worker.shared.tasks[sequence.request].late_mask(sequence, position)
