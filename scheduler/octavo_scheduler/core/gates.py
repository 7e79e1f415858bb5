"""The reasons why a worker's next step must wait for a result or a mask. Any one is enough."""

from octavo_scheduler.core.worker_state import WorkerState


def has_enough_steps(worker: WorkerState) -> bool:
    """A suspect gets one step at a time, so that a crash shows which step caused it."""
    return len(worker.in_flight) >= (1 if worker.suspects else worker.limits.steps_in_flight)


def awaits_drafts(worker: WorkerState) -> bool:
    """A step waits for drafts only if many requests have them. `Load.waits_for` has the rule."""
    steps = worker.in_flight
    return bool(steps and steps[-1].extras and steps[-1].drafts.is_awaited)


def awaits_masks(worker: WorkerState) -> bool:
    """Masks arrive one grammar at a time, so a list saves looking at every request each time."""
    if not worker.waits_for_masks:
        return False
    tasks, awaited = worker.shared.tasks, worker.awaited
    while awaited and not (awaited[-1].worker_id == worker.id and tasks[awaited[-1]].is_awaited):
        awaited.pop()
    if not awaited:
        awaited += [request for request in worker.running if tasks[request].is_awaited]
    return bool(awaited)


GATES = (has_enough_steps, awaits_drafts, awaits_masks)
