"""The KV cache and attention, in torch."""

from functools import partial
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from octavo_kernels.interface.backend import Backend
from octavo_kernels.interface.cache import Attention, AttentionLayer, AttentionShape, Batch, KVCache


class TorchCache(KVCache):
    """A KV cache in one tensor: [layers, keys and values, blocks, slots, KV heads, head size].

    In an int8 cache, a block's codes are followed by their scales: [slots, KV heads].

    A value that is not finite is stored as zeros, and its key as NaNs. Rows that attend to the key
    still come out NaN, and other rows mask its score. Stored unchanged, the value would spoil those
    other rows too, because their weight of 0 times infinity is NaN.
    """

    def __init__(
        self, backend: Backend, shape: AttentionShape, num_blocks: int, block_size: int
    ) -> None:
        self.shape = shape
        self.block_size = block_size
        self._like = torch.empty(0, dtype=backend.kv_dtype, device=backend.device)
        self.resize(num_blocks)

    def resize(self, num_blocks: int) -> None:
        """Replaces the blocks with new ones. A GPU sizes its cache after capturing graphs."""
        shape = self.shape
        heads = (self.block_size, shape.num_kv_heads)
        length = num_codes = self.block_size * shape.num_kv_heads * shape.head_size
        is_scaled = self._like.dtype == torch.int8
        if is_scaled:
            scale_bytes = 4 * self.block_size * shape.num_kv_heads
            length = (num_codes + scale_bytes + 15) // 16 * 16  # so that blocks stay aligned
        self._storage = self._like.new_empty((shape.layers_per_block, 2, num_blocks, length))
        self.blocks = self._storage.movedim(2, 0)
        self._slots = torch.unflatten(self._storage[..., :num_codes], 3, (*heads, -1))
        self._scales = None
        if is_scaled:
            scales = self._storage[..., -scale_bytes:].view(torch.float32)
            self._scales = torch.unflatten(scales, 3, (*heads, 1))

    def copy_blocks(self, sources: Tensor, targets: Tensor) -> None:
        self.blocks[targets] = self.blocks[sources]

    def attention(self, batch: Batch) -> Attention:
        return partial(self._attend, batch)

    def _attend(self, batch: Batch, layer: AttentionLayer, qkv: Tensor) -> Tensor:
        heads = [self.shape.num_heads, self.shape.num_kv_heads, self.shape.num_kv_heads]
        q, k, v = torch.split(qkv.float().view(len(qkv), -1, self.shape.head_size), heads, dim=1)
        if layer.head_norms is not None:
            q = functional.rms_norm(q, [q.shape[2]], layer.head_norms[0], layer.norm_epsilon)
            k = functional.rms_norm(k, [k.shape[2]], layer.head_norms[1], layer.norm_epsilon)
        if layer.rotary is not None:
            q, k = (_apply_rope(each, layer.rotary[batch.rope_rows]) for each in (q, k))
        group, index = self.shape.places[layer.index]
        self.write(index, batch.slots_of(group), k, v)
        table_starts = batch.table_starts.view(len(self.shape.kv_groups), -1)[group]

        outputs = []
        for sequence, (start, end) in enumerate(pairwise(batch.query_starts.tolist())):
            first = max(0, int(batch.positions[start]) + 1 - layer.window) if layer.window else 0
            context = torch.arange(first, int(batch.positions[end - 1]) + 1, device=qkv.device)
            blocks = batch.block_tables[table_starts[sequence] + context // self.block_size]
            cached = self.read(index, blocks, context % self.block_size)
            keys, values = cached.repeat_interleave(heads[0] // heads[1], dim=2)
            scores = torch.einsum("qhd,khd->hqk", q[start:end], keys) * layer.scale
            distance = batch.positions[start:end, None] - context
            scores.masked_fill_(
                (distance < 0) | (distance >= (layer.window or len(context))), -torch.inf
            )
            outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(dim=2), values))
        return torch.cat(outputs).flatten(1).to(qkv.dtype)

    def write(self, layer: int, slots: Tensor, k: Tensor, v: Tensor) -> None:
        """Stores float32 keys and values, each [tokens, KV heads, head size]."""
        where = layer, slice(None), slots // self.block_size, slots % self.block_size
        stored = v.to(self._slots.dtype) if self._scales is None else v
        is_finite = stored.isfinite().all(dim=2, keepdim=True)
        both = torch.stack([torch.where(is_finite, k, torch.nan), torch.where(is_finite, v, 0.0)])
        if self._scales is not None:
            scales = both.abs().amax(dim=3, keepdim=True).clamp(min=1e-30) / 127
            self._scales[where] = torch.where(scales.isfinite(), scales, torch.nan)
            both = (both / scales).round()
        self._slots[where] = both.to(self._slots.dtype)

    def read(self, layer: int, blocks: Tensor, offsets: Tensor) -> Tensor:
        """The keys and then the values of those slots, in float32."""
        both = self._slots[layer][:, blocks, offsets].float()
        return both if self._scales is None else both * self._scales[layer][:, blocks, offsets]


def _apply_rope(heads: Tensor, angles: Tensor) -> Tensor:
    cos, sin = angles[:, None].chunk(2, dim=2)
    low, high = heads[..., : angles.shape[1]].chunk(2, dim=2)
    rest = heads[..., angles.shape[1] :]
    return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=2)
