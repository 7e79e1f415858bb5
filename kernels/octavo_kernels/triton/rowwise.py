"""Norms and pointwise layers on a GPU. Each program takes one row, or a part of one."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
import triton
from torch import Tensor

from octavo_kernels.interface.layers import Activation
from octavo_kernels.triton.card import Card
from octavo_kernels.triton.kernels import layers

_POINTWISE_TILE = 1024


@dataclass(frozen=True)
class TritonNorm:
    """A `Norm`. Its weights are float32, which Gemma's need."""

    card: Card
    weight: Tensor
    bias: Tensor | None
    epsilon: float

    def __call__(self, residual: Tensor, update: Tensor | None) -> Tensor:
        output = torch.empty_like(residual)
        layers.add_and_norm[(len(residual),)](
            output,
            residual,
            update,
            self.weight,
            self.bias,
            self.epsilon,
            len(self.weight),
            triton.next_power_of_2(len(self.weight)),
            num_warps=8,
            **self.card.early_launch,
        )
        return output


class SectionNorm:
    """The layer of `Backend.section_norm`."""

    def __init__(
        self, card: Card, weights: Sequence[Tensor], epsilon: float, device: torch.device
    ) -> None:
        self._card = card
        self._weights = torch.cat([each.to(device, torch.float32) for each in weights])
        starts = [0, *accumulate(map(len, weights))]
        self._starts = torch.tensor(starts, dtype=torch.int32, device=device)
        self._tile = triton.next_power_of_2(max(map(len, weights)))
        self._epsilon = epsilon

    def __call__(self, x: Tensor) -> Tensor:
        layers.norm_section[len(x), len(self._starts) - 1](
            x,
            self._weights,
            self._starts,
            self._epsilon,
            x.shape[1],
            self._tile,
            num_warps=min(8, triton.cdiv(self._tile, 256)),
            **self._card.early_launch,
        )
        return x


@dataclass(frozen=True)
class TritonPointwise:
    """A `Pointwise`. `x` and the factors may be some of a wider tensor's columns."""

    card: Card
    activation: Activation
    scale: float = 1
    first_factor: int = 0

    def __call__(
        self, x: Tensor, factors: Tensor | None = None, addend: Tensor | None = None
    ) -> Tensor:
        width = factors.shape[1] if factors is not None and x.shape[1] == 1 else x.shape[1]
        output = x.new_empty((len(x), width)) if addend is None else addend
        layers.pointwise[len(x), triton.cdiv(width, _POINTWISE_TILE)](
            output,
            x,
            None if factors is None else factors[:, self.first_factor :],
            float(self.scale),
            width,
            (x.stride(0), int(x.shape[1] > 1), 0 if factors is None else factors.stride(0)),
            self.activation,
            addend is not None,
            _POINTWISE_TILE,
            enable_fp_fusion=False,  # as in the product, so that both round an activation alike
            **self.card.early_launch,
        )
        return output
