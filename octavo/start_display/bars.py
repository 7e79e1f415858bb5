"""Start-up's progress bars. A bar sums the tasks that share a title, across processes."""

import time
from dataclasses import dataclass, field
from pathlib import Path

from tqdm import tqdm

from octavo_common.progress import Update

_WIDEST = 100  # columns
_FORMAT = "{desc:<29}{percentage:4.0f}% |{bar}| "


@dataclass
class Bar:
    """One title's progress."""

    title: str
    tasks: dict[str, Update] = field(default_factory=dict)
    seconds: float = 0  # for which a task has been running
    running: dict[str, int] = field(default_factory=dict)  # each running task's process
    _updated: float = 0

    def update(self, update: Update, pid: int) -> None:
        self._add_time()
        self.tasks[update.task] = update
        self.running[update.task] = pid
        if update.state != "running":
            del self.running[update.task]
        if update.state == "finished":
            self.tasks[update.task] = update._replace(done=update.total)

    def drop_dead_tasks(self) -> None:
        self.running = {
            task: pid for task, pid in self.running.items() if Path(f"/proc/{pid}").exists()
        }

    @property
    def is_complete(self) -> bool:
        return all(task.state == "finished" for task in self.tasks.values())

    @property
    def is_in_bytes(self) -> bool:
        return any(task.is_in_bytes for task in self.tasks.values())

    def line(self, width: int, is_ascii: bool) -> str:
        self._add_time()
        counts = "{n_fmt}B of {total_fmt}B, " if self.is_in_bytes else ""
        clock = "{elapsed}<{remaining}" if self.running else "{elapsed}"
        total = sum(task.total for task in self.tasks.values())
        line = tqdm.format_meter(
            min(total, sum(task.done for task in self.tasks.values())),
            total,
            self.seconds,
            ncols=min(width, _WIDEST),
            prefix=self.title,
            ascii=is_ascii,
            unit_scale=True,
            bar_format=_FORMAT + counts + clock,
        )
        return str(line)

    def _add_time(self) -> None:
        now = time.monotonic()
        if self.running:
            self.seconds += now - self._updated
        self._updated = now
