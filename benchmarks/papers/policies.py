"""The baselines, as gates that decide when a request may enter the real scheduling core."""

from collections import deque
from collections.abc import Iterator

from octavo.bench.loads import Job

MAX_LEN = 2048


class Gate:
    """Lets everything in, which leaves it to paging and continuous batching."""

    def admit(self, waiting: deque[tuple[int, Job]], num_inside: int) -> Iterator[tuple[int, Job]]:
        while waiting:
            yield waiting.popleft()

    def leave(self, index: int) -> None:
        pass


class StaticBatches(Gate):
    """A batch starts when the last has ended, and all of it runs as long as its longest answer."""

    def __init__(self, size: int) -> None:
        self._size = size

    def admit(self, waiting: deque[tuple[int, Job]], num_inside: int) -> Iterator[tuple[int, Job]]:
        count = 0 if num_inside else min(self._size, len(waiting))
        batch = [waiting.popleft() for _ in range(count)]
        for index, job in batch:
            yield index, Job(job.prompt, max(each.max_tokens for _, each in batch))


class Reservation(Gate):
    """Orca's: a request holds one run of slots, from a buddy allocator, for all of its life."""

    KINDS = ("maximum", "power of two", "true length")

    def __init__(self, kind: str, slots: int) -> None:
        self._kind, self._held = kind, {}
        sizes = [1 << bit for bit in range(slots.bit_length()) if slots >> bit & 1]
        self._free = {(size, slots & -2 * size) for size in sizes}  # (size, start)

    def admit(self, waiting: deque[tuple[int, Job]], num_inside: int) -> Iterator[tuple[int, Job]]:
        while waiting:
            index, job = waiting[0]
            wanted = self._size(job)
            if not (fits := [run for run in self._free if run[0] >= wanted]):
                return
            size, start = min(fits)
            self._free.remove((size, start))
            while size > wanted:
                size //= 2
                self._free.add((size, start + size))
            self._held[index] = size, start
            yield waiting.popleft()

    def leave(self, index: int) -> None:
        size, start = self._held.pop(index)
        while (size, start ^ size) in self._free:
            self._free.remove((size, start ^ size))
            size, start = 2 * size, start & ~size
        self._free.add((size, start))

    def _size(self, job: Job) -> int:
        outputs = (MAX_LEN, _power_of_two(job.max_tokens), job.max_tokens)
        return min(MAX_LEN, _power_of_two(len(job.prompt) + outputs[self.KINDS.index(self._kind)]))


def _power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()
