"""Checks of linear layers, tables and adapters.

A check is created when its layer is built, while the checkpoint's weights are at hand. The check
keeps only the reference's results, and runs after the tuning.
"""

from collections.abc import Iterator
from functools import partial
from typing import cast

import torch
from torch import Tensor
from torch.nn import functional

from octavo_kernels.interface.graphs import Workload
from octavo_kernels.interface.layers import Projection
from octavo_kernels.lora import LoraWeights
from octavo_kernels.reference.backend import activated
from octavo_kernels.triton.checks.comparison import Comparison
from octavo_kernels.triton.linear import TritonLinear
from octavo_kernels.triton.product_tiles import Tile
from octavo_kernels.triton.products import BATCH_SIZES, Choice, Product

NUM_ROWS = 19  # distinct rows of inputs; a prime, so that a larger batch repeats them unevenly
_REFERENCE_OUTPUTS = 8192  # at a time, since the reference holds its weights in float32
_RANK = 8


def batches(product: Product, workload: Workload) -> Iterator[Tensor]:
    """The smallest batch that takes each of the product's choices, as indices of distinct rows."""
    shape = product.launcher.shapes[product.name]
    smallest: dict[Choice, int] = {}
    sizes = shape.batch_sizes(workload)
    for size, smaller in zip(sizes, (0, *BATCH_SIZES), strict=False):
        smallest.setdefault(shape.choices[size], smaller + 1)
    # The interpreter is slow.
    counts = [1] if product.launcher.card.is_interpreter else smallest.values()
    for count in {*counts, min(NUM_ROWS, sizes[-1])}:
        yield torch.arange(count, device=product.launcher.like.device) % NUM_ROWS


class LinearCheck:
    """Checks a linear layer with each of its tiles, and as an embedding table if it is one."""

    def __init__(self, compare: Comparison, layer: TritonLinear, projection: Projection) -> None:
        self._compare = compare
        self._layer = layer
        self._targets = projection.targets
        weight = projection.weight
        self._x = x = compare.random(NUM_ROWS, weight.shape[1])
        if layer.product.matrix.input_dtype != x.dtype:  # choose inputs that 8 bits hold exactly
            self._x = x = x.sign() * 2.0 ** -(compare.ints(range(NUM_ROWS))[:, None] % 2).to(x)
        parts = []
        for start in range(0, len(weight), _REFERENCE_OUTPUTS):
            rows = slice(start, start + _REFERENCE_OUTPUTS)
            bias = None if projection.bias is None else projection.bias[rows]
            parts.append(compare.reference.linear(Projection(weight[rows], bias))(x.float()))
        self._before_activation = torch.cat(parts, dim=1)
        ids = [0, len(weight) // 3, len(weight) - 1]
        self._ids = compare.ints(ids)
        tables = [compare.reference.table(weight[each : each + 1]) for each in ids]
        self._looked_up = torch.cat([table.lookup(self._ids[:1]) for table in tables])

    def __call__(self, workload: Workload) -> None:
        compare = self._compare
        layer = self._layer
        product = layer.product
        self._check_inputs()
        expected = self._activated(self._before_activation)
        if product.activation != "none" or product.is_gated:
            y = self._before_activation.to(compare.dtype)
            run = partial(product.launcher.activate, y, product.activation, product.is_gated)
            compare.close("pointwise", product.name, run, expected)
        alone = self._check_product(workload, expected)
        if product.is_table:
            run = partial(layer.lookup, self._ids)
            compare.close("lookup", product.name, run, self._looked_up)
        if layer.adapters and workload.has_adapters:
            self._check_adapters()
            self._check_product(workload, expected, alone, with_adapters=True)
            compare.backend.adapters.select(None)

    def _activated(self, y: Tensor) -> Tensor:
        product = self._layer.product
        return activated(product.activation, *y.chunk(1 + product.is_gated, dim=1))

    def _check_inputs(self) -> None:
        compare = self._compare
        layer = self._layer
        name = layer.product.name
        x = compare.random(*self._x.shape)
        expected = x.float()
        if layer.order is not None:
            expected = functional.pad(expected, (1, 0))[:, layer.order + 1]
            compare.equal("reorder_inputs", name, partial(layer.in_order, x), expected)
        if (dtype := layer.product.matrix.input_dtype) == x.dtype:
            return

        def scales() -> Tensor:
            return cast(Tensor, layer.prepare(x).scales)[:, None]

        limit = torch.finfo(dtype).max if dtype.is_floating_point else torch.iinfo(dtype).max
        greatest = expected.abs().amax(dim=1, keepdim=True)
        compare.close("quantize_inputs", name, lambda: limit * scales(), greatest)
        # Use the kernel's own scales, since their last bit could change how a tie rounds.
        exact = expected / scales()
        codes = exact.to(dtype).float() if dtype.is_floating_point else exact.round()
        compare.equal("quantize_inputs", name, lambda: layer.prepare(x).x.float(), codes)

    def _check_product(
        self,
        workload: Workload,
        expected: Tensor,
        alone: Tensor | None = None,
        *,
        with_adapters: bool = False,
    ) -> Tensor | None:
        """Returns the first row's result when run alone. `with_adapters` selects an empty slot."""
        compare = self._compare
        product = self._layer.product
        for rows in sorted(batches(product, workload), key=len):
            if with_adapters:
                compare.backend.adapters.select(torch.ones_like(rows, dtype=torch.int32))
            choice = product.choice(len(rows))
            kernel = "multiply" if isinstance(choice, Tile) else "cuBLAS"
            named = kernel, f"{product.name}, {len(rows)} rows, {choice}"
            run = partial(self._layer, self._x[rows])
            result = compare.close(*named, run, expected, product.matrix.input_dtype, rows)
            alone = result if alone is None else alone
            compare.invariant(*named, alone, result[::NUM_ROWS])
        return alone

    def _check_adapters(self) -> None:
        """Gives every second row a random adapter, which is loaded into slot 1 for the check."""
        compare = self._compare
        adapters = self._layer.adapters
        assert adapters
        x = self._x
        name = self._layer.product.name
        sections = [
            LoraWeights(
                compare.random(_RANK, x.shape[1], seed=seed) / x.shape[1] ** 0.5,
                compare.random(len(target.outputs), _RANK, seed=seed),
                0.5,
            )
            for seed, target in enumerate(self._targets, 1)
        ]
        slots = compare.ints(range(1, NUM_ROWS + 1)) % 2
        reference = compare.reference.adapters.of(self._targets)
        assert reference
        for own, backend in ((adapters, compare.backend), (reference, compare.reference)):
            own.load(1, sections)
            backend.adapters.select(slots)
        low_rank = torch.cat([x.float() @ each.a.float().T for each in sections], dim=1)
        compare.close(
            "lora_shrink",
            name,
            lambda: adapters.shrink(x)[::2, :, :_RANK].flatten(1),
            low_rank[::2],
        )
        expected = torch.zeros_like(self._before_activation)
        reference.add_to(expected, x)

        def added(rows: Tensor) -> Tensor:
            y = x.new_zeros((len(rows), expected.shape[1]))
            adapters.add_to(y, rows)
            return y

        in_batch = compare.close("lora_expand", name, partial(added, x), expected)
        compare.backend.adapters.select(slots[:1])
        compare.invariant("lora_expand", name, added(x[:1]), in_batch[:1])
        adapters.unload(1)
        reference.unload(1)
