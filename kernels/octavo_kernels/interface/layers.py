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


Activation = Literal["none", "relu", "silu", "gelu", "gelu_tanh"]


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
    """One expert's gated MLP, which has no biases."""

    gate: Weight
    up: Weight
    down: Weight


class Routing(NamedTuple):
    """A token takes the `top_k` experts with the greatest logits, weighted by their softmax."""

    router: Tensor  # [experts, inputs]
    top_k: int
    normalize: bool  # whether the softmax is over the chosen experts only


Op = Callable[..., Tensor]  # from tensors with a row for each token, to one such tensor


class Linear(Protocol):
    """A linear layer, with its bias, activation and gate if it has them."""

    def __call__(self, x: Tensor, /) -> Tensor: ...


class Table(Linear, Protocol):
    """An embedding table, which is also the output head of a model that ties the two."""

    def lookup(self, ids: Tensor, /) -> Tensor: ...


class Norm(Protocol):
    """A layer norm or an RMS norm, fused with the residual addition before it."""

    def __call__(self, residual: Tensor, update: Tensor | None, /) -> Tensor:
        """Adds `update` to `residual` in place, and returns the normalised sum."""
