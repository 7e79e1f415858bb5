"""Lays out a matrix on the device, as `kernels/unpacking.py` reads it.

Unquantised weights and 8-bit codes stay in rows, where torch's own products can read them too.
Narrower codes are shuffled, so that a shift and a mask give a thread the two adjacent weights that
the tensor cores expect from that thread.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from octavo_kernels.interface.layers import Weight
from octavo_kernels.quantized import QuantizedRows, QuantizedWeight, WeightType, concatenate
from octavo_kernels.triton.kernels import unpacking
from octavo_kernels.triton.kernels.unpacking import Fields, Layout

SPAN = int(unpacking.SPAN)
_FLOAT8_SHORTFALL = 256  # `unpack` gives FP8 codes divided by this


class Matrix(NamedTuple):
    """One matrix, or several of one layout end to end."""

    fields: Fields
    layout: Layout
    num_rows: int
    num_inputs: int  # as stored, with any padding between groups
    input_dtype: torch.dtype  # an 8-bit type, if the 8-bit tensor cores are used
    format: str  # a readable name, which is different for each variant of the kernel

    @property
    def is_unpacked(self) -> bool:
        """Whether the product computes each weight from its code."""
        return bool(self.fields.codes.dtype != self.input_dtype)

    @property
    def num_bytes(self) -> int:
        return sum(field.nbytes for field in self.fields if isinstance(field, Tensor))


def pack(
    weights: Sequence[Weight], like: Tensor, input_dtypes: Sequence[torch.dtype] = ()
) -> Matrix:
    """Stacks weights of one layout, for activations of the device and type of `like`.

    `input_dtypes` lists the 8-bit types that inputs may be rounded to, if the format needs that.
    """
    num_rows = sum(map(len, weights))
    if quantized := [each for each in weights if isinstance(each, QuantizedWeight)]:
        return _Packer(concatenate(quantized), like, input_dtypes).matrix()
    codes = like.new_empty((num_rows, weights[0].shape[1]))
    for target, weight in zip(codes.tensor_split(len(weights)), weights, strict=True):
        target.copy_(torch.as_tensor(weight))
    return Matrix(Fields(codes), Layout(), num_rows, codes.shape[1], like.dtype, _name(like.dtype))


class _Packer:
    """Chooses a quantised matrix's layout, and packs some rows at a time."""

    def __init__(
        self, weight: QuantizedWeight, like: Tensor, input_dtypes: Sequence[torch.dtype]
    ) -> None:
        self._weight = weight
        self._like = like
        self._type = kind = weight.type
        first = weight.read(slice(0, 1))
        self._num_inputs = inputs = first.codes.shape[1]
        finest = first.scales if first.sub_scales is None else first.sub_scales
        self._group_size = inputs // finest.shape[1]
        has_offsets = first.mins is not None
        has_zeros = first.zeros is not None and not has_offsets
        is_symmetric = not (has_zeros or has_offsets)
        self._has_row_scales = kind.bits == 8 and is_symmetric and self._group_size == inputs

        self._input_dtype = torch.float8_e4m3fn if kind.is_float8 else torch.int8
        suits_tensor_cores = self._has_row_scales or (is_symmetric and self._group_size % SPAN == 0)
        self._takes_8_bits = (
            kind.bits == 8
            and kind.quantizes_inputs
            and suits_tensor_cores
            and self._input_dtype in input_dtypes
        )
        groups = SPAN // math.gcd(self._group_size, SPAN)
        if self._takes_8_bits or self._has_row_scales:
            groups = 0
        elif is_symmetric:
            groups = max(groups, 2)  # so that a span's 16-bit scales fill a word
        # The values that `unpack` gives a code of 0, and the middle code.
        self._base = -128 if kind.bits == 8 else 128 if like.dtype == torch.bfloat16 else 1024
        zero = 0 if has_zeros or kind.is_float4 else self._base + 2 ** (kind.bits - 1)
        widths = [0] if kind.bits == 8 else kind.plane_widths
        self._layout = Layout(
            widths[0], sum(widths[1:]), groups, has_zeros, has_offsets, zero, kind.is_float4
        )

    def matrix(self) -> Matrix:
        weight = self._weight
        device = self._like.device
        chunks = [
            self._packed(weight.read(rows).map(lambda field: field.to(device)))
            for rows in weight.chunks(device=device)
        ]
        codes, high_bits, scalings, row_scales = (
            None if parts[0] is None else _joined(parts) for parts in zip(*chunks, strict=True)
        )
        base_bits = None
        if self._layout.low_width:
            base_bits = 0x43004300 if self._like.dtype == torch.bfloat16 else 0x64006400
        input_dtype = self._input_dtype if self._takes_8_bits else self._like.dtype
        if self._takes_8_bits and codes is not None:
            codes = codes.view(input_dtype)
        fields = Fields(codes, high_bits, scalings, row_scales, base_bits)
        return Matrix(
            fields, self._layout, len(weight), self._num_inputs, input_dtype, self._format()
        )

    def _format(self) -> str:
        kind = self._type
        parts = [f"{'fp' if kind.is_float8 or kind.is_float4 else 'int'}{kind.bits}"]
        parts += ["by rows" if self._has_row_scales else f"in groups of {self._group_size}"]
        parts += ["with zero points"] * self._layout.has_zeros
        parts += ["with offsets"] * self._layout.has_offsets
        parts += ["on 8-bit inputs"] * self._takes_8_bits
        return " ".join(parts)

    def _packed(self, rows: QuantizedRows) -> list[Tensor | None]:
        """The first four `Fields`, each with its rows first."""
        kind = self._type
        if kind.bits < 8:
            low, *high = _bit_planes(kind, rows.codes)
        elif kind.is_float8:
            low, *high = [rows.codes]
        else:
            low, *high = [(rows.codes ^ 0x80).view(torch.int8)]
        scales = _times(rows.scales, rows.sub_scales)
        if kind.is_float8 and not self._takes_8_bits:
            scales = scales * _FLOAT8_SHORTFALL
        if self._has_row_scales:
            return [low, None, None, scales.flatten()]
        if kind.is_float4:
            # A group's scale also makes up for the bias that `unpack` leaves. With the row's
            # largest scale taken out, that product cannot overflow.
            shortfall = 2.0 ** (126 if self._like.dtype == torch.bfloat16 else 14)
            largest = scales.amax(dim=1, keepdim=True).clamp(min=torch.finfo(scales.dtype).tiny)
            scalings = self._scalings(rows, scales / largest * shortfall)
            return [low, None, scalings, largest.flatten()]
        return [low, high[0] if high else None, self._scalings(rows, scales), None]

    def _scalings(self, rows: QuantizedRows, scales: Tensor) -> Tensor:
        """int32 [rows, spans, words]. Inputs past the last get zeros."""
        values = [scales]
        if rows.mins is not None:
            # An offset is relative to the middle code. It is then small, and loses little to
            # rounding.
            shift = 2 ** (self._type.bits - 1) - (0 if rows.zeros is None else rows.zeros.float())
            values.append(_times(rows.mins, rows.sub_mins) + shift * scales)
        elif rows.zeros is not None:
            values.append(-(rows.zeros.float() + self._base))
        groups = self._layout.groups or 1
        starts = torch.arange(0, self._num_inputs, SPAN // groups, device=scales.device)
        by_group = torch.stack(values, dim=2)[:, starts // self._group_size]
        padded = functional.pad(by_group, (0, 0, 0, -len(starts) % groups))
        dtype = torch.float32 if self._takes_8_bits else self._like.dtype
        return padded.to(dtype).reshape(len(scales), -1, groups * len(values)).view(torch.int32)


def _bit_planes(kind: WeightType, codes: Tensor) -> list[Tensor]:
    """int32 [rows, spans, words], for each of the `plane_widths`.

    A plane of width `w` has `n = 4 * w` words in a span. Each half of a word has `16 / w` codes:
    code `i` of half `h` of word `j` is that of input `2 * (n * i + j) + h`.
    """
    codes = functional.pad(codes, (0, -codes.shape[1] % SPAN)).to(torch.int16)
    planes = []
    for width in kind.plane_widths:
        count = 16 // width
        bits = (codes & (2**width - 1)).reshape(len(codes), -1, count, SPAN // count)
        shifts = width * torch.arange(count, dtype=torch.int16, device=codes.device)
        planes.append((bits << shifts[:, None]).sum(dim=2, dtype=torch.int16).view(torch.int32))
        codes = codes >> width
    return planes


def _times(field: Tensor, sub_field: Tensor | None) -> Tensor:
    """A K-quant's scale or min for each sub-group, in float32."""
    if sub_field is None:
        return field.float()
    return field.float().repeat_interleave(sub_field.shape[1] // field.shape[1], dim=1) * sub_field


def _joined(chunks: Sequence[Tensor]) -> Tensor:
    """The chunks' rows end to end. With spans, each span's rows lie together."""
    if chunks[0].ndim < 3:
        return torch.cat(list(chunks))
    return torch.cat([chunk.transpose(0, 1) for chunk in chunks], dim=1).contiguous()


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
