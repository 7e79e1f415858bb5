"""A model's weight files: which they are, whether they have changed, and their digest."""

import hashlib
import json
import re
from collections.abc import Container, Iterable, Sequence
from pathlib import Path

from safetensors import SafetensorError, safe_open

from octavo_common import gguf_header
from octavo_common.errors import FatalError, first_line

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"

Stamp = tuple[tuple[int, ...], ...]


def file_names(folder: Path, elsewhere: Container[str] = ()) -> list[str]:
    """The single file, or else the index's shards. `elsewhere` has files not yet downloaded."""
    if SINGLE in elsewhere or (folder / SINGLE).exists():
        return [SINGLE]
    if not (index := folder / INDEX).exists():
        return []
    try:
        return sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise FatalError(f"{index} is damaged: {first_line(error)}") from error


def stamp(files: Iterable[Path]) -> Stamp:
    """A value that changes when any of the files is written, replaced or removed.

    It has the change time, because a copy can keep a file's size and modification time.
    """
    stamps: list[tuple[int, ...]] = []
    for file in files:
        try:
            status = file.stat()
            stamps.append((status.st_ino, status.st_size, status.st_ctime_ns))
        except OSError:
            stamps.append(())
    return tuple(stamps)


def are_whole(files: Sequence[Path]) -> bool:
    """Whether all can be opened. A copy may be under way, and git may leave pointers instead."""
    try:
        if files and gguf_header.is_gguf(files[0]):
            gguf_header.read(files)
        else:
            for file in files:
                safe_open(file, "numpy", backend="pread")
    except (FatalError, SafetensorError, OSError):
        return False
    return True


def sha256(file: Path) -> str:
    blob = file.resolve()
    if blob.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", blob.name):
        return blob.name  # the Hub's cache names a file after its hash
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def digest(hashes: Iterable[str]) -> str:
    """Joins the files' SHA-256 hashes. It is the same for the Hub, its cache and a folder."""
    return hashlib.sha256("".join(hashes).encode()).hexdigest()
