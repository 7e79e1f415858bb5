"""Copies and writes that outlast a power cut, and the digest of an adapter's copy."""

import hashlib
import os
import shutil
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple


class Copy(NamedTuple):
    """An adapter's files, in the state folder."""

    folder: Path
    digest: str


def copy(origin: Path, names: Collection[str], target: Path) -> Copy:
    """Copies the named files into a new folder. Missing files are skipped."""
    for name in names:
        if (origin / name).exists():
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(origin / name, target / name)
    for each in (*target.rglob("*"), target):
        sync(each)
    return Copy(target, digest(target, names))


def digest(folder: Path, names: Collection[str]) -> str:
    """The SHA-256 of what `sha256sum` prints for the named files that exist, sorted by name."""
    lines = []
    for name in sorted(each for each in names if (folder / each).exists()):
        with (folder / name).open("rb") as stream:
            lines.append(f"{hashlib.file_digest(stream, 'sha256').hexdigest()}  {name}\n")
    return hashlib.sha256("".join(lines).encode()).hexdigest()


def replace(file: Path, data: bytes) -> None:
    """Writes atomically: a reader finds either all of the old content or all of the new."""
    draft = file.with_name(f".{file.name}.new")
    try:
        draft.write_bytes(data)
        sync(draft)
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)
    with suppress(OSError):  # the new content is in place, so this is no longer a failure
        sync(file.parent)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
