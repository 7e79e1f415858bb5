"""A forward pass as a back end records and replays it, and the sizes that it is tuned for."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from torch import Tensor

from octavo_kernels.interface.cache import Attention, AttentionLayer, AttentionShape

Result = TypeVar("Result")

Forward = Callable[[Tensor, Tensor, Attention], Tensor]  # token ids, positions -> hidden states


class ModelShapes(NamedTuple):
    """The sizes of a model that a back end cannot learn from building its layers."""

    attention: AttentionShape
    layers: Sequence[AttentionLayer]
    logits_width: int


class Workload(NamedTuple):
    """The models and the step sizes that a back end tunes and checks its kernels for."""

    models: Sequence[ModelShapes]
    vocab_size: int
    block_size: int
    max_tokens: int  # of a step
    max_samples: int
    has_adapters: bool
