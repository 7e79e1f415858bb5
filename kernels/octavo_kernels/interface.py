"""The interface that every back end implements.

A back end turns checkpoint tensors into layers, and chooses how their weights are laid out.
Activations are `[tokens, width]` tensors on its device: the batch's sequences end to end, unpadded.
The results of attention and of an activation function may only go to a linear layer, because a back
end may round them to that layer's arithmetic.
"""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Literal, NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from octavo_kernels.lora import Adapters, MatrixAdapters, Target
from octavo_kernels.quantized import QuantizedWeight, concatenate

Weight = Tensor | QuantizedWeight  # [outputs, inputs]
Activation = Literal["none", "relu", "silu", "gelu", "gelu_tanh"]

# Padding, which only back ends that capture graphs get.
NO_SLOT = -1  # a token's slot
NO_ROW = -1  # a mask's row, or an edit's

Result = TypeVar("Result")


def build_id(*files: Path) -> str:
    """A short hash of the files, so that a fingerprint changes when a kernel does."""
    code = b"".join(file.read_bytes() for file in files)
    return hashlib.sha256(code).hexdigest()[:8]


class BackendUnavailableError(Exception):
    """The back end cannot run here, or not with these options. The message says why."""


class KernelMismatchError(Exception):
    """A kernel has given a wrong result on this device."""

    def __init__(self, kernel: str, fault: str, case: str) -> None:
        super().__init__(f"the kernel {kernel} {fault} ({case})")


@dataclass(frozen=True)
class AttentionShape:
    """The sizes of a model's attention, which decide the shape of its KV cache.

    Layers are in KV groups. A block holds the layers of one group, and a sequence has a block table
    for each group. A group with a window needs no block that lies wholly behind it.
    """

    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    group_windows: tuple[int, ...] = (0,)  # 0 for none
    layer_groups: tuple[int, ...] = ()  # each layer's, unless all are in the first

    @property
    def heads(self) -> tuple[int, int, int]:
        return self.num_heads, self.num_kv_heads, self.head_size

    @cached_property
    def places(self) -> list[tuple[int, int]]:
        """Each layer's group, and its index among the layers of a block."""
        groups = self.layer_groups or (0,) * self.num_layers
        return [(group, groups[:layer].count(group)) for layer, group in enumerate(groups)]

    @property
    def layers_per_block(self) -> int:
        return 1 + max(index for _, index in self.places)


@dataclass(frozen=True)
class AttentionLayer:
    """The settings of one layer's attention. Its tensors are float32, on the device."""

    index: int
    scale: float
    rotary: Tensor | None = None  # [rows, rotated dimensions]: RoPE's cosines, then its sines
    window: int = 0  # the sliding window, including the token itself; 0 for none
    head_norms: Tensor | None = None  # [2, head size]: RMS norms of each query and key, before RoPE
    norm_epsilon: float = 0.0


class ModelShapes(NamedTuple):
    """The sizes of a model that the building of its layers does not show."""

    attention: AttentionShape
    layers: Sequence[AttentionLayer]
    logits_width: int


class Workload(NamedTuple):
    """What a worker may ask of the layers that it has built."""

    models: Sequence[ModelShapes]
    vocab_size: int
    block_size: int
    max_tokens: int  # of a step
    max_samples: int
    has_adapters: bool


@dataclass(frozen=True)
class Batch:
    """A step's attention metadata. Its tensors are on the device, so kernels need no host data.

    Sequence `s` has the tokens from `query_starts[s]` up to `query_starts[s + 1]`, at consecutive
    positions. In group `g`, the `i`th block of its table is
    `block_tables[table_starts[g * sequences + s] + i]`. Blocks behind the group's window are left
    out, so a start may be negative. Any tokens after the last sequence's are padding.
    """

    positions: Tensor  # int32 [tokens]
    rope_rows: Tensor  # int32 [tokens]: of the RoPE table; the positions, but for LongRoPE
    adapter_slots: Tensor | None  # int32 [tokens]; None if none has an adapter
    slot_mapping: Tensor  # int64 [groups * tokens]: block * block_size + offset
    query_starts: Tensor  # int32 [sequences + 1]
    table_starts: Tensor  # int32 [groups * sequences]
    block_tables: Tensor  # int32 [blocks]
    plan: Tensor  # int32: what `KVCache.plan` made of the batch

    def slots_of(self, group: int) -> Tensor:
        """One group's part of `slot_mapping`."""
        return self.slot_mapping.view(-1, len(self.positions))[group]


@dataclass(frozen=True)
class Sampling:
    """Sampling parameters, one for each row of logits. Filters apply in order, and keep ties."""

    temperature: Tensor  # float32; 0 is greedy, and ties then go to the lowest id
    top_k: Tensor  # int32; 0 is off
    top_p: Tensor  # float32; 1 is off
    min_p: Tensor  # float32; 0 is off
    draw: Tensor  # float32, uniform in [0, 1): the point of the CDF, in id order, to pick


