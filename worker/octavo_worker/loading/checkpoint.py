"""Reads a model's weights from its safetensors files."""

import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from octavo_common import hub
from octavo_common.errors import FatalError, first_line

_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class Checkpoint:
    """A model's safetensors files, downloaded if necessary. Tensors are read on demand."""

    def __init__(self, source: str, revision: str | None = None) -> None:
        folder = hub.fetch(source, revision, [_SINGLE, _INDEX])
        if (folder / _SINGLE).exists():
            names = [_SINGLE]
        elif (folder / _INDEX).exists():
            names = _shard_names(folder / _INDEX)
            hub.fetch(source, revision, names)
        else:
            raise FatalError(f"{source} has no {_SINGLE} or {_INDEX}: Octavo reads safetensors")
        self._files = [folder / name for name in names]
        self._file_stats = _file_stats(self._files)
        self._file_of: dict[str, Path] = {}
        self.dtype = torch.float32  # the matrices' dtype; norms may be stored in a wider one
        for file in self._files:
            with _opened(file) as tensors:
                for name in tensors.keys():  # noqa: SIM118 (not a dict)
                    self._file_of[name] = file
                    header = tensors.get_slice(name)
                    if len(header.get_shape()) == 2:
                        self.dtype = _DTYPES.get(header.get_dtype(), self.dtype)

    def __contains__(self, name: str) -> bool:
        return name in self._file_of

    def tensor(self, name: str, *shape: int, part: tuple[slice, ...] = (slice(None),)) -> Tensor:
        """Reads the slice `part` of a tensor, after checking that the tensor has `shape`."""
        if name not in self:
            raise FatalError(f"the checkpoint has no tensor {name}")
        # Reopen the file for each tensor, so that its mapped pages are freed with the tensor.
        with _opened(self._file_of[name]) as tensors:
            stored = tensors.get_slice(name)
            if (dtype := stored.get_dtype()) not in _DTYPES:
                raise FatalError(f"{name} is {dtype}: quantised weights are not supported")
            if (found := stored.get_shape()) != list(shape):
                raise FatalError(
                    f"{name} has the shape {found}, and config.json implies {list(shape)}"
                )
            tensor: Tensor = stored[part]
        return tensor

    def has_changed(self) -> bool:
        """Whether any file's size or modification time has changed since it was opened."""
        return _file_stats(self._files) != self._file_stats

    def digest(self) -> str:
        """Returns a hash of the files' contents, the same for the Hub's cache and for a folder."""
        return hashlib.sha256("".join(map(_sha256, self._files)).encode()).hexdigest()


def _file_stats(files: list[Path]) -> list[tuple[int, int]]:
    return [(file.stat().st_size, file.stat().st_mtime_ns) for file in files if file.exists()]


def _shard_names(index: Path) -> list[str]:
    try:
        return sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise FatalError(f"{index} is damaged: {first_line(error)}") from error


@contextmanager
def _opened(file: Path) -> Iterator[Any]:
    try:
        with safe_open(file, framework="pt") as tensors:
            yield tensors
    except (SafetensorError, OSError) as error:
        raise FatalError(f"{file} is missing or damaged: {first_line(error)}") from error


def _sha256(file: Path) -> str:
    blob = file.resolve()
    if blob.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", blob.name):
        return blob.name  # the Hub's cache names a file after its hash
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
