"""A model's weight files: which they are, whether they have changed, and their digest."""

import hashlib
import json
import os
import pickle
import re
import zipfile
from collections.abc import Container, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from octavo_common import gguf_header
from octavo_common.errors import FatalError, first_line
from octavo_common.tensor_info import TensorInfo

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"

Stamp = tuple[tuple[int, ...], ...]


def listings(config: Mapping[str, Any]) -> list[str]:
    """The possible names of a model's single weight file or index, the preferred one first."""
    if not (named := config.get("transformers_weights")):
        return [SINGLE, INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json"]
    if not isinstance(named, str) or named.startswith("/") or ".." in Path(named).parts:
        raise FatalError(f"transformers_weights must name a file in the model's folder: {named}")
    return [named]


def file_names(
    folder: Path, config: Mapping[str, Any], elsewhere: Container[str] = ()
) -> list[str]:
    """The single file, or else the index's shards. `elsewhere` has files not yet downloaded."""
    return sorted(set(weight_map(folder, config, elsewhere).values()))


def weight_map(
    folder: Path, config: Mapping[str, Any], elsewhere: Container[str] = ()
) -> dict[str, str]:
    """The file that the index names for each tensor. A single file is under the name ""."""
    found = (name for name in listings(config) if name in elsewhere or (folder / name).exists())
    if not (name := next(found, None)):
        return {}
    if not name.endswith(".json"):
        return {"": name}
    try:
        listed = json.loads((folder / name).read_bytes())["weight_map"]
        return {tensor: os.fspath(file) for tensor, file in listed.items()}
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise FatalError(f"{folder / name} is damaged: {first_line(error)}") from error


def safetensors_header(file: Path) -> list[TensorInfo]:
    """Parses the header, since the library gives numpy neither bfloat16 nor a few rows."""
    with file.open("rb") as stream:
        safe_open(file, "numpy", backend="pread")
        entries = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
        data = stream.tell()
    entries.pop("__metadata__", None)
    infos = []
    for name, entry in entries.items():
        start, end = entry["data_offsets"]
        shape = tuple(entry["shape"])
        infos.append(TensorInfo(name, file, entry["dtype"], shape, data + start, end - start))
    return infos


def is_pickle(file: Path) -> bool:
    return file.suffix == ".bin"


def stamp(files: Iterable[Path]) -> Stamp:
    """A value that changes when any of the files is written, replaced or removed.

    It includes the inode's change time, because a copy can keep a file's size and modification
    time.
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
    """Whether all the files are complete.

    A copy may be under way, or git may have left pointers.
    """
    try:
        if files and gguf_header.is_gguf(files[0]):
            gguf_header.read(files)
        elif files and is_pickle(files[0]):
            return all(map(_is_whole_pickle, files))
        else:
            for file in files:
                safe_open(file, "numpy", backend="pread")
    except (FatalError, SafetensorError, OSError):
        return False
    return True


def _is_whole_pickle(file: Path) -> bool:
    """torch's older format, a bare pickle, has nothing at its end to check."""
    with file.open("rb") as stream:
        return stream.read(1) == pickle.PROTO or zipfile.is_zipfile(stream)


def known_sha256(file: Path) -> str | None:
    """The Hub's cache links to a blob that is named after its hash. The blob may be a link too."""
    blob = file
    while blob.is_symlink() and blob.exists():
        blob = blob.parent / blob.readlink()
        if blob.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", blob.name):
            return blob.name
    return None


def digest(hashes: Iterable[str]) -> str:
    """Joins the files' SHA-256 hashes. The Hub, its cache and a folder all give the same digest."""
    return hashlib.sha256("".join(hashes).encode()).hexdigest()
