"""ggml's quantised types: the fields of each type's block, and how to unpack them."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from octavo_kernels.quantized import QuantizedRows, WeightType
from octavo_worker.loading.formats import mxfp4


class GgmlType(NamedTuple):
    """One of ggml's types. Each of its blocks is one quantisation group."""

    type: WeightType
    field_bytes: list[int]
    unpack: Callable[..., QuantizedRows]  # takes each field, as bytes: [blocks, field's size]

    def rows(self, data: Tensor) -> QuantizedRows:
        """Unpacks whole rows of blocks."""
        fields = torch.split(data.view(-1, sum(self.field_bytes)), self.field_bytes, dim=1)
        return self.unpack(*fields).map(lambda field: field.reshape(len(data), -1))


def _bits(data: Tensor, width: int, run: int) -> Tensor:
    """Unpacks runs of bytes: first each byte's lowest `width` bits, then the next, and so on."""
    runs = data.reshape(len(data), -1, run)
    return torch.cat(
        [(runs >> shift) & (2**width - 1) for shift in range(0, 8, width)], dim=2
    ).flatten(1)


def _half(data: Tensor) -> Tensor:
    return data.clone(memory_format=torch.contiguous_format).view(torch.float16)


def _q8_0(scale: Tensor, codes: Tensor) -> QuantizedRows:
    return QuantizedRows(codes ^ 0x80, _half(scale))


def _q4_0(scale: Tensor, codes: Tensor) -> QuantizedRows:
    return QuantizedRows(_bits(codes, 4, 16), _half(scale))


def _q4_1(scale: Tensor, least: Tensor, codes: Tensor) -> QuantizedRows:
    return _q4_0(scale, codes)._replace(mins=_half(least))


def _q5_0(scale: Tensor, high: Tensor, low: Tensor) -> QuantizedRows:
    return QuantizedRows(_bits(low, 4, 16) | (_bits(high, 1, 1) << 4), _half(scale))


def _q5_1(scale: Tensor, least: Tensor, high: Tensor, low: Tensor) -> QuantizedRows:
    return _q5_0(scale, high, low)._replace(mins=_half(least))


def _q2_k(subs: Tensor, codes: Tensor, scale: Tensor, depth: Tensor) -> QuantizedRows:
    """Here and below, `depth` is subtracted: it is minus the min."""
    subs = subs.view(torch.int8)
    return QuantizedRows(
        _bits(codes, 2, 32), _half(scale), None, -_half(depth), subs & 15, (subs >> 4) & 15
    )


def _q3_k(high: Tensor, low: Tensor, subs: Tensor, scale: Tensor) -> QuantizedRows:
    sub_scales = (_bits(subs[:, :8], 4, 8) | (_bits(subs[:, 8:], 2, 4) << 4)).view(torch.int8) - 32
    codes = _bits(low, 2, 32) | (_bits(high, 1, 32) << 2)
    return QuantizedRows(codes, _half(scale), sub_scales=sub_scales)


def _q4_k(scale: Tensor, depth: Tensor, subs: Tensor, codes: Tensor) -> QuantizedRows:
    """`subs` packs eight 6-bit sub-scales and sub-mins.

    Its first eight bytes hold the first four of each in their low bits, and the top two bits of the
    other four.
    """
    first = subs[:, :8] & 63
    rest = _bits(subs[:, 8:], 4, 4) | ((subs[:, :8] >> 6) << 4)
    both = torch.cat([first.view(-1, 2, 4), rest.view(-1, 2, 4)], dim=2).view(torch.int8)
    return QuantizedRows(
        _bits(codes, 4, 32), _half(scale), None, -_half(depth), both[:, 0], both[:, 1]
    )


def _q5_k(scale: Tensor, depth: Tensor, subs: Tensor, high: Tensor, low: Tensor) -> QuantizedRows:
    rows = _q4_k(scale, depth, subs, low)
    return rows._replace(codes=rows.codes | (_bits(high, 1, 32) << 4))


def _q6_k(low: Tensor, high: Tensor, subs: Tensor, scale: Tensor) -> QuantizedRows:
    codes = _bits(low, 4, 64) | (_bits(high, 2, 32) << 4)
    return QuantizedRows(codes, _half(scale), sub_scales=subs.view(torch.int8))


def _mxfp4(exponent: Tensor, codes: Tensor) -> QuantizedRows:
    return QuantizedRows(_bits(codes, 4, 16), mxfp4.scales_of(exponent))


TYPES = {
    "MXFP4": GgmlType(mxfp4.TYPE, [1, 16], _mxfp4),
    "Q8_0": GgmlType(WeightType(8), [2, 32], _q8_0),
    "Q4_0": GgmlType(WeightType(4), [2, 16], _q4_0),
    "Q4_1": GgmlType(WeightType(4), [2, 2, 16], _q4_1),
    "Q5_0": GgmlType(WeightType(5), [2, 4, 16], _q5_0),
    "Q5_1": GgmlType(WeightType(5), [2, 2, 4, 16], _q5_1),
    "Q2_K": GgmlType(WeightType(2), [16, 64, 2, 2], _q2_k),
    "Q3_K": GgmlType(WeightType(3), [32, 64, 12, 2], _q3_k),
    "Q4_K": GgmlType(WeightType(4), [2, 2, 12, 128], _q4_k),
    "Q5_K": GgmlType(WeightType(5), [2, 2, 12, 32, 128], _q5_k),
    "Q6_K": GgmlType(WeightType(6), [128, 64, 16, 2], _q6_k),
}
