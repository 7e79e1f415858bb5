"""Checks of attention and of the writes to the KV cache."""

from collections.abc import Hashable
from dataclasses import replace
from functools import partial
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from octavo_common.cache_specs import FullAttention, SlidingWindow
from octavo_common.integers import cdiv
from octavo_kernels.interface.backend import Backend
from octavo_kernels.interface.cache import AttentionLayer, Batch, CacheShape, Heads
from octavo_kernels.reference.cache import TorchCache
from octavo_kernels.triton.cache import TritonCache
from octavo_kernels.triton.card import Card
from octavo_kernels.triton.checks.comparison import Comparison, has_same_bits

_CONTEXT = 1500  # long enough that both tiles split it
_INTERPRETED_CONTEXT = 140  # just over one fixed segment
_CHUNK = 18  # tokens: more than a decode's tile holds

Chunk = tuple[int, int, int]  # a sequence, and the start and end of a range of its positions


def variant_of(layer: AttentionLayer) -> tuple[Hashable, ...]:
    """A value that is equal for layers that launch the same kernels, if their heads are equal."""
    shapes = [
        getattr(each, "shape", None) for each in (layer.rotary, layer.head_norms, layer.sinks)
    ]
    return *shapes, layer.window > 0, layer.projections


class AttentionCheck:
    """One kind of layer, on a small cache of its own, in which three sequences have a context.

    RoPE tables and norms are random, since a real model's can make the softmax too sharp to
    compare.
    """

    def __init__(
        self,
        compare: Comparison,
        card: Card,
        heads: Heads,
        layer: AttentionLayer,
        block_size: int,
    ) -> None:
        self._compare = compare
        self._block_size = block_size
        self._context = context = _INTERPRETED_CONTEXT if card.is_interpreter else _CONTEXT
        window = min(layer.window, context * 2 // 3)
        spec = SlidingWindow(window) if window else FullAttention()
        self._shape = CacheShape((heads,), (spec,))
        rotary = norms = sinks = None
        if layer.rotary is not None:
            angles = 3 * compare.random(context, layer.rotary.shape[1] // 2).float()
            rotary = torch.cat([angles.cos(), angles.sin()], dim=1)
        if layer.head_norms is not None:
            norms = 1 + compare.random(2, heads.head_size).float() / 4
        if layer.sinks is not None:
            sinks = 5 + compare.random(heads.num_heads).float()
        self._layer = replace(
            layer,
            index=0,
            scale=2 / heads.head_size**0.5,
            rotary=rotary,
            window=window,
            head_norms=norms,
            sinks=sinks,
            growth_period=min(layer.growth_period, context // 3),
        )
        self._case = f"{heads.num_heads} heads of {heads.head_size}, {heads.num_kv_heads} KV heads"
        self._case += ", a window" * bool(window)
        count = cdiv(context, block_size)
        self._tables = np.random.default_rng(0).permutation(3 * count).reshape(3, count)
        self._chunks = [(0, context - _CHUNK, context), (1, context - 1, context), (2, 0, 2)]
        self._qkv = compare.random(_CHUNK + 3, layer.columns(heads).width)

    def __call__(self) -> None:
        compare = self._compare
        kv_dtype = compare.backend.kv_dtype
        ours, reference = map(self._filled, (compare.backend, compare.reference))
        batch = self._batch(ours, self._chunks)
        expected = reference.attention(batch)(self._layer, self._qkv.float())
        where = 0, batch.slot_mapping // self._block_size, batch.slot_mapping % self._block_size

        def attend() -> Tensor:
            return ours.attention(batch)(self._layer, self._qkv.clone())

        def written() -> Tensor:
            attend()
            return ours.read(*where).flatten(0, 2)

        stored = reference.read(*where).flatten(0, 2)
        compare.close("rope_and_write", self._case, written, stored, kv_dtype)
        # Long contexts give small outputs.
        sizes = expected.square().mean(dim=1, keepdim=True).sqrt()
        compare.close(
            "paged_attention", self._case, lambda: attend() / sizes, expected / sizes, kv_dtype
        )
        if compare.backend.is_batch_invariant:
            compare.invariant("paged_attention", self._case, *self._alone_and_in_prompt())

        def copied() -> Tensor:
            ours.blocks[1].zero_()
            ours.copy_blocks(*ids)
            return ours.blocks[1].view(torch.uint8)

        ids = compare.ints([0]), compare.ints([1])
        compare.equal("copy_blocks", self._case, copied, ours.blocks[0].view(torch.uint8).clone())

    def tiles_agree(self) -> bool:
        """Whether this card gives the prefill tile the same float32 bits as the decode tile."""
        return has_same_bits(*self._alone_and_in_prompt())

    def _alone_and_in_prompt(self) -> tuple[Tensor, Tensor]:
        """The float32 results of the first chunk's last token."""
        cache = self._filled(self._compare.backend)
        assert isinstance(cache, TritonCache)
        attend = partial(cache.attention, dtype=torch.float32)
        row = slice(_CHUNK - 1, _CHUNK)
        in_prompt = attend(self._batch(cache, self._chunks))(self._layer, self._qkv.clone())[row]
        last = self._batch(cache, [(0, self._context - 1, self._context)])
        return attend(last)(self._layer, self._qkv[row].clone()), in_prompt

    def _filled(self, backend: Backend) -> TorchCache:
        shape = self._shape
        cache = backend.kv_cache(shape, self._tables.size, self._block_size)
        assert isinstance(cache, TorchCache)
        cache.blocks.zero_()
        count = self._tables.size * self._block_size
        both = self._compare.random(2, count, *shape.layers[0][1:], seed=1)
        cache.write(0, torch.arange(count, device=backend.device), *both.float())
        return cache

    def _batch(self, cache: TorchCache, chunks: list[Chunk]) -> Batch:
        size = self._block_size
        positions = np.concatenate([np.arange(start, end) for _, start, end in chunks])
        owners = np.concatenate([np.full(end - start, own) for own, start, end in chunks])
        slots = self._tables[owners, positions // size] * size + positions % size
        starts = np.array([0, *accumulate(end - start for _, start, end in chunks)], np.int32)
        table_starts = np.array([own * self._tables.shape[1] for own, _, _ in chunks], np.int32)
        plan = cache.plan(positions.astype(np.int32), starts, table_starts)
        ints = self._compare.ints
        return Batch(
            positions=ints(positions),
            rope_rows=ints(positions),
            adapter_slots=None,
            states=None,
            slot_mapping=ints(slots).long(),
            query_starts=ints(starts),
            table_starts=ints(table_starts),
            block_tables=ints(self._tables.flatten()),
            plan=None if plan is None else ints(plan),
        )
