"""Finds the masks that a worker's steps in flight are waiting for."""

from collections.abc import Iterator

from octavo_common.protos.worker_pb2 import LateMasks
from octavo_scheduler.core.worker_state import WorkerState


def newly_known(worker: WorkerState) -> Iterator[LateMasks]:
    """A message for each step that has news of a late sample: its mask, or that it is dropped."""
    for step in worker.in_flight:
        masks: dict[int, bytes] = {}
        sampled = step.samples.sampled
        for index in step.masks.owed:
            if not (sequence := worker.batch.sequence_of(sampled, index)):
                masks[index] = b""
            elif mask := worker.shared.tasks[sequence.request].late_mask(
                sequence, sampled.positions.item(index)
            ):
                masks[index] = mask
        if masks:
            yield step.masks.send_late(step.id, masks)
