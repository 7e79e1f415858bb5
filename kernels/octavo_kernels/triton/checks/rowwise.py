"""Checks of norms and pointwise layers."""

from functools import partial

import torch
from torch import Tensor

from octavo_kernels.interface.layers import Linear, Norm, Pointwise
from octavo_kernels.triton.checks.comparison import Comparison
from octavo_kernels.triton.rowwise import TritonPointwise


def check_norm(compare: Comparison, norm: Norm, reference: Norm, width: int) -> None:
    """Compares both the norm's output and the residual that the update has been added to."""

    def both(layer: Norm, x: Tensor, update: Tensor | None) -> Tensor:
        residual = x.clone()
        return torch.cat([layer(residual, update), residual], dim=1)

    x = compare.random(3, width)
    for update in (None, compare.random(3, width, seed=1)):
        named = "add_and_norm", f"a width of {width}"
        expected = both(reference, x.float(), None if update is None else update.float())
        in_batch = compare.close(*named, partial(both, norm, x, update), expected)
        alone = both(norm, x[:1], None if update is None else update[:1])
        compare.invariant(*named, alone, in_batch[:1])


def check_section_norm(compare: Comparison, norm: Linear, reference: Linear, width: int) -> None:
    x = compare.random(3, width)
    expected = reference(x.to(torch.float32, copy=True))
    compare.close("norm_section", f"a width of {width}", lambda: norm(x.clone()), expected)


def check_pointwise(compare: Comparison, layer: TritonPointwise, reference: Pointwise) -> None:
    x, factors, addend = 3 * compare.random(3, 3, 1500)
    expected = reference(x.float(), factors.float(), addend.to(torch.float32, copy=True))
    compare.close(
        "pointwise", layer.activation, lambda: layer(x, factors, addend.clone()), expected
    )
