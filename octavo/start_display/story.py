"""Turns start-up's events and updates into permanent lines, and one status line that changes."""

import time
from collections.abc import Iterator, Mapping
from typing import Any

from tqdm import tqdm

from octavo.start_display.bars import Bar
from octavo_common.progress import Update

_KERNELS = "Tuning and compiling kernels"
# What a process does after each of these events of its log.
_ACTIVITIES = {
    "chat template read": "Starting",
    "waiting for the scheduler": "Waiting for the scheduler",
    "model loaded": "Preparing the kernels",
    "waiting for another worker to tune its kernels": "Waiting for another worker's tuning",
    "checking the kernels": "Compiling and checking kernels",
    "kernels checked": "Sizing the KV cache",
    "capturing the graphs": "Capturing graphs",
    "KV cache made": "Warming up",
}
_NOTES = {
    "each --api-key is a team": "Teams, in the order of their keys: {teams}",
    "back end chosen": "Back end: {backend} ({numerics})",
    "KV cache made": "KV cache: {kv_cache_mib:,} MiB, in {num_blocks:,} blocks",
    "context length fitted to the KV cache": "Context length: {max_model_len:,} tokens, "
    "cut to fit the KV cache",
}


class Story:
    """What has happened so far. Each line is shown once, however many workers report it."""

    def __init__(self, is_ascii: bool) -> None:
        self._is_ascii = is_ascii
        self._began = time.monotonic()
        self._activity = "Starting"
        self._bars: dict[str, Bar] = {}  # by title, until they become lines
        self._told: set[str] = set()  # events, and the titles of bars

    def hear(self, record: Mapping[str, Any], width: int) -> Iterator[str]:
        """Yields the lines that the record gives."""
        event = record.get("event", "")
        self._activity = _ACTIVITIES.get(event, self._activity)
        if update := _update_in(record):
            if update.title not in self._bars:
                yield from self.ended_bars(width)
            bar = self._bars.setdefault(update.title, Bar(update.title))
            bar.update(update, record["sender"])
        if event in _NOTES and event not in self._told:
            self._told.add(event)
            yield from self.ended_bars(width)
            yield _NOTES[event].format_map(record)

    def ended_bars(self, width: int) -> Iterator[str]:
        """Makes finished bars permanent once something else begins. So model files share a bar."""
        for bar in [each for each in self._bars.values() if not each.running]:
            del self._bars[bar.title]
            if bar.is_complete and (bar.is_in_bytes or bar.title not in self._told):
                self._told.add(bar.title)
                yield bar.line(width, self._is_ascii)

    def status(self, width: int) -> str:
        """The oldest running bar, or else the last activity with the start's time so far."""
        for bar in self._bars.values():
            bar.drop_dead_tasks()
            if bar.running:
                return bar.line(width, self._is_ascii)
        clock = tqdm.format_interval(time.monotonic() - self._began)
        return f"{self._activity}... {clock}"[:width]


def _update_in(record: Mapping[str, Any]) -> Update | None:
    """The record's progress. Tuning has only log events, as kernels cannot import `progress`."""
    task = f"{record['sender']} kernels"
    match record:
        case {"update": fields}:
            return Update(*fields)
        case {"event": "tuning a product", "progress": str(count)}:
            number, total = map(int, count.split(" of "))
            return Update(task, _KERNELS, number - 1, total)
        case {"event": "kernels tuned", "shapes": total, "from_record": known} if known < total:
            return Update(task, _KERNELS, total - known, total - known, state="finished")
    return None
