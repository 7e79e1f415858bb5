"""Builds layers on the Triton kernels. Plain weights go through cuBLAS unless deterministic."""

import weakref
from collections.abc import Callable, Iterable
from functools import partial

import torch
import triton
from torch import Tensor
from torch.nn import functional

from octavo_kernels.interface import (
    Activation,
    AttentionShape,
    Backend,
    BackendUnavailableError,
    Expert,
    Linear,
    LogitEdits,
    Norm,
    Projection,
    Routing,
    Sampling,
    Table,
    TokenMasks,
    Weight,
    build_id,
    fuse,
)
from octavo_kernels.triton import adapters, cache, quantized_linear, tiles, work_lists
from octavo_kernels.triton import experts as mixtures
from octavo_kernels.triton.kernels import (
    attention,
    kv_write,
    layers,
    logit_edits,
    lora,
    quantized,
    sampling,
)
from octavo_kernels.triton.kernels import experts as expert_kernels

_ACTIVATION_TILE = 1024
_VOCAB_TILE = 2048

_compiled: list[str] = []
triton.knobs.runtime.jit_post_compile_hook = lambda **event: _compiled.append(event["repr"])


class TritonBackend(Backend):
    """Runs on an NVIDIA GPU or in Triton's interpreter. It is batch-invariant if deterministic."""

    name = "triton"
    captures_graphs = True
    adapters: adapters.TritonAdapters
    num_pivots = 8  # in each pass of top-k and top-p over a row; 16 would spill registers

    def __init__(
        self, device: torch.device, dtype: torch.dtype, kv_dtype: torch.dtype, deterministic: bool
    ) -> None:
        self.device = device
        self.dtype = dtype
        self.kv_dtype = kv_dtype
        self.is_batch_invariant = deterministic
        self._graphs: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()
        self.card = self._open_device()
        # torch's default one is shared by the whole process, and tied to the first device used.
        self._capture_stream = torch.cuda.Stream(device) if device.type == "cuda" else None  # type: ignore[no-untyped-call]
        self.adapters = adapters.TritonAdapters(device, dtype)
        kernels = (
            attention,
            expert_kernels,
            kv_write,
            layers,
            logit_edits,
            lora,
            quantized,
            sampling,
        )
        build = build_id(*kernels, adapters, cache, mixtures, quantized_linear, tiles, work_lists)
        self.numerics = (
            f"{self.card.name}, torch {torch.__version__}, triton {triton.__version__}, {dtype}, "
            f"cache {kv_dtype}, build {build}{', deterministic' if deterministic else ''}"
        )

    def _open_device(self) -> tiles.Card:
        """Checks that the kernels can run on the device, and selects it."""
        if triton.knobs.runtime.interpret:
            if torch.bfloat16 in (self.dtype, self.kv_dtype):
                raise BackendUnavailableError("Triton's interpreter gets bfloat16 wrong")
            self.captures_graphs = self.device.type == "cpu"
            return tiles.INTERPRETER
        if self.device.type != "cuda":
            raise BackendUnavailableError(
                "it needs a CUDA device, or TRITON_INTERPRET=1 to run slowly without one"
            )
        card = torch.cuda.get_device_properties(self.device)
        if card.major < 8:
            raise BackendUnavailableError(
                f"{card.name} is older than sm_80: use --backend reference"
            )
        torch.cuda.set_device(self.device.index or 0)  # Triton launches on the current device
        shared_bytes = card.shared_memory_per_block_optin  # type: ignore[attr-defined]
        return tiles.Card(card.name, card.multi_processor_count, shared_bytes)

    def _to_device(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, self.dtype, copy=True, memory_format=torch.contiguous_format)

    def linear(
        self,
        projection: Projection,
        activation: Activation = "none",
        gate: Projection | None = None,
    ) -> Linear:
        if gate and gate.layout() != projection.layout():
            return self._gated_apart(projection, activation, gate)
        fused = fuse([gate, projection]) if gate else projection
        product = self._product(fused)
        own_adapters = self.adapters.of(fused.targets)
        is_gated = gate is not None

        def multiply(x: Tensor) -> Tensor:
            y = product(x)
            if own_adapters:
                own_adapters.add_to(y, x)
            return _activate(activation, is_gated, y)

        return multiply

    def experts(
        self, routing: Routing, experts: Iterable[Expert], activation: Activation
    ) -> Linear:
        router = self._product(Projection(routing.router))
        activate = partial(_activate, activation, True)
        like = self._to_device(torch.empty(0))
        return mixtures.Experts(routing, router, experts, activate, like, self.is_batch_invariant)

    def table(self, weight: Weight) -> Table:
        return self._product(Projection(weight))

    def _product(self, projection: Projection) -> Table:
        bias = None if projection.bias is None else self._to_device(projection.bias)
        if isinstance(weight := projection.weight, Tensor):
            return _Linear(self._to_device(weight), bias, self.is_batch_invariant)
        return quantized_linear.QuantizedLinear(
            weight, bias, self.device, self.dtype, self.is_batch_invariant
        )

    def norm(
        self, weight: Tensor, bias: Tensor | None, epsilon: float, *, feeds_linear: bool = False
    ) -> Norm:
        scale = weight.to(self.device, torch.float32, copy=True)  # Gemma's are 1 plus a little
        shift = None if bias is None else bias.to(scale, copy=True)
        tile = triton.next_power_of_2(len(scale))

        def normalise(residual: Tensor, update: Tensor | None) -> Tensor:
            output = torch.empty_like(residual)
            layers.add_and_norm[(len(residual),)](
                output, residual, update, scale, shift, epsilon, len(scale), tile, num_warps=8
            )
            return output

        return normalise

    def kv_cache(
        self, shape: AttentionShape, num_blocks: int, block_size: int
    ) -> cache.TritonCache:
        dtypes = self.dtype, self.kv_dtype
        chosen = tiles.choose(self.card, shape.head_size, *dtypes, self.is_batch_invariant)
        return cache.TritonCache(self, shape, num_blocks, block_size, self.card, chosen)

    def capture(self, run: Callable[[], Tensor]) -> Callable[[], Tensor]:
        if not (stream := self._capture_stream):
            return run
        # A first run compiles its kernels, and gives this stream a cuBLAS workspace.
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            run()
        stream.synchronize()
        graph = torch.cuda.CUDAGraph()
        # All live graphs share one memory pool, which is freed with the last of them. They also
        # share that workspace, which torch may free with the first: so free them all together.
        pool = next((other.pool() for other in self._graphs), None)
        with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
            result = run()
        self._graphs.add(graph)

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay

    def num_kernels_compiled(self) -> int:
        return len(_compiled)

    def edit_logits(self, logits: Tensor, edits: LogitEdits) -> None:
        vocab_size = edits.token_counts.shape[1]
        logit_edits.edit_logits[len(edits.rows), triton.cdiv(vocab_size, _VOCAB_TILE)](
            logits,
            **vars(edits),
            WIDTH=logits.shape[1],
            VOCAB=vocab_size,
            TILE=_VOCAB_TILE,
            enable_fp_fusion=False,  # so that it rounds as the other back ends do
        )

    def mask_logits(self, logits: Tensor, masks: TokenMasks) -> None:
        width = logits.shape[1]
        logit_edits.mask_logits[len(masks.rows), triton.cdiv(width, _VOCAB_TILE)](
            logits, **vars(masks), WIDTH=width, WORDS=masks.bits.shape[1], TILE=_VOCAB_TILE
        )

    def sample(self, logits: Tensor, vocab_size: int, params: Sampling) -> Tensor:
        tokens = logits.new_empty(len(logits), dtype=torch.int32)
        sampling.sample[(len(logits),)](
            tokens,
            logits,
            params.temperature,
            params.top_k,
            params.top_p,
            params.min_p,
            params.draw,
            *_vocab_arguments(logits, vocab_size),
            self.num_pivots,
            num_warps=16,
        )
        return tokens

    def logprobs(
        self, logits: Tensor, vocab_size: int, tokens: Tensor, top: int
    ) -> tuple[Tensor, Tensor]:
        ids = logits.new_empty((len(logits), 1 + top), dtype=torch.int32)
        results = logits.new_empty(ids.shape)
        sampling.logprobs[(len(logits),)](
            ids, results, logits, tokens, top, *_vocab_arguments(logits, vocab_size), num_warps=16
        )
        return ids, results


