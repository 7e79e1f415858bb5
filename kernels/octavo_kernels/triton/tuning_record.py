"""The timings of a card's products, kept in Triton's cache so that only a first start pays."""

import hashlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Annotated

import structlog
import triton
from filelock import FileLock, Timeout
from pydantic import Field, TypeAdapter, ValidationError

log = structlog.get_logger()

# Microseconds, by the product's shape, then the batch's size, and then the candidate.
Timings = dict[str, dict[int, dict[str, Annotated[float, Field(gt=0, allow_inf_nan=False)]]]]
_TIMINGS = TypeAdapter(Timings)


class TuningRecord:
    """One file, for one `identity`: a card, a driver, and builds of Triton and of the kernels."""

    def __init__(self, identity: str) -> None:
        name = hashlib.sha256(identity.encode()).hexdigest()[:16]
        self.file = Path(triton.knobs.cache.dir, "octavo-tuning", f"{name}.json")

    @contextmanager
    def held(self, patience: float) -> Iterator[Timings]:
        """Yields the timings so far, and afterwards saves any that have been added.

        Workers that start together take turns under a lock, so one times the card and the others
        read its figures. A worker that has waited `patience` seconds goes on without the lock.
        """
        with ExitStack() as stack:
            has_turn = self._take_turn(stack, patience)
            timings = self._read()
            before = _TIMINGS.dump_json(timings)
            yield timings
            if has_turn and _TIMINGS.dump_json(timings) != before:
                self._write(timings)

    def _take_turn(self, stack: ExitStack, patience: float) -> bool:
        lock = FileLock(self.file.with_suffix(".lock"))
        try:
            try:
                stack.enter_context(lock.acquire(timeout=0))
            except Timeout:
                log.info("waiting for another worker to tune its kernels")
                stack.enter_context(lock.acquire(timeout=patience))
        except Timeout:
            log.warning("another worker still holds the tuning record, so this one saves no timing")
        except OSError as error:
            self._warn_unsaved(error)
        return lock.is_locked

    def _read(self) -> Timings:
        try:
            return _TIMINGS.validate_json(self.file.read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            return {}
        except (OSError, ValidationError):
            log.warning("the tuning record is damaged, so it is ignored", file=str(self.file))
            return {}

    def _write(self, timings: Timings) -> None:
        """Replaces the file atomically, since a reader may not hold the lock."""
        draft = self.file.with_suffix(".new")
        try:
            draft.write_bytes(_TIMINGS.dump_json(timings, indent=1))
            draft.replace(self.file)
        except OSError as error:
            self._warn_unsaved(error)

    def _warn_unsaved(self, error: OSError) -> None:
        log.warning("the tuning record cannot be saved", file=str(self.file), reason=str(error))
