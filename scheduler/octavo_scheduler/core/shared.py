"""The state that all of the core's workers have in common."""

from collections import Counter, defaultdict

from octavo_scheduler.core.kv.swap import SwappedRequests
from octavo_scheduler.core.policy.quarantine import Quarantine
from octavo_scheduler.core.policy.queue import WaitingQueue
from octavo_scheduler.core.request.state import RequestState, Sequence, Status
from octavo_scheduler.core.tasks.task import Task
from octavo_scheduler.outputs import CoreOutputs


class Shared:
    """The unfinished requests, wherever they are, and what the core has to report of them."""

    def __init__(self, queue: WaitingQueue) -> None:
        self.queue = queue
        self.requests: dict[str, RequestState] = {}  # by id
        self.tasks: dict[RequestState, Task] = {}
        self.swapped = SwappedRequests()
        self.quarantine = Quarantine()
        self.outputs = CoreOutputs()
        self.counts = Counter[str]()  # of preemptions, swaps, migrations, drafts and adapters
        # The ids of the workers that may have something new to do. No other worker is looked at.
        self.changed: dict[str, None] = {}
        # By worker id, the sequences whose late masks may have become known, or needless.
        self.mask_news = defaultdict[str, list[Sequence]](list)

    def forget(self, request: RequestState) -> None:
        """Drops a request that is neither on a worker nor in the queue."""
        request.status = Status.FINISHED
        request.sequences.clear()  # they point back to it, which would delay freeing the memory
        del self.requests[request.id], self.tasks[request]
        self.swapped.discard(request)
        self.quarantine.clear(request)
