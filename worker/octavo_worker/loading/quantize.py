"""Quantises unquantised weights as they load, for `--quantization`.

Each weight is rounded to the nearest code. Nothing is summed, so that every processor makes the
same codes, and a request can move between any two workers.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from octavo_kernels.quantized import UNIT, QuantizedRows, WeightType
from octavo_worker.loading.formats.stored_weight import StoredWeight, consecutive_groups

_MAX_FLOAT8 = 448


def quantize(name: str, read: Callable[[slice], Tensor], outputs: int, inputs: int) -> StoredWeight:
    """`name` is one of `quantization.ON_LOAD`, and `read` gives rows of the unquantised matrix."""
    kind, group_size, round_groups = {
        "int8": (WeightType(8), UNIT, _int8),
        "int4": (WeightType(4), UNIT, _int4),
        "fp8": (WeightType(8, is_float8=True, quantizes_inputs=True), inputs, _fp8),
    }[name]

    def read_rows(rows: slice) -> QuantizedRows:
        weights = read(rows).float()
        if extra := -inputs % group_size:
            weights = functional.pad(weights, (0, extra))
        rounded = round_groups(weights.reshape(len(weights), -1, group_size))
        return rounded.map(lambda field: field.flatten(1))

    return StoredWeight(kind, outputs, consecutive_groups(inputs, group_size), read_rows)


def _int8(groups: Tensor) -> QuantizedRows:
    scales = _scales(_greatest_over(groups, 127))
    return QuantizedRows(
        (groups / scales).round_().add_(128).clamp_(0, 255).to(torch.uint8), scales
    )


def _int4(groups: Tensor) -> QuantizedRows:
    """The codes run from -8 to 7, so the scale's sign gives -8 to the weight of most magnitude."""
    least, greatest = groups.aminmax(dim=2, keepdim=True)
    scales = _scales(torch.maximum(-least, greatest) / 8)
    scales = torch.where(greatest > -least, -scales, scales)
    return QuantizedRows((groups / scales).round_().add_(8).clamp_(0, 15).to(torch.uint8), scales)


def _fp8(groups: Tensor) -> QuantizedRows:
    scales = _greatest_over(groups, _MAX_FLOAT8).clamp(min=1e-30)
    return QuantizedRows((groups / scales).to(torch.float8_e4m3fn).view(torch.uint8), scales)


def _greatest_over(groups: Tensor, limit: int) -> Tensor:
    """The divisor is a tensor, since a GPU would multiply by a number's rounded reciprocal."""
    return groups.abs().amax(dim=2, keepdim=True) / groups.new_full((), limit)


def _scales(exact: Tensor) -> Tensor:
    """In float16, and never 0."""
    return exact.clamp(min=2**-24).half()
