"""Reads the metadata and the list of tensors at the start of a GGUF file.

The `gguf` package's own reader makes arrays for each string, which takes hundreds of megabytes for
a large vocabulary. That reader also maps the file, and so crashes if the file is truncated.
"""

import math
import os
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType

from octavo_common.errors import FatalError
from octavo_common.integers import cdiv
from octavo_common.tensor_info import TensorInfo

FLOAT_TYPES = ("F32", "F16", "BF16")
TYPES = (
    *FLOAT_TYPES,
    "Q8_0",
    "Q4_0",
    "Q4_1",
    "Q5_0",
    "Q5_1",
    *(f"Q{n}_K" for n in range(2, 7)),
    "MXFP4",
)
_MAX_HEADER_BYTES = 128 << 20  # ten times the header for a vocabulary of 260,000 tokens
_SCALARS: dict[int, str] = {
    GGUFValueType.UINT8: "B",
    GGUFValueType.INT8: "b",
    GGUFValueType.UINT16: "H",
    GGUFValueType.INT16: "h",
    GGUFValueType.UINT32: "I",
    GGUFValueType.INT32: "i",
    GGUFValueType.UINT64: "Q",
    GGUFValueType.INT64: "q",
    GGUFValueType.FLOAT32: "f",
    GGUFValueType.FLOAT64: "d",
    GGUFValueType.BOOL: "?",
}


class Header(NamedTuple):
    """What a model's GGUF files hold."""

    metadata: dict[str, Any]
    tensors: dict[str, TensorInfo]


def is_gguf(source: str | Path) -> bool:
    return Path(source).suffix.lower() == ".gguf" and not Path(source).is_dir()


def read(files: Sequence[Path]) -> Header:
    """Reads one model's files. Raises FatalError if one is damaged, or has an unsupported type."""
    headers = []
    for file in files:
        try:
            with file.open("rb") as stream:
                headers.append(_Reader(file, stream).header())
        except OSError as error:
            raise FatalError(f"cannot read {file}: {error.strerror}") from error
    metadata = headers[0].metadata
    if (count := metadata.get("split.count") or 1) != len(files):
        raise FatalError(
            f"{files[0]} is one of {count!r} parts: keep their names, and give the first, "
            "which ends in -00001-of-NNNNN.gguf"
        )
    return Header(metadata, {name: info for each in headers for name, info in each.tensors.items()})


class _Reader:
    """Parses one file's header, and checks each length before it reads."""

    def __init__(self, file: Path, stream: BinaryIO) -> None:
        self._file = file
        self._stream = stream
        self._size = os.fstat(stream.fileno()).st_size
        self._left = min(self._size, _MAX_HEADER_BYTES)

    def header(self) -> Header:
        if self._size < 4 or self._bytes(4) != b"GGUF":
            raise FatalError(f"{self._file} is not a GGUF file: was it downloaded whole?")
        version, num_tensors, num_keys = self._unpack("IQQ")
        if version not in (2, 3):
            kind = f"of version {version}" if version & 0xFFFF else "big-endian"
            raise FatalError(f"{self._file} is {kind}: Octavo reads little-endian GGUF 2 and 3")
        metadata = {self._string(): self._value(*self._unpack("I")) for _ in range(num_keys)}
        entries: list[Any] = [
            (self._string(), self._unpack(f"{self._unpack('I')[0]}Q"), *self._unpack("IQ"))
            for _ in range(num_tensors)
        ]
        alignment = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
        if not isinstance(alignment, int) or alignment < 1:
            raise self._damaged("its alignment is not a positive number")
        data = cdiv(self._stream.tell(), alignment) * alignment
        tensors = {
            name: self._tensor(name, shape[::-1], kind, data + offset)
            for name, shape, kind, offset in entries
        }
        end = data
        for name, info in sorted(tensors.items(), key=lambda item: item[1].start):
            if info.start < end or info.start % alignment:
                raise self._damaged(f"{name!r} starts in the wrong place")
            end = info.start + info.size
        if tensors and end > self._size:
            raise self._damaged(f"it has {self._size:,} bytes, and its tensors need {end:,}")
        return Header(metadata, tensors)

    def _tensor(self, name: str, shape: tuple[int, ...], number: int, start: int) -> TensorInfo:
        kind = next((each for each in GGMLQuantizationType if each == number), None)
        if kind is None or kind.name not in TYPES:
            raise FatalError(
                f"{self._file} has {name!r} in the type {number if kind is None else kind.name}, "
                f"which is not supported; these are: {', '.join(TYPES)}"
            )
        block_weights, block_bytes = GGML_QUANT_SIZES[kind]
        if not shape or 0 in shape or shape[-1] % block_weights:
            raise self._damaged(f"{name!r} is not a whole number of {kind.name} blocks")
        size = math.prod(shape) // block_weights * block_bytes
        return TensorInfo(name, self._file, kind.name, shape, start, size)

    def _value(self, kind: int) -> Any:
        if kind != GGUFValueType.ARRAY:
            return self._values(kind, 1)[0]
        return self._values(*self._unpack("IQ"))

    def _values(self, kind: int, count: int) -> list[Any]:
        if count > self._left:
            raise self._cut_short()
        if kind == GGUFValueType.STRING:
            return [self._string() for _ in range(count)]
        if kind not in _SCALARS:
            raise self._damaged(f"its metadata has a value of the type {kind}")
        return list(self._unpack(f"{count}{_SCALARS[kind]}"))

    def _string(self) -> str:
        return self._bytes(*self._unpack("Q")).decode(errors="replace")

    def _unpack(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{layout}", self._bytes(struct.calcsize(f"<{layout}")))

    def _bytes(self, count: int) -> bytes:
        if count > self._left or len(data := self._stream.read(count)) < count:
            raise self._cut_short()
        self._left -= count
        return data

    def _cut_short(self) -> FatalError:
        return self._damaged("its header is cut short, or has a wrong length in it")

    def _damaged(self, reason: str) -> FatalError:
        return FatalError(f"{self._file} is damaged: {reason}")