def _activate(activation: Activation, is_gated: bool, x: Tensor) -> Tensor:
    if activation == "none" and not is_gated:
        return x
    width = x.shape[1] // (1 + is_gated)
    output = x.new_empty((len(x), width))
    layers.activate[(len(x), triton.cdiv(width, _ACTIVATION_TILE))](
        output, x, width, activation, is_gated, _ACTIVATION_TILE
    )
    return output


def _vocab_arguments(logits: Tensor, vocab_size: int) -> tuple[int, int, int]:
    """The sampling kernels' WIDTH, VOCAB and TILE."""
    return logits.shape[1], vocab_size, min(_VOCAB_TILE, triton.next_power_of_2(vocab_size))


class _Linear:
    """A weight matrix, as a linear layer or an embedding table."""

    def __init__(self, weight: Tensor, bias: Tensor | None, deterministic: bool) -> None:
        self._weight = weight
        self._bias = bias
        self._deterministic = deterministic

    def __call__(self, x: Tensor) -> Tensor:
        if not self._deterministic:
            return functional.linear(x, self._weight, self._bias)
        output = x.new_empty((len(x), len(self._weight)))
        tile, warps = tiles.product_tile(x.dtype)
        layers.multiply[tuple(triton.cdiv(size, tile) for size in output.shape)](
            output,
            x,
            self._weight,
            self._bias,
            len(x),
            *self._weight.shape,
            tile,
            num_warps=warps,
            maxnreg=255,
        )
        return output

    def lookup(self, ids: Tensor) -> Tensor:
        return functional.embedding(ids, self._weight)
