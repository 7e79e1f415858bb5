"""The class that every back end subclasses, and the errors that it may raise."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import groupby
from pathlib import Path

import torch
from torch import Tensor

from octavo_kernels.interface.block_layout import BlockLayout
from octavo_kernels.interface.cache import Batch, CacheShape, Heads, KVCache
from octavo_kernels.interface.graphs import Context, Forward, Inputs, Result, Workload
from octavo_kernels.interface.layers import (
    Activation,
    Expert,
    Linear,
    Mixture,
    Norm,
    Op,
    Pointwise,
    Projection,
    Routing,
    Table,
    Weight,
    fuse,
)
from octavo_kernels.interface.sampling import LogitEdits, TokenMasks
from octavo_kernels.lora import Adapters, MatrixAdapters, Target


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


class Backend(ABC):
    """Builds a model's layers and KV cache on one device, and samples from its logits."""

    name: str
    device: torch.device
    kv_dtype: torch.dtype  # with int8, each head's key and its value have a float32 scale
    numerics: str  # describes everything about this back end that can change a result's bits
    adapters: Adapters[MatrixAdapters]
    warning: str | None = None  # for the log, if the options make the back end slow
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

        Adjacent projections with the same layout become one matrix product.
        """
        runs = [fuse(list(run)) for _, run in groupby(sections, Projection.layout)]
        return self.linear(runs[0]) if len(runs) == 1 else self._side_by_side(runs)

    def _side_by_side(self, sections: Sequence[Projection]) -> Linear:
        layers = [self.linear(section) for section in sections]
        return lambda x: torch.cat([layer(x) for layer in layers], dim=1)

    def _gated_apart(
        self, projection: Projection, activation: Activation, gate: Projection
    ) -> Linear:
        """A gated layer as two matrix products, so that their weight types may differ."""
        gate_layer = self.linear(gate)
        layer = self.linear(projection)
        multiply = self.pointwise(activation)
        return lambda x: multiply(gate_layer(x), layer(x))

    @abstractmethod
    def experts(
        self, routing: Routing, experts: Iterable[Expert], activation: Activation
    ) -> Mixture:
        """A mixture of experts. A row's expert outputs are added in the order of the experts' ids.

        A step reads only the experts that its rows choose, and reads each of those once.
        """

    @abstractmethod
    def table(self, weight: Weight, targets: tuple[Target, ...] = ()) -> Table:
        """An embedding table, from a `[vocab size, width]` weight. Look-ups ignore adapters."""

    @abstractmethod
    def norm(
        self, weight: Tensor, bias: Tensor | None, epsilon: float, *, feeds_linear: bool = False
    ) -> Norm:
        """A layer norm, or without a bias an RMS norm.

        `feeds_linear` says that only linear layers read the result, which may then be rounded.
        """

    @abstractmethod
    def section_norm(self, weights: Sequence[Tensor], epsilon: float) -> Linear:
        """RMS norms of a row's first sections, in place. Each weight has its section's width."""

    @abstractmethod
    def pointwise(
        self, activation: Activation = "none", scale: float = 1, first_factor: int = 0
    ) -> Pointwise:
        """The factors are the columns from `first_factor` on."""

    @abstractmethod
    def kv_cache(self, shape: CacheShape, num_blocks: int, block_size: int) -> KVCache:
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
    def sample(self, logits: Tensor, vocab_size: int, samples: Tensor) -> Tensor:
        """Samples an int32 token below `vocab_size` from each row of float32 logits.

        `samples` holds a `wire.Sample` for each row, as int32 words. A row whose largest logit is
        not finite gets -1.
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

        `own_tops` lets a kernel compute only that many top tokens for each row, and nothing at all
        for a row that has -1.
        """

    def op(self, function: Op) -> Op:
        """Makes a layer out of torch code, for a step that has no kernel yet.

        `function` takes tensors with a row for each token, and returns one such tensor: a new one,
        or an argument that it has changed in place. It must treat each row alone, and never read a
        value on the host, since a graph may replay it. It is batch-invariant only if its torch
        operators are.
        """

        def run(first: Tensor, *others: Tensor) -> Tensor:
            result = function(first, *others).contiguous()
            are_floats = result.is_floating_point() and first.is_floating_point()
            return result.to(first.dtype) if are_floats else result

        return run

    def compile(self, forward: Forward, cache: KVCache) -> Callable[[Tensor, Batch], Tensor]:
        """Returns a fast way to run `forward` on a batch. A result is valid until the next call.

        A back end may record and replay `forward`, so it must touch activations only through layers
        and `op`. Its tensors may have spare rows, which hold garbage.
        """

        def run(token_ids: Tensor, batch: Batch) -> Tensor:
            self.adapters.select(batch.adapter_slots)
            return forward(Inputs(token_ids, batch.positions), Context.of(cache, batch))

        return run

    def tune(self, workload: Workload) -> None:  # noqa: B027
        """Chooses the fastest kernels for this device. It must come before any `capture`."""

    def check(self, workload: Workload) -> None:  # noqa: B027
        """Raises KernelMismatchError if this device gets any of the layers' kernels wrong."""

    def capture(self, run: Callable[[], Result]) -> Callable[[], Result]:
        """Captures `run` as a graph, if possible. The result replays it on the same tensors."""
        return run

    def num_kernels_compiled(self) -> int:
        """Counts this process's compilations so far. Each one stalls a step for seconds."""
        return 0

    def block_layout(self, shape: CacheShape, block_size: int) -> BlockLayout:
        return BlockLayout(shape, partial(self.layer_parts, block_size=block_size))

    def layer_parts(self, heads: Heads, block_size: int) -> tuple[int, int]:
        """The number and the bytes of a layer's parts of a block: its keys, and its values."""
        size = block_size * heads.num_kv_heads * self._head_bytes(heads)
        return 2, size + -size % 16  # so that every part is aligned

    def _head_bytes(self, heads: Heads) -> int:
        """One key or one value, with any scale."""
        return heads.head_size * self.kv_dtype.itemsize + 4 * (self.kv_dtype == torch.int8)
