"""What every model family provides."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from octavo_common.cache_specs import CacheSpec
from octavo_common.positions import PositionPolicy
from octavo_kernels.interface.cache import Attention, AttentionLayer, AttentionShape
from octavo_kernels.interface.layers import Activation, Linear

# The kernels' name for each activation's name in config.json.
ACTIVATIONS: dict[str, Activation] = {
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


class DecoderLayer(Protocol):
    """What every family's layers have in common."""

    @property
    def attention(self) -> AttentionLayer: ...


class Model(ABC):
    """A decoder-only transformer, written against the back ends' kernel interface.

    A model keeps `residual`, the residual stream, apart from `update`, the last sublayer's output.
    Each norm adds `update` to `residual` in place and then normalises, as one fused operation.
    """

    shape: AttentionShape  # with this rank's heads only
    layers: Sequence[DecoderLayer]
    logits_width: int  # at least the size of the vocabulary
    head: Linear  # the LM head; not part of `forward`, because few tokens need logits
    cache_specs: Sequence[CacheSpec] = ()
    positions = PositionPolicy()

    def logits(self, hidden: Tensor, rows: Tensor | None) -> Tensor:
        """The float32 logits of some rows of `forward`'s result, or with None of all its rows."""
        logits = self.head(hidden if rows is None else hidden[rows])
        return logits if logits.dtype is torch.float32 else logits.float()

    @abstractmethod
    def forward(self, token_ids: Tensor, positions: Tensor, attention: Attention) -> Tensor:
        """Returns each token's final hidden state."""

    def set_max_len(self, max_len: int) -> None:  # noqa: B027
        """Prepares for sequences of up to that length. It is called before any `forward`."""
