"""Quantised weights, in the one form that every file format is read into and every back end takes.

A weight is `scale * (code - zero) + min`. The weights of a quantisation group, which is part of a
row, share a scale, a zero point and a min. ggml's K-quants cut a group into sub-groups, and give
each sub-group two small integers that multiply the scale and the min.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

UNIT = 32  # a group is a multiple of this many inputs
_CHUNK_WEIGHTS = 1 << 20  # unpacked at a time
_GPU_CHUNK_WEIGHTS = 1 << 24  # the same on a GPU, where each operation is a launch
_FLOAT4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


@dataclass(frozen=True)
class WeightType:
    """What a code is."""

    bits: int  # 2 to 6, or 8
    is_float8: bool = False  # if set, a code is an E4M3 number, with no zero point
    quantizes_inputs: bool = False  # made for 8-bit inputs, which a GPU then uses
    is_float4: bool = False  # if set, a code is an E2M1 number, with no zero point

    @property
    def plane_widths(self) -> list[int]:
        """Splits a code's bits into parts whose widths divide 8, with the low bits first."""
        low = 1 << (self.bits.bit_length() - 1)
        return [low, self.bits - low] if self.bits > low else [low]


class QuantizedRows(NamedTuple):
    """Some rows of a matrix, with a byte for each code.

    Without `zeros`, the zero point is the middle code, or 0 if there are `mins`.
    """

    codes: Tensor  # uint8 [rows, inputs]
    scales: Tensor  # any float [rows, groups]
    zeros: Tensor | None = None  # uint8 [rows, groups]
    mins: Tensor | None = None  # any float [rows, groups]
    sub_scales: Tensor | None = None  # int8 [rows, sub-groups]
    sub_mins: Tensor | None = None  # int8 [rows, sub-groups]

    def map(self, change: Callable[[Tensor], Tensor]) -> "QuantizedRows":
        return QuantizedRows._make(None if field is None else change(field) for field in self)

    def padded(self, count: int) -> "QuantizedRows":
        """Adds rows of zero weights, to make `count` rows."""
        extra = count - len(self.codes)
        return self.map(lambda field: functional.pad(field, (0, 0, 0, extra))) if extra else self


@dataclass(frozen=True)
class QuantizedWeight:
    """A matrix whose rows are unpacked on demand, so that it is never unpacked whole."""

    type: WeightType
    shape: tuple[int, int]  # outputs, inputs
    read: Callable[[slice], QuantizedRows]
    # int32: the input that each column of codes belongs to, or -1 for padding. None if in order.
    order: Tensor | None = None

    def __len__(self) -> int:
        return self.shape[0]

    def chunks(self, multiple: int = 1, device: torch.device | None = None) -> Iterator[slice]:
        """Ranges of rows small enough to unpack. Each starts at a multiple of `multiple`."""
        weights = _GPU_CHUNK_WEIGHTS if device and device.type != "cpu" else _CHUNK_WEIGHTS
        step = max(1, weights // self.shape[1] // multiple) * multiple
        return (slice(start, min(start + step, len(self))) for start in range(0, len(self), step))

    def layout(self) -> tuple[object, ...]:
        """A value that is equal for weights whose rows can be in one matrix."""
        fields = [
            None if each is None else (each.dtype, each.shape) for each in self.read(slice(0, 1))
        ]
        return self.type, fields, None if self.order is None else self.order.tolist()

    def __getitem__(self, rows: slice) -> "QuantizedWeight":
        """Some rows, which are read now and kept in memory."""
        return self._holding(self.read(slice(*rows.indices(len(self))[:2])))

    def to(self, device: torch.device) -> "QuantizedWeight":
        """The matrix on a device, with a byte for each code. It no longer reads its file."""
        chunks = [self.read(rows).map(lambda f: f.to(device)) for rows in self.chunks(1, device)]
        return self._holding(_joined(chunks))

    def _holding(self, held: QuantizedRows) -> "QuantizedWeight":
        shape = len(held.codes), self.shape[1]
        return replace(self, shape=shape, read=lambda rows: held.map(lambda field: field[rows]))

    def dequantize(self) -> Tensor:
        """The whole matrix, in float32."""
        chunks = self.chunks(device=self.read(slice(0, 1)).codes.device)
        stored = torch.cat([_dequantize(self.type, self.read(rows)) for rows in chunks])
        return stored if self.order is None else stored[:, columns_of_inputs(self.order)]


def columns_of_inputs(order: Tensor) -> Tensor:
    """The inverse of a `QuantizedWeight.order`."""
    return order.argsort()[int((order < 0).sum()) :]


def _dequantize(kind: WeightType, rows: QuantizedRows) -> Tensor:
    def spread(field: Tensor | None, default: float) -> Tensor | float:
        if field is None:
            return default
        return field.float().repeat_interleave(rows.codes.shape[1] // field.shape[1], dim=1)

    scales = spread(rows.scales, 1) * spread(rows.sub_scales, 1)
    if kind.is_float8:
        return rows.codes.view(torch.float8_e4m3fn).float() * scales
    if kind.is_float4:
        return _FLOAT4.to(rows.codes.device)[rows.codes.int()] * scales
    zeros = spread(rows.zeros, 2 ** (kind.bits - 1) if rows.mins is None else 0)
    return (rows.codes.float() - zeros) * scales + spread(rows.mins, 0) * spread(rows.sub_mins, 1)


def concatenate(weights: Sequence[QuantizedWeight]) -> QuantizedWeight:
    """Stacks the rows of weights that have one layout."""
    starts = [0, *accumulate(map(len, weights))]

    def read(rows: slice) -> QuantizedRows:
        parts = [
            weight.read(slice(max(rows.start - start, 0), min(rows.stop - start, len(weight))))
            for weight, start in zip(weights, starts, strict=False)
            if start < rows.stop and rows.start < start + len(weight)
        ]
        return _joined(parts)

    return replace(weights[0], shape=(starts[-1], weights[0].shape[1]), read=read)


def _joined(parts: Sequence[QuantizedRows]) -> QuantizedRows:
    return QuantizedRows._make(
        None if fields[0] is None else torch.cat(fields) for fields in zip(*parts, strict=True)
    )


def bit_planes(kind: WeightType, codes: Tensor) -> list[Tensor]:
    """Packs codes as the C++ kernels read them, with a tensor for each of the `plane_widths`.

    8-bit integers become signed bytes. Narrower codes go into int32 words. A word of a plane of
    width `w` holds `32 / w` consecutive codes, and code `i` is at bit `i % 4 * 8 + i // 4 * w`. So
    a shift and a mask give four consecutive codes, with a byte for each.
    """
    if kind.bits == 8:
        return [codes if kind.is_float8 else (codes ^ 0x80).view(torch.int8)]
    planes = []
    for width in kind.plane_widths:
        # Flat, because a lone row of a transposed matrix is contiguous whatever its stride.
        quads = (codes & (2**width - 1)).flatten().view(torch.int32).view(len(codes), -1)
        words = quads[:, :: 8 // width].clone()
        for index in range(1, 8 // width):
            words |= quads[:, index :: 8 // width] << (index * width)
        planes.append(words)
        codes = codes >> width
    return planes
