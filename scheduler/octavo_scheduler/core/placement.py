"""Chooses a worker for each waiting request.

A request is placed once, and as late as possible: when some worker could start it in its next
step. It goes to the cheapest worker. The cost is the worker's load plus the tokens to compute
there, and is higher if the worker lacks the request's adapter.
"""

import math
from collections.abc import Collection, Iterable
from contextlib import closing

from octavo_scheduler.core.policy.queue import WaitingQueue
from octavo_scheduler.core.request.state import RequestState, Status
from octavo_scheduler.core.worker_state import WorkerState

LOOK_AHEAD = 16  # the most requests that are skipped, in search of one that can be placed
_SEQ_SLOT_COST = 32  # one more sequence on a worker weighs as much as this many prompt tokens
_ADAPTER_COST = 64  # sending an adapter to an empty slot
_EVICTION_COST = 512  # replacing another adapter, which may soon have to be sent again


Holdups = dict[WorkerState, RequestState]  # the request for which each worker keeps its slots empty


def place(
    queue: WaitingQueue, workers: Collection[WorkerState], available: set[WorkerState]
) -> Holdups:
    """Reserves room for requests from the head of the queue, while any worker has some.

    `available` has the workers that can start more.
    """
    with closing(queue.in_turn()) as requests:
        return _place_in_order(requests, workers, set(available))


def _place_in_order(
    requests: Iterable[RequestState], workers: Collection[WorkerState], available: set[WorkerState]
) -> Holdups:
    holdups: Holdups = {}
    blocked: set[WorkerState] = set()
    short_of_slots: set[WorkerState] = set()  # only requests with no adapter may pass on these
    num_passed = 0
    for request in requests:
        adapter = request.params.adapter
        if adapter and available <= short_of_slots:
            continue  # this skip is cheap, so it does not count towards LOOK_AHEAD
        eligible = eligible_workers(request, workers)
        without_slot = set()
        if adapter:
            is_full = {w for w in eligible if not w.adapters.has_room_for(adapter)}
            without_slot = is_full | short_of_slots.intersection(eligible)
            eligible = [w for w in eligible if w not in without_slot]
        if not available.isdisjoint(eligible) and (
            chosen := _reserve_cheapest(request, eligible, blocked)
        ):
            if not chosen.can_start_more:
                available.discard(chosen)
        else:  # no later request may take these workers, or a large request would starve
            for worker in available.intersection(eligible):
                if request.num_seq_slots > worker.num_seq_slots_free:
                    holdups[worker] = request
            blocked.update(eligible)
            short_of_slots |= without_slot
            available -= blocked
            num_passed += 1
        if not available or num_passed == LOOK_AHEAD:
            break
    return holdups


def would_take(worker: WorkerState, request: RequestState) -> bool:
    """Whether the worker could run the request alone. A draining worker takes no newcomer."""
    if worker.is_draining and request.status is Status.WAITING:
        _, arrival_number = request.sort_key
        if arrival_number > worker.last_arrival:
            return False
    return worker.could_hold(request)


def eligible_workers(request: RequestState, workers: Collection[WorkerState]) -> list[WorkerState]:
    """The workers that the request may go to. Draining ones are the last resort.

    A request that has run prefers workers with the same fingerprint, so that a move changes no bit.
    """
    # The first test implies `would_take`, and spares a large fleet most of those calls.
    length = request.max_len if request.params.width == 1 else math.inf
    eligible = [
        w for w in workers if (length <= w.max_len and not w.is_draining) or would_take(w, request)
    ]
    if adapter := request.params.adapter:
        eligible = [w for w in eligible if adapter.digest not in w.adapters.failed] or eligible
    eligible = [w for w in eligible if not w.is_draining] or eligible
    if request.status is not Status.WAITING:
        eligible = [w for w in eligible if w.limits.fingerprint == request.fingerprint] or eligible
    return eligible


def _reserve_cheapest(
    request: RequestState, eligible: list[WorkerState], blocked: set[WorkerState]
) -> WorkerState | None:
    """Places the request on the cheapest worker that has room for it, if any has."""
    num_seq_slots = request.num_seq_slots
    loads = {
        worker: worker.num_tokens_queued
        + _SEQ_SLOT_COST * worker.num_seq_slots_taken
        + _adapter_cost(worker, request)
        for worker in eligible
        if num_seq_slots <= worker.num_seq_slots_free
        and not (worker in blocked or worker.is_stalled)
        and not worker.admission.is_known_not_to_fit(request)
    }
    best = None
    least_cost = math.inf
    for worker in sorted(loads, key=loads.__getitem__):
        if loads[worker] >= least_cost:
            break
        num_tokens = _tokens_to_compute(worker, request)
        # Only blocks or an adapter to reuse are worth waiting for a worker whose next step is full.
        has_adapter = request.params.adapter and not _adapter_cost(worker, request)
        has_blocks = num_tokens < len(request.sequences[0].tokens)
        if not (worker.can_start_more or has_blocks or has_adapter):
            continue
        cost = loads[worker] + num_tokens
        if cost < least_cost and (reservation := worker.admission.try_fit(request, num_tokens)):
            best = worker, reservation
            least_cost = cost
    if best is None:
        return None
    worker, reservation = best
    worker.reserve(reservation)
    return worker


def _adapter_cost(worker: WorkerState, request: RequestState) -> int:
    adapter = request.params.adapter
    if not adapter or adapter.digest in worker.adapters.slots:
        return 0
    if not worker.num_seq_slots_taken:  # an idle worker loses only to an idle one with the adapter
        return 1
    return _ADAPTER_COST if worker.adapters.has_empty_slot else _EVICTION_COST


def _tokens_to_compute(worker: WorkerState, request: RequestState) -> int:
    """The request's tokens that are in neither the worker's swap space nor its prefix cache."""
    if worker.swap_space.holds(request):
        return 0
    sequence = request.sequences[0]
    reusable = worker.batch.blocks.prefix_cache.num_reusable_tokens(sequence)
    return len(sequence.tokens) - min(reusable, request.max_cached_tokens)
