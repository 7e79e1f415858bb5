"""What every back end provides.

A back end turns checkpoint tensors into layers, and owns the layout of what is inside them.
Activations are `[tokens, width]` tensors on its device: the batch's sequences end to end, unpadded.
"""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Literal, Protocol

import torch
from torch import Tensor

Activation = Literal["none", "relu", "silu", "gelu", "gelu_tanh"]

NO_SLOT = -1  # for a padding token, which only back ends that capture graphs are given


def build_id(*modules: ModuleType) -> str:
    """Changes with the modules' code, so that a fingerprint does too."""
    code = b"".join(Path(str(module.__file__)).read_bytes() for module in modules)
    return hashlib.sha256(code).hexdigest()[:8]


class BackendUnavailableError(Exception):
    """The back end cannot run here, or not with these options. The message says why."""


@dataclass(frozen=True)
class AttentionShape:
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_size: int


@dataclass(frozen=True)
class AttentionLayer:
    """Its tensors are float32, on the device."""

    index: int
    scale: float
    rotary: Tensor | None = None  # a row is one position's cosines, and then its sines
    window: int = 0  # how many tokens each sees, itself included; 0 for all
    head_norms: Tensor | None = None  # [2, head size]: RMS norms of each query and key, before RoPE
    norm_epsilon: float = 0.0


@dataclass(frozen=True)
class Batch:
    """Where a step's tokens stand. Tensors are on the device, so that a kernel needs no host data.

    Sequence `s` has the tokens from `query_starts[s]` up to `query_starts[s + 1]`, at consecutive
    positions, and likewise its part of `block_tables` by `table_starts`.
    """

    positions: Tensor  # int32 [tokens]
    slot_mapping: Tensor  # int64 [tokens]: block * block_size + offset
    query_starts: Tensor  # int32 [sequences + 1]
    table_starts: Tensor  # int32 [sequences + 1]
    block_tables: Tensor  # int32 [blocks]
    max_query_len: int  # sizes a launch grid without a read from the device


@dataclass(frozen=True)
class Sampling:
    """One value for each row of logits. Filters apply in this order, and keep ties."""

    temperature: Tensor  # float32; 0 takes the best token, the lowest id among equals
    top_k: Tensor  # int32; 0 is off
    top_p: Tensor  # float32; 1 is off
    min_p: Tensor  # float32; 0 is off
    draw: Tensor  # float32 in [0, 1): where in the cumulative distribution, by id, to pick


@dataclass(frozen=True)
class LogitEdits:
    """Biases and penalties for some rows of logits: one edit for each row.

    An edit with no counts, or with no bias, points to a row of zeros.
    """

    rows: Tensor  # int32 [edits]: distinct rows of the logits
    count_rows: Tensor  # int32 [edits]: rows of token_counts
    bias_rows: Tensor  # int32 [edits]: rows of biases
    repetition_penalty: Tensor  # float32 [edits]
    presence_penalty: Tensor  # float32 [edits]
    frequency_penalty: Tensor  # float32 [edits]
    # int32 [any, vocab_size]: twice the times a token was generated, plus 1 if it is in the prompt
    token_counts: Tensor
    biases: Tensor  # float32 [any, vocab_size]


@dataclass(frozen=True)
class Projection:
    """A linear layer as a checkpoint holds it."""

    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None = None


class Linear(Protocol):
    def __call__(self, x: Tensor, /) -> Tensor: ...


class Table(Linear, Protocol):
    """An embedding table, which is also the output head of a model that ties the two."""

    def lookup(self, ids: Tensor, /) -> Tensor: ...


class Norm(Protocol):
    def __call__(self, residual: Tensor, update: Tensor | None, /) -> Tensor:
        """Adds `update` to `residual` in place, and gives the sum normalised."""


class Attention(Protocol):
    def __call__(self, layer: AttentionLayer, qkv: Tensor, /) -> Tensor:
        """Writes the batch's keys and values to the cache, and attends causally over the cache.

        A row of `qkv` is a token's query heads, key heads and value heads; it may be overwritten.
        A key or value that is not finite in the cache affects only the rows that attend to it.
        """


class KVCache(Protocol):
    blocks: Tensor  # a view of it all, by block; within a block, the layout is the back end's own

    def copy_blocks(self, sources: Tensor, targets: Tensor, /) -> None:
        """In every layer at once. No target is also a source."""

    def attention(self, batch: Batch, /) -> Attention:
        """Prepares a batch once for all layers. The result holds until the next call."""


Forward = Callable[[Tensor, Tensor, Attention], Tensor]  # token ids, positions -> hidden states


class Backend(ABC):
    name: str
    device: torch.device
    kv_dtype: torch.dtype
    numerics: str  # all about this back end that can change a result's bits
    captures_graphs = False  # whether decode steps are worth padding to a few sizes, for `capture`

    @abstractmethod
    def linear(
        self,
        projection: Projection,
        activation: Activation = "none",
        gate: Projection | None = None,
    ) -> Linear:
        """`activation(projection(x))`, or with a gate `activation(gate(x)) * projection(x)`."""

    @abstractmethod
    def table(self, weight: Tensor) -> Table: ...

    @abstractmethod
    def norm(self, weight: Tensor, bias: Tensor | None, epsilon: float) -> Norm:
        """A layer norm, or without a bias an RMS norm."""

    @abstractmethod
    def kv_cache(self, shape: AttentionShape, num_blocks: int, block_size: int) -> KVCache:
        """A cache that starts with any contents at all: unwritten slots never reach an output."""

    @abstractmethod
    def edit_logits(self, logits: Tensor, edits: LogitEdits) -> None:
        """Applies penalties and biases in place to float32 logits, `[rows, vocab_size or more]`.

        A token that has been seen gets the repetition penalty. If it has been seen or has a bias,
        it is then clamped to +-1e30 and gains `bias - (count * frequency + (count > 0) * presence)`
        where `count` is the times that it was generated. All other logits keep their bits.
        """

    @abstractmethod
    def sample(self, logits: Tensor, vocab_size: int, sampling: Sampling, /) -> Tensor:
        """An int32 token below `vocab_size` for each float32 row; -1 if its best is not finite."""

    @abstractmethod
    def logprobs(
        self, logits: Tensor, vocab_size: int, tokens: Tensor, top: int
    ) -> tuple[Tensor, Tensor]:
        """Ids and logprobs, each `[rows, 1 + top]`: of the row's token, then of its `top` best."""

    def compile(self, forward: Forward, cache: KVCache) -> Callable[[Tensor, Batch], Tensor]:
        """The fastest way to run `forward` on token ids. A result holds until the next call.

        A back end may record and replay it, so it must touch activations only through layers
        and `call`.
        """
        return lambda token_ids, batch: forward(token_ids, batch.positions, cache.attention(batch))

    def capture(self, run: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Gives a quick way to repeat `run` on whatever its input tensors then hold."""
        return run

    def call(self, action: Callable[[], None]) -> None:
        """Runs torch code within a forward pass. It must write its results in place."""
        action()

    def block_bytes(self, shape: AttentionShape, block_size: int) -> int:
        values = 2 * shape.num_layers * shape.num_kv_heads * shape.head_size * block_size
        return values * self.kv_dtype.itemsize
