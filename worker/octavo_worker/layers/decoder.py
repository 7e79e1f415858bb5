"""The shape of every decoder layer: a norm, a mixer, a norm and an MLP."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from octavo_kernels.interface.graphs import Context
from octavo_kernels.interface.layers import Linear, Norm

# A mixer is the sublayer that carries information between tokens, and so the only one with state.
# It reaches that state through the context. It is a `SelfAttention` or a `DeltaNet`.
Mixer = Callable[[Tensor, Context], Tensor]


class DecoderLayer(NamedTuple):
    """The sublayers of one layer, in the order that `Model.forward` runs them."""

    mixer_norm: Norm
    mixer: Mixer
    mlp_norm: Norm
    mlp: Linear