@dataclass(frozen=True)
class LogitEdits:
    """Biases and penalties for some rows of logits: one edit for each row.

    An edit with no counts, or with no bias, points to a row of zeros. The edits of a draft are
    consecutive, and each also counts the tokens drafted up to its own.
    """

    rows: Tensor  # int32 [edits]: distinct rows of the logits, or NO_ROW
    count_rows: Tensor  # int32 [edits]: rows of token_counts
    bias_rows: Tensor  # int32 [edits]: rows of biases
    repetition_penalty: Tensor  # float32 [edits]
    presence_penalty: Tensor  # float32 [edits]
    frequency_penalty: Tensor  # float32 [edits]
    drafted_tokens: Tensor  # int32 [edits]: the token drafted since the edit before, or else -1
    # int32 [any, vocab_size]: twice the times a token was generated, plus 1 if it is in the prompt
    token_counts: Tensor
    biases: Tensor  # float32 [any, vocab_size]


@dataclass(frozen=True)
class TokenMasks:
    """The tokens that some rows of logits may choose. Rows with the same mask share it."""

    rows: Tensor  # int32 [masked]: distinct rows of the logits, or NO_ROW
    mask_rows: Tensor  # int32 [masked]: rows of bits
    bits: Tensor  # int32 [any, words]: token `t` is allowed if bit `t % 32` of word `t // 32` is 1


@dataclass(frozen=True)
class Projection:
    """A linear layer as a checkpoint holds it."""

    weight: Weight
    bias: Tensor | None = None
    targets: tuple[Target, ...] = ()  # of all its outputs in order, if adapters may change it

    def layout(self) -> object:
        """A value that is equal for projections that one matrix product can compute."""
        return None if isinstance(self.weight, Tensor) else self.weight.layout()


def fuse(parts: Sequence[Projection]) -> Projection:
    """Concatenates projections of one layout along their outputs."""
    weights = [part.weight for part in parts]
    quantized = [weight for weight in weights if isinstance(weight, QuantizedWeight)]
    plain = [weight for weight in weights if isinstance(weight, Tensor)]
    bias = None
    if any(part.bias is not None for part in parts):
        bias = torch.cat(
            [torch.zeros(len(p.weight)) if p.bias is None else p.bias.cpu() for p in parts]
        )
    targets = tuple(target for part in parts for target in part.targets)
    return Projection(concatenate(quantized) if quantized else torch.cat(plain), bias, targets)


class Expert(NamedTuple):
    """One expert's gated MLP, which has no biases."""

    gate: Weight
    up: Weight
    down: Weight


class Routing(NamedTuple):
    """A token takes the `top_k` experts with the greatest logits, weighted by their softmax."""

    router: Tensor  # [experts, inputs]
    top_k: int
    normalize: bool  # whether that softmax is over those alone, and not over all the experts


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


class Attention(Protocol):
    """Paged attention over one batch, for any layer."""

    def __call__(self, layer: AttentionLayer, qkv: Tensor, /) -> Tensor:
        """Writes the batch's keys and values to the cache, and attends causally over the cache.

        A row of `qkv` is a token's query heads, key heads and value heads; it may be overwritten.
        A key or value that is not finite in the cache affects only the rows that attend to it.
        """


class KVCache(Protocol):
    """The paged keys and values of all layers."""

    blocks: Tensor  # the whole cache, indexed by block; each back end lays out a block its own way

    def copy_blocks(self, sources: Tensor, targets: Tensor, /) -> None:
        """Copies each source block to its target, in all layers. No target may also be a source."""

    def plan(
        self,
        positions: NDArray[np.int32],
        query_starts: NDArray[np.int32],
        table_starts: NDArray[np.int32],
        /,
    ) -> NDArray[np.int32]:
        """Divides a batch's attention among the kernels' programs, on the host. It may be empty.

        A back end that captures graphs reads this in place of the batch's arrays for each sequence.
        Its size must then take only a few values for each number of tokens.
        """
        return positions[:0]

    def attention(self, batch: Batch, /) -> Attention:
        """Prepares a batch once for all layers. The result is valid until the next call."""


Forward = Callable[[Tensor, Tensor, Attention], Tensor]  # token ids, positions -> hidden states


