"""The reasons why a worker's next step must wait for a result or a mask. Any one is enough."""

from octavo_scheduler.core.worker_state import WorkerState


def has_enough_steps(worker: WorkerState) -> bool:
    """A suspect gets one step at a time, so that a crash shows which step caused it."""
    return len(worker.in_flight) >= (1 if worker.suspects else worker.limits.steps_in_flight)


def awaits_drafts(worker: WorkerState) -> bool:
    """See `Load.waits_for`."""
    return bool(worker.in_flight) and worker.in_flight[-1].drafts.is_awaited


def awaits_masks(worker: WorkerState) -> bool:
    tasks = worker.shared.tasks
    return worker.waits_for_masks and any(tasks[each].is_awaited for each in worker.running)


GATES = (has_enough_steps, awaits_drafts, awaits_masks)
