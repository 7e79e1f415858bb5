"""Plain torch: the oracle for the other back ends, and the fallback. Not batch-invariant."""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from octavo_kernels import logit_edits
from octavo_kernels.interface import (
    Activation,
    Attention,
    AttentionLayer,
    AttentionShape,
    Backend,
    Batch,
    Expert,
    KVCache,
    Linear,
    LogitEdits,
    Norm,
    Projection,
    Routing,
    Sampling,
    Table,
    TokenMasks,
    Weight,
)
from octavo_kernels.reference_lora import TorchAdapters

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "relu": functional.relu,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}


class ReferenceBackend(Backend):
    """Runs every operation as plain torch, on any device. It dequantises weights as they load."""

    name = "reference"
    adapters: TorchAdapters

    def __init__(self, device: torch.device, dtype: torch.dtype, kv_dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        self.kv_dtype = kv_dtype
        self.adapters = TorchAdapters(device)
        hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
        self.numerics = f"{hardware}, torch {torch.__version__}, {dtype}, cache {kv_dtype}"

    def _to_device(self, weight: Weight) -> Tensor:
        tensor = weight if isinstance(weight, Tensor) else weight.dequantize()
        return tensor.to(self.device, self.dtype, copy=True)

    def linear(
        self,
        projection: Projection,
        activation: Activation = "none",
        gate: Projection | None = None,
    ) -> Linear:
        if gate is not None:
            return self._gated_apart(projection, activation, gate)
        weight = self._to_device(projection.weight)
        bias = None if projection.bias is None else self._to_device(projection.bias)
        adapters = self.adapters.of(projection.targets)

        def multiply(x: Tensor) -> Tensor:
            y = functional.linear(x, weight, bias)
            if adapters:
                adapters.add_to(y, x)
            return ACTIVATIONS[activation](y)

        return multiply

    def experts(
        self, routing: Routing, experts: Iterable[Expert], activation: Activation
    ) -> Linear:
        router = self.linear(Projection(routing.router))
        layers = [
            (
                self.linear(Projection(up), activation, Projection(gate)),
                self.linear(Projection(down)),
            )
            for gate, up, down in experts
        ]

        def mix(x: Tensor) -> Tensor:
            ids, weights = route(router(x).float(), routing)
            y = torch.zeros_like(x, dtype=torch.float32)
            for expert in sorted(set(ids.flatten().tolist())):
                rows, places = (ids == expert).nonzero(as_tuple=True)
                up, down = layers[expert]
                y[rows] += down(up(x[rows])) * weights[rows, places, None]
            return y.to(x.dtype)

        return mix

    def table(self, weight: Weight) -> Table:
        return _EmbeddingTable(self._to_device(weight))

    def norm(
        self, weight: Tensor, bias: Tensor | None, epsilon: float, *, feeds_linear: bool = False
    ) -> Norm:
        scale = weight.to(self.device, torch.float32, copy=True)
        shift = None if bias is None else bias.to(scale, copy=True)

        def normalise(residual: Tensor, update: Tensor | None) -> Tensor:
            if update is not None:
                residual += update
            x = residual.float()
            if shift is None:
                return functional.rms_norm(x, list(scale.shape), scale, epsilon).to(residual.dtype)
            return functional.layer_norm(x, scale.shape, scale, shift, epsilon).to(residual.dtype)

        return normalise

    def kv_cache(self, shape: AttentionShape, num_blocks: int, block_size: int) -> KVCache:
        return TorchCache(self, shape, num_blocks, block_size)

    def edit_logits(self, logits: Tensor, edits: LogitEdits) -> None:
        logit_edits.apply(logits, edits)

    def mask_logits(self, logits: Tensor, masks: TokenMasks) -> None:
        logit_edits.mask(logits, masks)

    def sample(self, logits: Tensor, vocab_size: int, sampling: Sampling) -> Tensor:
        logits = logits[:, :vocab_size]
        row_max, tokens = logits.max(dim=1)
        if sampling.temperature.any():
            drawn = _filter_and_sample(row_max[:, None] - logits, sampling)
            tokens = torch.where(sampling.temperature > 0, drawn, tokens)
        return torch.where(row_max.isfinite(), tokens, -1).int()

    def logprobs(
        self,
        logits: Tensor,
        vocab_size: int,
        tokens: Tensor,
        top: int,
        own_tops: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        ids = torch.cat([tokens[:, None], logits[:, :vocab_size].topk(top).indices], dim=1)
        return ids.int(), logits.log_softmax(dim=1).gather(1, ids)


def route(logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    """Each row's experts, the likeliest first, and their weights."""
    ids = logits.argsort(dim=1, descending=True, stable=True)[:, : routing.top_k]
    weights = logits.softmax(dim=1).gather(1, ids)
    return ids, weights / weights.sum(dim=1, keepdim=True) if routing.normalize else weights


class _EmbeddingTable:
    """An embedding table, which can also serve as a tied output head."""

    def __init__(self, weight: Tensor) -> None:
        self.weight = weight

    def __call__(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight)

    def lookup(self, ids: Tensor) -> Tensor:
        return self.weight[ids]


class TorchCache(KVCache):
    """A KV cache in one tensor: [layers, keys and values, blocks, slots, KV heads, head size].

    In an int8 cache, a block's codes are followed by their scales: [slots, KV heads].

    A value that is not finite is stored as zeros, and its key as NaNs. Rows that attend to it still
    come out NaN, and other rows mask the key's score. Stored as it is, the value would spoil those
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
        """Replaces the blocks with new ones. A GPU knows their number only once it has graphs."""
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
        table_starts = batch.table_starts.view(len(self.shape.group_windows), -1)[group]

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


def _filter_and_sample(gaps: Tensor, sampling: Sampling) -> Tensor:
    """Filters and samples each row, given how far each logit lies below the row's best."""
    weights = (-gaps / sampling.temperature[:, None]).exp()
    if (has_top_k := sampling.top_k > 0).any():
        weights *= _top_mask(gaps, torch.ones_like(gaps), sampling.top_k) | ~has_top_k[:, None]
    if (has_top_p := sampling.top_p < 1).any():
        target = sampling.top_p * weights.sum(dim=1)
        weights *= _top_mask(gaps, weights, target) | ~has_top_p[:, None]
    weights *= weights >= sampling.min_p[:, None]
    cumulative = weights.double().cumsum(dim=1)
    return (cumulative <= sampling.draw[:, None] * cumulative[:, -1:]).sum(dim=1)


def _top_mask(gaps: Tensor, weights: Tensor, target: Tensor) -> Tensor:
    """Marks the fewest top tokens whose weights add up to `target`, and any that tie with them.

    It bisects for the cutoff on the gaps, so nothing is sorted.
    """
    gap_bits = gaps.view(torch.int32)  # non-negative floats sort as their bits do
    too_small = torch.full_like(gap_bits[:, :1], -1)  # the largest cutoff that keeps too little
    for bit in reversed(range(31)):
        trial = too_small + (1 << bit)
        falls_short = (weights * (gap_bits <= trial)).sum(dim=1) < target
        too_small = torch.where(falls_short[:, None], trial, too_small)
    return gap_bits - 1 <= too_small
