"""The baselines, as admission policies in front of the real scheduling core."""

from collections import deque
from collections.abc import Iterator

from octavo.bench.loads import Job

MAX_LEN = 2048


class AdmissionPolicy:
    """Says which jobs may start. This base class admits them all, as Octavo does."""

    def admit(
        self, waiting: deque[tuple[int, Job]], num_admitted: int
    ) -> Iterator[tuple[int, Job]]:
        """Pops and yields the (index, job) pairs that may start. `num_admitted` are unfinished."""
        while waiting:
            yield waiting.popleft()

    def leave(self, index: int) -> None:
        """Releases whatever a finished job had reserved."""


class StaticBatches(AdmissionPolicy):
    """Static batching: one batch at a time, and every job runs as long as the batch's longest."""

    def __init__(self, size: int) -> None:
        self._size = size

    def admit(
        self, waiting: deque[tuple[int, Job]], num_admitted: int
    ) -> Iterator[tuple[int, Job]]:
        count = 0 if num_admitted else min(self._size, len(waiting))
        batch = [waiting.popleft() for _ in range(count)]
        for index, job in batch:
            yield index, Job(job.prompt, max(each.max_tokens for _, each in batch))


class Reservation(AdmissionPolicy):
    """Orca's policy: a request reserves contiguous KV slots for its whole life.

    The slots come from a buddy allocator. `kind` says how much is reserved for the output.
    """

    KINDS = ("maximum", "power of two", "true length")

    def __init__(self, kind: str, slots: int) -> None:
        self._kind = kind
        self._held = {}  # job index: (size, start)
        # The free list starts with one chunk for each set bit of `slots`.
        sizes = [1 << bit for bit in range(slots.bit_length()) if slots >> bit & 1]
        self._free = {(size, slots & -2 * size) for size in sizes}  # (size, start)

    def admit(
        self, waiting: deque[tuple[int, Job]], num_admitted: int
    ) -> Iterator[tuple[int, Job]]:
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
        """Frees the job's chunk, merging it with its buddy for as long as that is free too."""
        size, start = self._held.pop(index)
        while (size, start ^ size) in self._free:
            self._free.remove((size, start ^ size))
            start &= ~size
            size *= 2
        self._free.add((size, start))

    def _size(self, job: Job) -> int:
        """Returns how many slots to reserve for a job."""
        outputs = (MAX_LEN, _power_of_two(job.max_tokens), job.max_tokens)
        return min(MAX_LEN, _power_of_two(len(job.prompt) + outputs[self.KINDS.index(self._kind)]))


def _power_of_two(count: int) -> int:
    """Rounds up to a power of two."""
    return 1 << (count - 1).bit_length()