class Backend(ABC):
    """Builds a model's layers and KV cache on one device, and samples from its logits."""

    name: str
    device: torch.device
    kv_dtype: torch.dtype  # with int8, each head's key and its value have a float32 scale
    numerics: str  # describes everything about this back end that can change a result's bits
    adapters: Adapters[MatrixAdapters]
    warning: str | None = None  # for the log, if the options make it slow
    is_batch_invariant = False  # whether a row's result has the same bits in any batch
    captures_graphs = False  # if set, steps are padded to a few sizes and go to `capture`

    @abstractmethod
    def linear(
        self,
        projection: Projection,
        activation: Activation = "none",
        gate: Projection | None = None,
    ) -> Linear:
        """`activation(projection(x))`, or with a gate `activation(gate(x)) * projection(x)`."""

    def fused_linear(self, sections: Sequence[Projection]) -> Linear:
        """Several projections of one input, such as Q, K and V, with their outputs side by side.

        Neighbours of one type become one matrix product.
        """
        runs = [fuse(list(run)) for _, run in groupby(sections, Projection.layout)]
        return self.linear(runs[0]) if len(runs) == 1 else self._side_by_side(runs)

    def _side_by_side(self, sections: Sequence[Projection]) -> Linear:
        layers = [self.linear(section) for section in sections]
        return lambda x: torch.cat([layer(x) for layer in layers], dim=1)

    def _gated_apart(
        self, projection: Projection, activation: Activation, gate: Projection
    ) -> Linear:
        """A gated layer as two matrix products, which may then differ in type."""
        gate_layer = self.linear(gate, activation)
        layer = self.linear(projection)

        def gated(x: Tensor) -> Tensor:
            y = gate_layer(x)
            # Aliases, so that a recording keeps neither tensor, and their buffers can be reused.
            product, factor = y.detach(), layer(x).detach()
            self.call(lambda rows: product[rows].mul_(factor[rows]))
            return y

        return gated

    @abstractmethod
    def experts(
        self, routing: Routing, experts: Iterable[Expert], activation: Activation
    ) -> Linear:
        """A mixture of experts. A row's experts are added up in the order of their ids.

        A step reads only the experts that its rows choose, each once for all of its rows.
        """

    @abstractmethod
    def table(self, weight: Weight) -> Table:
        """An embedding table, from a `[vocab size, width]` weight."""

    @abstractmethod
    def norm(
        self, weight: Tensor, bias: Tensor | None, epsilon: float, *, feeds_linear: bool = False
    ) -> Norm:
        """A layer norm, or without a bias an RMS norm.

        If it `feeds_linear` layers only, its result may be rounded to their arithmetic.
        """

    @abstractmethod
    def kv_cache(self, shape: AttentionShape, num_blocks: int, block_size: int) -> KVCache:
        """Allocates a KV cache. It may start as garbage: unwritten slots never reach an output."""

    @abstractmethod
    def edit_logits(self, logits: Tensor, edits: LogitEdits) -> None:
        """Applies penalties and biases in place to float32 logits, `[rows, vocab_size or more]`.

        A token that has been seen gets the repetition penalty. If it has been seen or has a bias,
        it is then clamped to +-1e30 and gains `bias - (count * frequency + (count > 0) * presence)`
        where `count` is the times that it was generated. All other logits keep their bits.
        """

    @abstractmethod
    def mask_logits(self, logits: Tensor, masks: TokenMasks) -> None:
        """Sets to -inf each float32 logit that its row's mask forbids. The rest keep their bits."""

    @abstractmethod
    def sample(self, logits: Tensor, vocab_size: int, sampling: Sampling, /) -> Tensor:
        """Samples an int32 token below `vocab_size` from each row of float32 logits.

        A row whose largest logit is not finite gets -1.
        """

    @abstractmethod
    def logprobs(
        self,
        logits: Tensor,
        vocab_size: int,
        tokens: Tensor,
        top: int,
        own_tops: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Returns ids and logprobs, each `[rows, 1 + top]`: the row's token, then its top ones.

        With `own_tops`, a row may get only that many top ones. With -1 it may get nothing.
        """

    def compile(self, forward: Forward, cache: KVCache) -> Callable[[Tensor, Batch], Tensor]:
        """Returns a fast way to run `forward` on a batch. A result is valid until the next call.

        A back end may record and replay `forward`, so it must touch activations only through layers
        and `call`. Its tensors may have spare rows, which hold garbage.
        """

        def run(token_ids: Tensor, batch: Batch) -> Tensor:
            self.adapters.select(batch.adapter_slots)
            return forward(token_ids, batch.positions, cache.attention(batch))

        return run

    def tune(self, workload: Workload) -> None:  # noqa: B027
        """Chooses the fastest kernels for this device. It must come before any `capture`."""

    def check(self, workload: Workload) -> None:  # noqa: B027
        """Raises KernelMismatchError if this device gets any of the layers' kernels wrong."""

    def capture(self, run: Callable[[], Result]) -> Callable[[], Result]:
        """Captures `run` as a graph, if possible. The result replays it on the same tensors."""
        return run

    def num_kernels_compiled(self) -> int:
        """How many this process has compiled so far. Each one stalls a step for seconds."""
        return 0

    def call(self, action: Callable[[slice], object]) -> None:
        """Runs torch code in a forward pass, and in its replays. It must write results in place.

        `action` is given the rows that hold the step's tokens.
        """
        action(slice(None))

    def block_bytes(self, shape: AttentionShape, block_size: int) -> int:
        """The size of one KV cache block, over all its layers."""
        scale_bytes = 4 if self.kv_dtype == torch.int8 else 0
        head_bytes = shape.head_size * self.kv_dtype.itemsize + scale_bytes
        return 2 * shape.layers_per_block * shape.num_kv_heads * block_size * head_bytes
