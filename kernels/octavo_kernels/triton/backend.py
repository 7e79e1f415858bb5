"""Builds layers on the Triton kernels, tunes them for the card, and checks them there."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import structlog
import torch
import triton
from torch import Tensor

from octavo_kernels.interface.backend import Backend, BackendUnavailableError, build_id
from octavo_kernels.interface.cache import CacheShape, Heads
from octavo_kernels.interface.graphs import Result, Workload
from octavo_kernels.interface.layers import (
    Activation,
    Expert,
    Linear,
    Mixture,
    Norm,
    Pointwise,
    Projection,
    Routing,
    Table,
    Weight,
    fuse,
)
from octavo_kernels.interface.sampling import LogitEdits, TokenMasks
from octavo_kernels.lora import Target
from octavo_kernels.triton import attention_tiles, card
from octavo_kernels.triton.adapters import TritonAdapters
from octavo_kernels.triton.cache import TritonCache
from octavo_kernels.triton.checks.suite import CheckSuite
from octavo_kernels.triton.experts import Experts
from octavo_kernels.triton.kernels import logit_edits, sampling
from octavo_kernels.triton.linear import TritonLinear
from octavo_kernels.triton.products import Launcher
from octavo_kernels.triton.rowwise import SectionNorm, TritonNorm, TritonPointwise
from octavo_kernels.triton.stopwatch import stopwatch
from octavo_kernels.triton.tuning import Tuner
from octavo_kernels.triton.tuning_record import TuningRecord

log = structlog.get_logger()

_VOCAB_TILE = 2048

_compiled: list[str] = []
triton.knobs.runtime.jit_post_compile_hook = lambda **event: _compiled.append(event["repr"])


class TritonBackend(Backend):
    """Runs on an NVIDIA GPU or in Triton's interpreter. It is batch-invariant if deterministic."""

    name = "triton"
    captures_graphs = True
    adapters: TritonAdapters
    num_pivots = 8  # in each pass of top-k and top-p over a row; 16 would spill registers

    def __init__(
        self, device: torch.device, dtype: torch.dtype, kv_dtype: torch.dtype, deterministic: bool
    ) -> None:
        self.device = device
        self.dtype = dtype
        self.kv_dtype = kv_dtype
        self.is_batch_invariant = deterministic
        self._graphs: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()
        self.card = card.open_card(device)
        if self.card.is_interpreter:
            if torch.bfloat16 in (dtype, kv_dtype):
                raise BackendUnavailableError("Triton's interpreter gets bfloat16 wrong")
            self.captures_graphs = device.type == "cpu"
        # torch's default capture stream is shared by the process, and tied to the first device.
        self._capture_stream = torch.cuda.Stream(device) if device.type == "cuda" else None  # type: ignore[no-untyped-call]
        like = torch.empty(0, device=device, dtype=dtype)
        self.launcher = Launcher(self.card, like, deterministic)
        self.adapters = TritonAdapters(self.card, like)
        self._checks = CheckSuite(self, self.launcher)
        self._one_tile_heads: set[Heads] = set()  # see `tune`
        build = build_id(*sorted(Path(__file__).parent.rglob("*.py")))
        self.numerics = (
            f"{self.card.name}, torch {torch.__version__}, triton {triton.__version__}, {dtype}, "
            f"cache {kv_dtype}, build {build}{', deterministic' if deterministic else ''}"
        )

    def linear(
        self,
        projection: Projection,
        activation: Activation = "none",
        gate: Projection | None = None,
    ) -> Linear:
        if gate and gate.layout() != projection.layout():
            return self._gated_apart(projection, activation, gate)
        fused = self._on_device(fuse([gate, projection]) if gate else projection)
        adapters = self.adapters.of(fused.targets)
        layer = TritonLinear(self.launcher, fused, activation, gate is not None, adapters)
        self._checks.add_linear(layer, fused)
        return layer

    def experts(
        self, routing: Routing, experts: Iterable[Expert], activation: Activation
    ) -> Mixture:
        held = [Expert._make(map(self._on_device, each)) for each in experts]
        layer = Experts(self.launcher, routing, held, activation)
        self._checks.add_experts(layer, routing, held, activation)
        return layer

    def _on_device(self, projection: Projection) -> Projection:
        return replace(projection, weight=projection.weight.to(self.device))

    def table(self, weight: Weight, targets: tuple[Target, ...] = ()) -> Table:
        projection = Projection(weight.to(self.device), targets=targets)
        adapters = self.adapters.of(targets)
        table = TritonLinear(self.launcher, projection, adapters=adapters, is_table=True)
        self._checks.add_linear(table, projection)
        return table

    def norm(
        self, weight: Tensor, bias: Tensor | None, epsilon: float, *, feeds_linear: bool = False
    ) -> Norm:
        scale = weight.to(self.device, torch.float32, copy=True)
        shift = None if bias is None else bias.to(scale, copy=True)
        layer = TritonNorm(self.card, scale, shift, epsilon)
        self._checks.add_norm(layer, weight, bias, epsilon)
        return layer

    def section_norm(self, weights: Sequence[Tensor], epsilon: float) -> Linear:
        layer = SectionNorm(self.card, weights, epsilon, self.device)
        self._checks.add_section_norm(layer, weights, epsilon)
        return layer

    def pointwise(
        self, activation: Activation = "none", scale: float = 1, first_factor: int = 0
    ) -> Pointwise:
        self._checks.add_pointwise(activation)
        return TritonPointwise(self.card, activation, scale, first_factor)

    def kv_cache(self, shape: CacheShape, num_blocks: int, block_size: int) -> TritonCache:
        tiles = {heads: self._attention_tiles(heads) for heads in shape.layers}
        return TritonCache(self, shape, num_blocks, block_size, self.card, tiles)

    def _attention_tiles(self, heads: Heads) -> attention_tiles.Tiles:
        dtypes = self.dtype, self.kv_dtype
        tiles = attention_tiles.choose(self.card, heads.head_size, *dtypes, self.is_batch_invariant)
        return tiles._replace(prefill=None) if heads in self._one_tile_heads else tiles

    def tune(self, workload: Workload) -> None:
        record = TuningRecord(f"{self.numerics}, driver {self.card.driver}")
        Tuner(self.launcher, workload, partial(stopwatch, self.capture)).tune(record)
        # The decode tile defines deterministic attention. Test whether the prefill tile agrees.
        for heads, check in self._checks.attention(workload) if self.is_batch_invariant else ():
            if heads not in self._one_tile_heads and not check.tiles_agree():
                log.warning(
                    "attention's large tile gives other bits, so prompts take the small one"
                )
                self._one_tile_heads.add(heads)

    def check(self, workload: Workload) -> None:
        self._checks.run(workload)

    def capture(self, run: Callable[[], Result]) -> Callable[[], Result]:
        if not (stream := self._capture_stream):
            return run
        # A first run compiles its kernels, and gives this stream a cuBLAS workspace.
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            run()
        stream.synchronize()
        graph = torch.cuda.CUDAGraph()
        # All live graphs share one memory pool, which is freed with the last of them. They also
        # share that workspace, which torch may free with any graph: so once one graph is freed,
        # no other may be replayed.
        pool = next((other.pool() for other in self._graphs), None)
        with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
            result = run()
        self._graphs.add(graph)

        def replay() -> Result:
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

    def sample(self, logits: Tensor, vocab_size: int, samples: Tensor) -> Tensor:
        tokens = logits.new_empty(len(logits), dtype=torch.int32)
        sizes = *_vocab_arguments(logits, vocab_size), self.num_pivots
        sampling.sample[(len(logits),)](tokens, logits, samples, *sizes, num_warps=16)
        return tokens

    def logprobs(
        self,
        logits: Tensor,
        vocab_size: int,
        tokens: Tensor,
        top: int,
        own_tops: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        ids = logits.new_empty((len(logits), 1 + top), dtype=torch.int32)
        results = logits.new_empty(ids.shape)
        tops = ids.new_full((len(ids),), top) if own_tops is None else own_tops
        sampling.logprobs[(len(logits),)](
            ids,
            results,
            logits,
            tokens,
            tops,
            top,
            *_vocab_arguments(logits, vocab_size),
            num_warps=16,
        )
        return ids, results


def _vocab_arguments(logits: Tensor, vocab_size: int) -> tuple[int, int, int]:
    """The sampling kernels' WIDTH, VOCAB and TILE."""
    return logits.shape[1], vocab_size, min(_VOCAB_TILE, triton.next_power_of_2(vocab_size))
