"""Reads tensors, or some of their rows, from open weight files."""

import os
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors import SafetensorError
from torch import Tensor

from octavo_common.errors import FatalError, first_line
from octavo_common.hashed_files import HashedFiles
from octavo_common.tensor_info import TensorInfo
from octavo_worker.loading.formats.stored_weight import StoredWeight

FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
DTYPES = FLOATS | {"I8": torch.int8, "I32": torch.int32, "I64": torch.int64}
ALL = slice(None)
# For a GPU, a tensor is read into pinned memory. torch reuses pinned memory, which saves faulting
# in new pages, but never returns it to the system.
_MOST_PINNED_BYTES = 256 << 20


class TensorFiles:
    """A model's tensors, under transformers' names. There is a subclass for each file format."""

    def __init__(self, infos: dict[str, TensorInfo]) -> None:
        self.infos = infos
        self.used: set[str] = set()  # the tensors that have been asked for
        self.hashed: HashedFiles | None = None  # if set, bytes are read through it where possible
        self._streams = {}
        for file in {info.file for info in infos.values()}:
            with reading(file):
                self._streams[file] = file.open("rb", buffering=0)

    def dtype(self, device: torch.device) -> torch.dtype:
        """The type of most matrices. Norms, and a few matrices, may be stored in another type."""
        counts = Counter(self._matrix_dtypes(device))
        return max(counts, key=counts.__getitem__, default=torch.float32)

    def _matrix_dtypes(self, device: torch.device) -> Iterable[torch.dtype]:
        for name, info in self.infos.items():
            if name.endswith(".weight") and len(info.shape) == 2 and info.type in FLOATS:
                yield FLOATS[info.type]

    def unquantized(self, name: str, shape: tuple[int, ...], rows: slice) -> Tensor:
        """Some rows of a tensor of floats."""
        return self.read(name, shape, FLOATS, rows)

    def quantized(self, module: str, outputs: int, inputs: int) -> StoredWeight | None:
        """A layer's weight, or None if the weight is unquantised."""
        raise NotImplementedError

    def check(self, name: str, shape: tuple[int, ...] | None, types: Collection[str]) -> TensorInfo:
        """Refuses a tensor that is missing, or has another type or shape."""
        if not (info := self.infos.get(name)):
            raise FatalError(f"the checkpoint has no tensor {name}")
        if info.type not in types:
            raise FatalError(
                f"{info.file}: {name} is {info.type}, and the config implies {' or '.join(types)}"
            )
        if shape not in (None, info.shape):
            raise FatalError(
                f"{name} has the shape {list(info.shape)}, "
                f"and the config implies {list(shape or ())}"
            )
        self.used.add(name)
        return info

    def read(
        self, name: str, shape: tuple[int, ...] | None, types: Collection[str], rows: slice = ALL
    ) -> Tensor:
        """Checks a tensor, and reads some of its rows. FP8 and ggml's blocks come as bytes."""
        info = self.check(name, shape, types)
        count, *others = info.shape or (1,)
        own = range(count)[rows]
        row_bytes = info.size // max(count, 1)
        data = self._read_bytes(info, info.start + own.start * row_bytes, len(own) * row_bytes)
        if info.type in DTYPES:
            return data.view(DTYPES[info.type]).view(len(own), *others)
        return data.view(len(own), row_bytes)

    def _read_bytes(self, info: TensorInfo, start: int, size: int) -> Tensor:
        """Avoids mmap: a mapped tensor changes with its file, and crashes if that is truncated."""
        is_pinned = torch.cuda.is_initialized() and size <= _MOST_PINNED_BYTES  # type: ignore[no-untyped-call]
        data = torch.empty(size, dtype=torch.uint8, pin_memory=is_pinned)
        rest = data.numpy()
        with reading(info.file):
            while count := len(rest):
                held = None
                if self.hashed:
                    count, held = self.hashed.take(info.file, start, count)
                if held is None:
                    count = os.preadv(self._streams[info.file].fileno(), [rest[:count].data], start)
                else:
                    rest[:count] = held
                if not count:
                    raise OSError("it is cut short")
                rest = rest[count:]
                start += count
        return data

    def close(self) -> None:
        """Closes the files. While they are open, deleting them would free no disk space."""
        if self.hashed:
            self.hashed.close()
        for stream in self._streams.values():
            stream.close()


@contextmanager
def reading(file: Path) -> Iterator[None]:
    try:
        yield
    except (SafetensorError, OSError, ValueError) as error:
        raise FatalError(f"{file} is missing or damaged: {first_line(error)}") from error
