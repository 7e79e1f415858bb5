"""Finds a request that crashes workers, so that only that request fails.

Each request in a lost worker's steps gets a strike. Its strikes are cleared when it gets past the
point of the crash. With two strikes it is a suspect, and runs alone. With four it fails.
"""

from dataclasses import dataclass

from octavo_scheduler.core.request.state import RequestState

_SUSPECT_STRIKES = 2
_FATAL_STRIKES = 4


@dataclass
class _Record:
    """One request's strikes, and how far the request had come at the last one."""

    process_ids: list[str]  # of each lost worker, if it is known
    num_generated: int
    prefill_end: int | None  # of the chunks in flight, if the request was in a prefill


class Quarantine:
    """The strikes of every request that has any."""

    def __init__(self) -> None:
        self._records: dict[RequestState, _Record] = {}

    def strike(self, request: RequestState, process_id: str) -> bool:
        """Records a lost worker. Returns whether the request must now fail."""
        process_ids = [*self._strikes(request), process_id]
        first = request.sequences[0]
        prefill_end = first.num_computed if first.is_prefilling else None
        self._records[request] = _Record(process_ids, request.num_generated, prefill_end)
        return len(process_ids) == _FATAL_STRIKES

    def withdraw(self, process_id: str) -> None:
        """Takes back the strikes for a worker that has joined again, and so had not crashed."""
        for record in self._records.values():
            record.process_ids = [each for each in record.process_ids if each != process_id]

    def note_chunk(self, request: RequestState, end: int) -> None:
        """Clears the strikes if a prefill has now got past the chunks that were in flight."""
        record = self._records.get(request)
        if record and record.prefill_end is not None and end >= record.prefill_end:
            self.clear(request)

    def is_suspect(self, request: RequestState) -> bool:
        return len(self._strikes(request)) >= _SUSPECT_STRIKES

    def clear(self, request: RequestState) -> None:
        self._records.pop(request, None)

    def _strikes(self, request: RequestState) -> list[str]:
        """A new token clears the strikes. Checking that here spares every token the work."""
        record = self._records.get(request)
        return (
            record.process_ids if record and record.num_generated == request.num_generated else []
        )
