"""A linear layer on a GPU: prepares its inputs, and adds its adapters to its product."""

import torch
import triton
from torch import Tensor

from octavo_kernels.interface.layers import Activation, Projection, Weight
from octavo_kernels.quantized import columns_of_inputs
from octavo_kernels.triton.adapters import DeviceAdapters
from octavo_kernels.triton.kernels import inputs, unpacking
from octavo_kernels.triton.packing import SPAN, pack
from octavo_kernels.triton.products import Inputs, Launcher, Product

_INPUT_TILE = 2048


class TritonLinear:
    """A matrix, as a linear layer or an embedding table."""

    def __init__(
        self,
        launcher: Launcher,
        projection: Projection,
        activation: Activation = "none",
        is_gated: bool = False,
        adapters: DeviceAdapters | None = None,
        *,
        is_table: bool = False,
    ) -> None:
        self._launcher = launcher
        self.adapters = adapters
        like = launcher.like
        input_dtypes = [torch.int8] + [torch.float8_e4m3fn] * launcher.card.has_float8
        matrix = pack([projection.weight], like, input_dtypes)
        bias = None if projection.bias is None else projection.bias.to(like, copy=True)
        self.product = Product(launcher, matrix, bias, activation, is_gated, is_table=is_table)
        self.order = self._columns = None
        if (order := order_of(projection.weight)) is not None:
            self.order = order.to(like.device)
            self._columns = columns_of_inputs(order).to(like.device)

    def __call__(self, x: Tensor) -> Tensor:
        product = self.product
        if not (self.adapters and self.adapters.are_selected):
            return product(self.prepare(x))
        y = product(self.prepare(x), activates=False)
        self.adapters.add_to(y, x)
        return self._launcher.activate(y, product.activation, product.is_gated)

    def in_order(self, x: Tensor) -> Tensor:
        return x if self.order is None else reorder(self._launcher, x, self.order)

    def prepare(self, x: Tensor) -> Inputs:
        """The inputs in the matrix's order, quantised to 8 bits if the product needs that."""
        x = self.in_order(x)
        if (dtype := self.product.matrix.input_dtype) == x.dtype:
            return Inputs(x)
        codes = torch.empty_like(x, dtype=dtype)
        scales = x.new_empty(len(x), dtype=torch.float32)
        inputs.quantize_inputs[(len(x),)](
            codes,
            scales,
            x,
            x.shape[1],
            _INPUT_TILE,
            num_warps=8,
            **self._launcher.card.early_launch,
        )
        return Inputs(codes, scales)

    def lookup(self, ids: Tensor) -> Tensor:
        matrix = self.product.matrix
        rows = self._launcher.like.new_empty((len(ids), matrix.num_inputs))
        if matrix.fields.codes.dtype == rows.dtype:
            return torch.index_select(matrix.fields.codes, 0, ids, out=rows)
        unpacking.lookup[len(ids), triton.cdiv(matrix.num_inputs, SPAN)](
            rows, ids, matrix.fields, matrix.num_rows, matrix.num_inputs, matrix.layout, num_warps=1
        )
        return rows if self._columns is None else rows.index_select(1, self._columns)


def order_of(weight: Weight) -> Tensor | None:
    return None if isinstance(weight, Tensor) else weight.order


def reorder(launcher: Launcher, x: Tensor, orders: Tensor, ids: Tensor | None = None) -> Tensor:
    """`x` in a matrix's stored order. With `ids`, each place gets the order of its own expert."""
    width = orders.shape[-1]
    output = x.new_empty((len(x if ids is None else ids), width))
    inputs.reorder_inputs[len(output), triton.cdiv(width, _INPUT_TILE)](
        output,
        x,
        orders,
        ids,
        len(output) // len(x),
        x.shape[1],
        width,
        _INPUT_TILE,
        num_warps=8,
        **launcher.card.early_launch,
    )
    return output
