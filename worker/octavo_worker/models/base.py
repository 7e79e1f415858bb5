"""What every model family provides, and the pieces that they share."""

from collections.abc import Mapping
from typing import Any, Protocol

import torch
from torch import Tensor

from octavo_common.errors import FatalError
from octavo_kernels.interface import (
    Activation,
    Attention,
    AttentionShape,
    Backend,
    Linear,
    Projection,
    Table,
)
from octavo_worker.checkpoint import Checkpoint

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
    shape: AttentionShape
    head: Linear  # from hidden states to logits; kept apart, since few rows need it

    def forward(self, token_ids: Tensor, positions: Tensor, attention: Attention) -> Tensor:
        """Each token's last hidden state."""


def activation_named(name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise FatalError(f"the activation {name} is not supported")
    return _ACTIVATIONS[name]


def fused(*parts: Projection) -> Projection:
    """One projection whose outputs are those of `parts`, side by side."""
    biases = [part.bias for part in parts if part.bias is not None]
    return Projection(torch.cat([p.weight for p in parts]), torch.cat(biases) if biases else None)


def embedding_and_head(
    config: Config, checkpoint: Checkpoint, backend: Backend, name: str, width: int
) -> tuple[Table, Linear]:
    head, shape = "lm_head.weight", (config["vocab_size"], width)
    if config["tie_word_embeddings"]:
        # The one tensor may have been saved under either name.
        stored = head if name not in checkpoint and head in checkpoint else name
        table = backend.table(checkpoint.tensor(stored, *shape))
        return table, table
    table = backend.table(checkpoint.tensor(name, *shape))
    return table, backend.linear(Projection(checkpoint.tensor(head, *shape)))
