"""The state folder of one server: its lock, its record, and its copies of adapters."""

import fcntl
import hashlib
import os
import re
import shutil
from collections.abc import Container
from dataclasses import replace
from pathlib import Path

import structlog

from octavo_common import user_secret
from octavo_common.errors import FatalError
from octavo_scheduler.config import SchedulerConfig
from octavo_scheduler.state import files, record
from octavo_scheduler.state.base import AdapterSource, State
from octavo_scheduler.state.files import Copy
from octavo_scheduler.state.record import AdapterChange, ModelRecord, Record

log = structlog.get_logger()

_MAX_DRAINED = 256


def open_state(config: SchedulerConfig) -> State:
    """Raises FatalError, except if the default folder is unwritable and holds no record yet."""
    port = config.grpc_port or config.http_port  # on port 0, a restart cannot find its state
    if not config.state_dir and (config.private or not port):
        return State(config)
    path = config.state_dir or _default_path(config.model, port)
    try:
        return StateFolder(config, path.absolute())
    except OSError as error:
        if config.state_dir or os.path.lexists(path / "state.json"):
            raise FatalError(f"cannot write in {path} (--state-dir): {error.strerror}") from error
        return State(config, error)


class StateFolder(State):
    """Records each change before the change takes effect."""

    path: Path
    incoming: Path

    def __init__(self, config: SchedulerConfig, path: Path) -> None:
        super().__init__(config)
        self.path, self.incoming, self._copies = path, path / "incoming", path / "adapters"
        self._model = _source_of(config.model)
        for folder in (path, self.incoming, self._copies):
            folder.mkdir(0o700, parents=True, exist_ok=True)
        self._lock = (path / "lock").open("a")
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FatalError(f"another server is using {path}: set another --state-dir") from None
        self._record = record.read(path / "state.json")
        self._changes = self._changes_that_stand()
        _remove_copies(self.incoming, kept=())

    @property
    def drained_workers(self) -> list[str]:
        return self._record.drained_workers

    def adapters(self) -> list[AdapterSource]:
        """The adapters of `--lora-modules`, with the recorded loads and unloads applied."""
        return [each for each in super().adapters() if each.name not in self._changes] + [
            AdapterSource(name, each.source or "", Copy(self._copies / each.files, each.files))
            for name, each in self._changes.items()
            if each.files
        ]

    def settle(self) -> None:
        """Forgets the changes that the command line has overruled."""
        if self._changes != self._recorded_changes():
            self._save_changes(self._changes)

    def record_load(self, name: str, source: str, copy: Copy | None) -> None:
        """Records a load, and moves `copy` out of `incoming`."""
        assert copy
        target = self._copies / copy.digest
        names = [str(each.relative_to(target)) for each in target.rglob("*") if each.is_file()]
        if files.digest(target, names) != copy.digest:  # it is new, or has been damaged
            shutil.rmtree(target, ignore_errors=True)
            copy.folder.rename(target)
            files.sync(self._copies)
        change = AdapterChange(source, copy.digest, self._command_line.get(name))
        self._save_changes(self._changes | {name: change})

    def record_unload(self, name: str) -> None:
        changes = {other: each for other, each in self._changes.items() if other != name}
        if name in self._command_line:
            changes[name] = AdapterChange(None, None, self._command_line[name])
        self._save_changes(changes)

    def record_drain(self, process_id: str) -> None:
        drained = [*self.drained_workers, process_id][-_MAX_DRAINED:]
        self._save(replace(self._record, drained_workers=drained))

    def close(self) -> None:
        self._lock.close()

    def _recorded_changes(self) -> dict[str, AdapterChange]:
        return self._record.models.get(self._model, ModelRecord({})).adapters

    def _changes_that_stand(self) -> dict[str, AdapterChange]:
        """A change stands as long as `--lora-modules` gives its name the same path as back then."""
        for model, other in self._record.models.items():
            names = [name for name, change in other.adapters.items() if change.files]
            if model != self._model and names:
                log.warning("another model's adapters are not served", model=model, adapters=names)
        standing = {}
        for name, change in self._recorded_changes().items():
            stated = self._command_line.get(name)
            if _as_one_spelling(change.command_line) == _as_one_spelling(stated):
                standing[name] = change
            else:
                log.warning(
                    "--lora-modules has changed, and wins over the record",
                    name=name,
                    recorded=change.source or "(unloaded)",
                    now=stated or "(not served)",
                )
        return standing

    def _save_changes(self, changes: dict[str, AdapterChange]) -> None:
        models = self._record.models | {self._model: ModelRecord(changes)}
        try:
            self._save(replace(self._record, models=models))
            self._changes = changes
        finally:
            recorded = (c for each in self._record.models.values() for c in each.adapters.values())
            _remove_copies(self._copies, kept={change.files for change in recorded})

    def _save(self, new: Record) -> None:
        files.replace(self.path / "state.json", new.to_json())
        self._record = new


def _default_path(model: str, port: int) -> Path:
    source = _source_of(model)
    name = re.sub(r"[^\w.-]", "_", Path(source).name, flags=re.ASCII)[:64]
    digest = hashlib.sha256(source.encode()).hexdigest()[:8]
    return user_secret.state_folder() / f"{name}-{digest}-{port}"


def _source_of(model: str) -> str:
    """A Hub name, or an absolute path. Symlinks are kept, so that one may point at new weights."""
    return str(_as_one_spelling(model)) if os.path.lexists(model) else model


def _as_one_spelling(path: str | None) -> str | None:
    """Normalises a path, so that `./a` equals `a/`. The files need not exist."""
    return path and os.path.normpath(Path(path).absolute())


def _remove_copies(parent: Path, kept: Container[str | None]) -> None:
    """Removes only what has a name like ours, since the folder may hold a user's files too."""
    for folder in parent.iterdir():
        if re.fullmatch("[0-9a-f]{64}", folder.name) and folder.name not in kept:
            shutil.rmtree(folder, ignore_errors=True)
