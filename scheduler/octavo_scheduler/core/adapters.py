"""Which LoRA adapters one worker holds, and how missing adapters are sent to it."""

from collections import Counter, OrderedDict, deque
from typing import NamedTuple

from octavo_common.protos.worker_pb2 import AdapterPiece
from octavo_scheduler.params import Adapter


class SentPiece(NamedTuple):
    """What a step carries of an adapter."""

    message: AdapterPiece
    digest: str


class AdapterSlots:
    """One worker's adapter slots. A new adapter evicts the least recently used idle adapter.

    A request uses its adapter from its reservation until it leaves the worker, and starts once the
    worker has loaded the adapter. Steps run in order, so a slot can be reused at once.
    """

    def __init__(self, num_slots: int, counts: Counter[str]) -> None:
        self._counts = counts
        self._empty = list(range(num_slots, 0, -1))
        self.slots: OrderedDict[str, int] = OrderedDict()  # by digest; least recently used first
        self._users = Counter[str]()
        self._loading: set[str] = set()
        self._unsent: deque[Adapter] = deque()
        self._num_sent_pieces = 0  # of the first unsent adapter
        self.failed: set[str] = set()  # the adapters that the worker last had no memory for

    @property
    def has_empty_slot(self) -> bool:
        return bool(self._empty)

    def has_room_for(self, adapter: Adapter) -> bool:
        return bool(adapter.digest in self.slots or self._empty or self._evictable())

    def is_ready(self, adapter: Adapter | None) -> bool:
        return adapter is None or adapter.digest not in self._loading

    def acquire(self, adapter: Adapter | None) -> int:
        """Adds a user, after `has_room_for`. Returns the slot, or 0 for no adapter."""
        if not adapter:
            return 0
        if adapter.digest not in self.slots:
            slot = self._empty.pop() if self._empty else self.slots.pop(self._evictable())
            self.slots[adapter.digest] = slot
            self._loading.add(adapter.digest)
            self._unsent.append(adapter)
        self._users[adapter.digest] += 1
        return self.slots[adapter.digest]

    def release(self, adapter: Adapter | None) -> None:
        if adapter:
            self._users -= Counter([adapter.digest])
            self.slots.move_to_end(adapter.digest)

    def next_piece(self) -> SentPiece | None:
        """The piece for the step being planned, if any adapter is being sent."""
        if not self._unsent:
            return None
        adapter = self._unsent[0]
        data = adapter.pieces[self._num_sent_pieces]
        self._num_sent_pieces += 1
        if is_last := self._num_sent_pieces == len(adapter.pieces):
            self._unsent.popleft()
            self._num_sent_pieces = 0
        message = AdapterPiece(slot=self.slots[adapter.digest], data=data, is_last=is_last)
        return SentPiece(message, adapter.digest)

    def note_loaded(self, digest: str) -> None:
        self._loading.remove(digest)
        self.failed.discard(digest)
        self._counts["adapter_loads"] += 1

    def note_failed(self, digest: str) -> None:
        """Empties the slot of an adapter that the worker could not load. It must have no user."""
        self._loading.remove(digest)
        self.failed.add(digest)
        self._empty.append(self.slots.pop(digest))

    def _evictable(self) -> str:
        idle = (d for d in self.slots if not self._users[d] and d not in self._loading)
        return next(idle, "")
