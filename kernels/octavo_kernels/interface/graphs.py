"""A forward pass as a back end records and replays it, and the sizes that it is tuned for."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from torch import Tensor

from octavo_kernels.interface.cache import Attention, AttentionLayer, Batch, CacheShape, KVCache
from octavo_kernels.interface.recurrence import DeltaLayer, Recurrence

Result = TypeVar("Result")


class Inputs(NamedTuple):
    """What a forward pass reads of each token."""

    token_ids: Tensor  # int32 [tokens]
    positions: Tensor  # int32 [tokens]


class Context(NamedTuple):
    """How a forward pass reaches the batch's state in the cache: one operation for each kind."""

    attention: Attention
    recurrence: Recurrence

    @classmethod
    def of(cls, cache: KVCache, batch: Batch) -> "Context":
        """Prepares a batch once for all layers. The result is valid until the next call."""
        return cls(
            cache.attention(batch), cache.recurrence(batch) if cache.state_blocks else _absent
        )


def _absent(layer: DeltaLayer, inputs: Tensor) -> Tensor:
    raise ValueError("the cache has no recurrent state")


Forward = Callable[[Inputs, Context], Tensor]  # returns each token's final hidden state


class ModelShapes(NamedTuple):
    """The sizes of a model that a back end cannot learn from building its layers."""

    cache: CacheShape
    layers: Sequence[AttentionLayer | DeltaLayer]
    logits_width: int


class Workload(NamedTuple):
    """The models and the step sizes that a back end tunes and checks its kernels for."""

    models: Sequence[ModelShapes]
    vocab_size: int
    block_size: int
    max_tokens: int  # of a step
    max_samples: int
    has_adapters: bool
