"""Reads a model's weights from its safetensors files."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from octavo_common import hub, weights
from octavo_common.errors import FatalError, first_line

_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class Checkpoint:
    """A model's safetensors files, downloaded if necessary. Tensors are read on demand.

    The tensors and the digest are of one version of the files, unless `has_changed` afterwards.
    """

    def __init__(self, source: str, revision: str | None = None) -> None:
        folder = self._folder = hub.fetch(source, revision, [weights.SINGLE, weights.INDEX])
        if not (names := weights.file_names(folder)):
            raise FatalError(
                f"{source} has no {weights.SINGLE} or {weights.INDEX}: Octavo reads safetensors"
            )
        if names != [weights.SINGLE]:
            hub.fetch(source, revision, names)
        self._files = [folder / name for name in names]
        self.stamp = weights.stamp(self._files)
        self._file_of: dict[str, Path] = {}
        self._open_files: dict[Path, Any] = {}
        counts = Counter[torch.dtype]()
        for file in self._files:
            with _reading(file):
                # Not mapped: a mapped tensor changes with its file, and crashes if that is cut.
                tensors: Any = safe_open(file, "pt", backend="pread")
                self._open_files[file] = tensors
                for name in tensors.keys():  # noqa: SIM118 (not a dict)
                    self._file_of[name] = file
                    header = tensors.get_slice(name)
                    if len(header.get_shape()) == 2 and header.get_dtype() in _DTYPES:
                        counts[_DTYPES[header.get_dtype()]] += 1
        # That of most matrices. Norms, and a few matrices, may be stored in another.
        self.dtype = max(counts, key=counts.__getitem__, default=torch.float32)

    def __contains__(self, name: str) -> bool:
        return name in self._file_of

    def tensor(self, name: str, *shape: int, part: tuple[slice, ...] = (slice(None),)) -> Tensor:
        """Reads the slice `part` of a tensor, after checking that the tensor has `shape`."""
        if name not in self:
            raise FatalError(f"the checkpoint has no tensor {name}")
        with _reading(file := self._file_of[name]):
            tensors = self._open_files[file]
            stored = tensors.get_slice(name)
            if (dtype := stored.get_dtype()) not in _DTYPES:
                raise FatalError(f"{name} is {dtype}: quantised weights are not supported")
            if (found := stored.get_shape()) != list(shape):
                raise FatalError(
                    f"{name} has the shape {found}, and config.json implies {list(shape)}"
                )
            whole: Tensor = tensors.get_tensor(name)
        # A view of a part would keep the whole in memory.
        return whole if whole[part].shape == whole.shape else whole[part].clone()

    def close(self) -> None:
        """Lets go of the files, whose space would otherwise stay in use if they were deleted."""
        self._open_files.clear()

    def has_changed(self) -> bool:
        """Whether any file has been written or replaced since the checkpoint was opened."""
        return weights.stamp(self._files) != self.stamp

    def has_successor(self) -> bool:
        """Whether its folder now has other weights, which could be loaded."""
        try:
            files = [self._folder / name for name in weights.file_names(self._folder)]
        except FatalError:
            return False
        return bool(files) and weights.stamp(files) != self.stamp and weights.are_whole(files)

    def digest(self) -> str:
        try:
            return weights.digest(map(weights.sha256, self._files))
        except OSError as error:
            raise FatalError(f"cannot read {error.filename}: {error.strerror}") from error


@contextmanager
def _reading(file: Path) -> Iterator[None]:
    try:
        yield
    except (SafetensorError, OSError) as error:
        raise FatalError(f"{file} is missing or damaged: {first_line(error)}") from error
