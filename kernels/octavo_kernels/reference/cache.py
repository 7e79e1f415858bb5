"""The KV cache and attention, in torch."""

from functools import partial
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from octavo_kernels.interface.backend import Backend
from octavo_kernels.interface.cache import Attention, AttentionLayer, Batch, CacheShape, KVCache
from octavo_kernels.interface.recurrence import Recurrence
from octavo_kernels.reference.recurrence import TorchRecurrence


class TorchCache(KVCache):
    """A cache in one tensor. A layer's keys and its values are each [slots, KV heads, head size].

    In an int8 cache, the codes are followed by their scales: [slots, KV heads].

    A value that is not finite is stored as zeros, and its key as NaNs. Rows that attend to the key
    still come out NaN, and other rows mask its score. Stored unchanged, the value would spoil those
    other rows too, because their weight of 0 times infinity is NaN.
    """

    def __init__(
        self, backend: Backend, shape: CacheShape, num_blocks: int, block_size: int
    ) -> None:
        self.shape = shape
        self.block_size = block_size
        self._backend = backend
        self._layout = backend.block_layout(shape, block_size)
        self.state_blocks = self._layout.state_blocks
        self.resize(num_blocks)

    def resize(self, num_blocks: int) -> None:
        """Replaces the blocks with new ones. A GPU sizes its cache after capturing graphs."""
        backend, layout = self._backend, self._layout
        sizes = layout.num_planes, num_blocks, layout.piece_bytes
        self._storage = torch.empty(sizes, dtype=torch.uint8, device=backend.device)
        self.blocks = self._storage.view(backend.kv_dtype).movedim(1, 0)

    def copy_blocks(self, sources: Tensor, targets: Tensor) -> None:
        self._storage[:, targets] = self._storage[:, sources]

    def attention(self, batch: Batch) -> Attention:
        return partial(self._attend, batch)

    def recurrence(self, batch: Batch) -> Recurrence:
        assert self.shape.state
        pieces = self._storage.view(torch.float32)
        return TorchRecurrence(self.shape.state, pieces, batch)

    def _attend(self, batch: Batch, layer: AttentionLayer, qkv: Tensor) -> Tensor:
        heads = self.shape.layers[layer.index]
        columns, size = layer.columns(heads), heads.head_size
        rows = qkv.float()
        queries = torch.unflatten(rows[:, : columns.keys], 1, (heads.num_heads, -1))
        q = _prepared(layer, queries[..., :size], 0, batch)
        growth = torch.log1p(batch.positions // layer.growth_period)
        q = q * (1 + layer.growth * growth[:, None, None])
        group = self.shape.group_of(layer.index)
        if layer.projections != "q":
            k, v = (
                torch.unflatten(rows[:, start:], 1, (-1, size))[:, : heads.num_kv_heads]
                for start in (columns.keys, columns.values)
            )
            if layer.normalizes_values:
                v = functional.rms_norm(v, [size], None, layer.norm_epsilon)
            self.write(layer.index, batch.slots_of(group), _prepared(layer, k, 1, batch), v)
        table_starts = batch.table_starts.view(len(self.shape.kv_groups), -1)[group]

        outputs = []
        for sequence, (start, end) in enumerate(pairwise(batch.query_starts.tolist())):
            first = max(0, int(batch.positions[start]) + 1 - layer.window) if layer.window else 0
            context = torch.arange(first, int(batch.positions[end - 1]) + 1, device=qkv.device)
            blocks = batch.block_tables[table_starts[sequence] + context // self.block_size]
            cached = self.read(layer.index, blocks, context % self.block_size)
            keys, values = cached.repeat_interleave(heads.num_heads // heads.num_kv_heads, dim=2)
            scores = torch.einsum("qhd,khd->hqk", q[start:end], keys) * layer.scale
            distance = batch.positions[start:end, None] - context
            scores.masked_fill_(
                (distance < 0) | (distance >= (layer.window or len(context))), -torch.inf
            )
            if layer.sinks is not None:
                sinks = layer.sinks[:, None, None].expand(-1, end - start, 1)
                scores = torch.cat([scores, sinks], dim=2)
            weights = scores.softmax(dim=2)[..., : len(context)]
            outputs.append(torch.einsum("hqk,khd->qhd", weights, values))
        gates = queries[..., size:].sigmoid() if layer.is_gated else 1
        return (torch.cat(outputs) * gates).flatten(1).to(qkv.dtype)

    def write(self, layer: int, slots: Tensor, k: Tensor, v: Tensor) -> None:
        """Stores float32 keys and values, each [tokens, KV heads, head size]."""
        codes, scales = self._views(layer)
        where = slice(None), slots // self.block_size, slots % self.block_size
        stored = v.to(codes.dtype) if scales is None else v
        is_finite = stored.isfinite().all(dim=2, keepdim=True)
        both = torch.stack([torch.where(is_finite, k, torch.nan), torch.where(is_finite, v, 0.0)])
        if scales is not None:
            own = both.abs().amax(dim=3, keepdim=True).clamp(min=1e-30) / 127
            scales[where] = torch.where(own.isfinite(), own, torch.nan)
            both = (both / own).round()
        codes[where] = both.to(codes.dtype)

    def read(self, layer: int, blocks: Tensor, offsets: Tensor) -> Tensor:
        """The keys and then the values of those slots, in float32."""
        codes, scales = self._views(layer)
        both = codes[:, blocks, offsets].float()
        return both if scales is None else both * scales[:, blocks, offsets]

    def _parts(self, layer: int) -> Tensor:
        """A layer's bytes: [keys and values, blocks, part]."""
        plane, offset = self._layout.places[layer]
        _, size = self._backend.layer_parts(self.shape.layers[layer], self.block_size)
        return self._storage[plane : plane + 2, :, offset : offset + size]

    def _views(self, layer: int) -> tuple[Tensor, Tensor | None]:
        """Any scales follow the codes: [keys and values, blocks, slots, KV heads, head size]."""
        _, kv_heads, size = self.shape.layers[layer]
        parts, count = self._parts(layer), self.block_size * kv_heads
        sizes = self.block_size, kv_heads, -1
        codes = torch.unflatten(parts.view(self.blocks.dtype)[..., : count * size], 2, sizes)
        if codes.dtype != torch.int8:
            return codes, None
        return codes, torch.unflatten(parts.view(torch.float32)[..., -count:], 2, sizes)


def _prepared(layer: AttentionLayer, heads: Tensor, norm_row: int, batch: Batch) -> Tensor:
    """Queries or keys, after any norm and RoPE."""
    if layer.head_norms is not None:
        weight = layer.head_norms[norm_row]
        heads = functional.rms_norm(heads, [len(weight)], weight, layer.norm_epsilon)
    return heads if layer.rotary is None else _apply_rope(heads, layer.rotary[batch.rope_rows])


def _apply_rope(heads: Tensor, angles: Tensor) -> Tensor:
    cos, sin = angles[:, None].chunk(2, dim=2)
    low, high = heads[..., : angles.shape[1]].chunk(2, dim=2)
    rest = heads[..., angles.shape[1] :]
    return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=2)
