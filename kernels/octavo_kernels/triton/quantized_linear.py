"""Quantised weights on a GPU: keeps them packed, and chooses the kernel that multiplies them."""

import torch
import triton
from torch import Tensor
from torch.nn import functional

from octavo_kernels.quantized import QuantizedWeight, bit_planes, columns_of_inputs
from octavo_kernels.triton.kernels import quantized
from octavo_kernels.triton.tiles import product_tile

_INPUT_TILE_8_BIT = 128  # each has its own scale, which a shorter one would not repay
_FEW_ROWS = 16


class QuantizedLinear:
    """A quantised matrix, as a linear layer or an embedding table."""

    def __init__(
        self,
        weight: QuantizedWeight,
        bias: Tensor | None,
        device: torch.device,
        dtype: torch.dtype,
        deterministic: bool,
    ) -> None:
        self._bias = bias
        self._dtype = dtype
        self._deterministic = deterministic
        kind = weight.type
        self._fields = fields = upload(weight, device)
        self._sizes = sizes_of(weight, fields)
        self._outputs = self._sizes.outputs
        self._inputs = self._sizes.inputs
        group_size = self._sizes.group
        self._order = self._columns = None
        if weight.order is not None:
            self._order = weight.order.to(device) + 1  # `__call__` puts a zero before the inputs
            self._columns = columns_of_inputs(weight.order).to(device)

        self._input_dtype = None  # if the 8-bit tensor cores are used
        suits_tiles = group_size == self._inputs or group_size % _INPUT_TILE_8_BIT == 0
        if kind.bits == 8 and kind.quantizes_inputs and fields.zeros is None and suits_tiles:
            if not kind.is_float8:
                self._input_dtype = torch.int8
            elif _has_float8():
                self._input_dtype = torch.float8_e4m3fn

    def __call__(self, x: Tensor) -> Tensor:
        if self._order is not None:
            x = functional.pad(x, (1, 0)).index_select(1, self._order)
        output = x.new_empty((len(x), self._outputs))
        side, warps = product_tile(self._input_dtype or x.dtype)
        tiles = (side, side)
        if len(x) <= _FEW_ROWS and not self._deterministic:
            # Narrow tiles give a decode step more programs. sm_90's FP8 product takes 64 rows.
            tiles = (64 if self._input_dtype == torch.float8_e4m3fn else _FEW_ROWS, 32)
        grid = triton.cdiv(len(x), tiles[0]), triton.cdiv(self._outputs, tiles[1])
        common = self._bias, len(x), self._sizes, *tiles
        if self._input_dtype is None:
            quantized.multiply_dequantized[grid](
                output, x, self._fields, *common, side, num_warps=warps, maxnreg=255
            )
            return output
        codes = torch.empty_like(x, dtype=self._input_dtype)
        shape = len(x), triton.cdiv(self._inputs, _INPUT_TILE_8_BIT)
        scales = x.new_empty(shape, dtype=torch.float32)
        quantized.quantize_inputs[shape](
            codes, scales, x, self._inputs, _INPUT_TILE_8_BIT, num_warps=1
        )
        warps = 8 if tiles == (side, side) else 4  # each sum is held both scaled and not
        weight = self._fields.low_plane.view(self._input_dtype), self._fields.scales
        quantized.multiply_8_bit[grid](
            output,
            codes,
            scales,
            *weight,
            self._inputs,
            *common,
            _INPUT_TILE_8_BIT,
            num_warps=warps,
            maxnreg=255,
        )
        return output

    def lookup(self, ids: Tensor) -> Tensor:
        rows = ids.new_empty((len(ids), self._inputs), dtype=self._dtype)
        tile = 1024
        quantized.lookup[len(ids), triton.cdiv(self._inputs, tile)](
            rows, ids, self._fields, self._sizes, tile
        )
        return rows if self._columns is None else rows.index_select(1, self._columns)


def sizes_of(weight: QuantizedWeight, fields: quantized.Fields) -> quantized.Sizes:
    kind = weight.type
    inputs = weight.shape[1] if weight.order is None else len(weight.order)
    low_width = kind.plane_widths[0]
    group_size = inputs // fields.scales.shape[1]
    return quantized.Sizes(
        len(weight), inputs, low_width, kind.bits - low_width, group_size, kind.sub_group_size
    )


def upload(weight: QuantizedWeight, device: torch.device) -> quantized.Fields:
    def packed(rows: slice) -> quantized.Fields:
        chunk = weight.read(rows)
        low, *high = bit_planes(weight.type, chunk.codes)
        return quantized.Fields(low, high[0] if high else None, *chunk[1:])

    fields = quantized.Fields._make(
        None if row is None else row.new_empty((len(weight), row.shape[1]), device=device)
        for row in packed(slice(0, 1))
    )
    for rows in weight.chunks():
        for field, part in zip(fields, packed(rows), strict=True):
            if field is not None:
                field[rows] = part
    return fields


def _has_float8() -> bool:
    """Whether the tensor cores multiply FP8, as they do from sm_89 on."""
    return bool(
        triton.knobs.runtime.interpret
        or triton.runtime.driver.active.get_current_target().arch >= 89
    )
