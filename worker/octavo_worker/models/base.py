"""What every model family provides."""

from collections.abc import Mapping
from typing import Any, Protocol

from torch import Tensor

from octavo_common.errors import FatalError
from octavo_kernels.interface import Activation, Attention, AttentionShape, Linear

Config = Mapping[str, Any]  # config.json, with transformers' defaults filled in

_ACTIVATIONS: dict[str, Activation] = {
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


class Model(Protocol):
    shape: AttentionShape  # with this rank's heads only
    head: Linear  # from hidden states to logits; kept apart, since few rows need it

    def forward(self, token_ids: Tensor, positions: Tensor, attention: Attention) -> Tensor:
        """Each token's last hidden state."""


def activation_named(name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise FatalError(f"the activation {name} is not supported")
    return _ACTIVATIONS[name]
