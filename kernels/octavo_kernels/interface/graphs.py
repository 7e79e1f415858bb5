"""A forward pass as a back end records and replays it, and the sizes that it is tuned for."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from torch import Tensor

from octavo_kernels.interface.cache import Attention, AttentionLayer, AttentionShape, Batch, KVCache

Result = TypeVar("Result")


class Inputs(NamedTuple):
    """What a forward pass reads of each token."""

    token_ids: Tensor  # int32 [tokens]
    positions: Tensor  # int32 [tokens]


class Context(NamedTuple):
    """How a forward pass reaches the batch's state in the cache: one operation for each kind.

    A recurrent layer's state would live in the same blocks as keys and values do. Its family would
    give it a new `CacheSpec`, which makes a KV group of such layers, with its own block tables in
    `Batch`. `KVCache` would get a sibling of `attention` that reads and updates those blocks, and
    the layer's mixer would call that through a new field here. See docs/kernels.md.
    """

    attention: Attention

    @classmethod
    def of(cls, cache: KVCache, batch: Batch) -> "Context":
        """Prepares a batch once for all layers. The result is valid until the next call."""
        return cls(cache.attention(batch))


Forward = Callable[[Inputs, Context], Tensor]  # returns each token's final hidden state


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
