"""The interface of the scheduler's saved state, and the default that saves nothing."""

from pathlib import Path
from typing import NamedTuple

from octavo_scheduler.config import SchedulerConfig
from octavo_scheduler.state.files import Copy


class AdapterSource(NamedTuple):
    """An adapter to serve from the start."""

    name: str
    source: str  # its folder or its Hub name
    copy: Copy | None = None  # to read in place of the source


class State:
    """Saves nothing. A subclass's `record_` methods block, and raise OSError if saving fails."""

    path: Path | None = None
    incoming: Path | None = None  # where front ends copy the adapters that they load

    def __init__(self, config: SchedulerConfig, fault: OSError | None = None) -> None:
        """`fault` is why the state folder could not be made. Loading an adapter then fails."""
        self._command_line = config.adapter_sources
        self._fault = fault

    @property
    def drained_workers(self) -> list[str]:
        """The random names of the processes that were told to leave."""
        return []

    def adapters(self) -> list[AdapterSource]:
        return [AdapterSource(*each) for each in self._command_line.items()]

    def settle(self) -> None:
        """Called after a successful start, so that a failed start changes nothing on disk."""

    def record_load(self, name: str, source: str, copy: Copy | None) -> None:
        if self._fault:
            raise self._fault

    def record_unload(self, name: str) -> None:
        if self._fault:
            raise self._fault

    def record_drain(self, process_id: str) -> None:
        pass

    def close(self) -> None:
        pass
