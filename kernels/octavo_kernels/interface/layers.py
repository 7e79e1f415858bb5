"""The layers that keep no state, and the checkpoint weights that a back end builds them from.

A back end may round the results of attention and of activation functions to the arithmetic of its
linear layers. So those results may only go to a linear layer, or to a `Backend.op`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from octavo_kernels.lora import Target
from octavo_kernels.quantized import QuantizedWeight, concatenate

Weight = Tensor | QuantizedWeight  # [outputs, inputs]


# "clamped_silu" is gpt-oss's: x * sigmoid(1.702 * x), with x at most 7. As a gate, it multiplies
# one more than the up projection, which is clamped to within 7 of 0.
Activation = Literal["none", "relu", "silu", "gelu", "gelu_tanh", "sigmoid", "tanh", "clamped_silu"]


@dataclass(frozen=True)
class Projection:
    """A linear layer as a checkpoint holds it."""

    weight: Weight
    bias: Tensor | None = None
    targets: tuple[Target, ...] = ()  # cover its outputs in order; empty if it takes no adapters

    def layout(self) -> object:
        """A value that is equal for projections that one matrix product can compute."""
        return None if isinstance(self.weight, Tensor) else self.weight.layout()


def fuse(parts: Sequence[Projection]) -> Projection:
    """Concatenates projections of one layout along their outputs."""
    weights = [part.weight for part in parts]
    quantized = [weight for weight in weights if isinstance(weight, QuantizedWeight)]
    unquantized = [weight for weight in weights if isinstance(weight, Tensor)]
    bias = None
    if any(part.bias is not None for part in parts):
        bias = torch.cat(
            [torch.zeros(len(p.weight)) if p.bias is None else p.bias.cpu() for p in parts]
        )
    targets = tuple(target for part in parts for target in part.targets)
    return Projection(
        concatenate(quantized) if quantized else torch.cat(unquantized), bias, targets
    )


class Expert(NamedTuple):
    """One expert's gated MLP."""

    gate: Projection
    up: Projection
    down: Projection


class Routing(NamedTuple):
    """A token takes the `top_k` experts with the greatest logits, weighted by their softmax."""

    top_k: int
    normalize: bool  # whether the softmax is over the chosen experts only
    scales: Tensor | None = None  # float32 [experts], which multiply those weights


Op = Callable[..., Tensor]  # from tensors with a row for each token, to one such tensor


class Linear(Protocol):
    """A linear layer, with its bias, activation and gate if it has them."""

    def __call__(self, x: Tensor, /) -> Tensor: ...


class Mixture(Protocol):
    """A mixture of experts."""

    def __call__(self, x: Tensor, logits: Tensor, /) -> Tensor:
        """`logits` are the router's: [tokens, experts]."""


class Pointwise(Protocol):
    """`scale * (activation(x) * factors + addend)`, for what a linear layer cannot fuse."""

    def __call__(
        self, x: Tensor, factors: Tensor | None = None, addend: Tensor | None = None
    ) -> Tensor:
        """The result overwrites any addend. With factors, `x` may have a single column."""


class Table(Linear, Protocol):
    """An embedding table, which is also the output head of a model that ties the two."""

    def lookup(self, ids: Tensor, /) -> Tensor: ...


class Norm(Protocol):
    """A layer norm or an RMS norm, fused with the residual addition before it."""

    def __call__(self, residual: Tensor, update: Tensor | None, /) -> Tensor:
        """Adds `update` to `residual` in place, and returns the normalised sum."""
