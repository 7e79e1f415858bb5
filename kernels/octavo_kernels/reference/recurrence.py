"""The gated delta rule, in torch."""

import torch
from torch import Tensor
from torch.nn import functional

from octavo_kernels.interface.cache import Batch
from octavo_kernels.interface.recurrence import (
    LENGTH_EPSILON,
    DeltaLayer,
    Save,
    StateChunk,
    StateShape,
)


class TorchRecurrence:
    """One batch's recurrence. `pieces` is the whole cache as float32: [planes, blocks, piece]."""

    def __init__(self, shape: StateShape, pieces: Tensor, batch: Batch) -> None:
        assert batch.states is not None
        self._shape = shape
        self._pieces = pieces
        self._tables = batch.block_tables
        length = int(batch.states[0])
        chunks, saves = batch.states[1 : 1 + length], batch.states[1 + length :]
        self._chunks = list(
            map(StateChunk._make, chunks.view(-1, len(StateChunk._fields)).tolist())
        )
        self._saves = list(map(Save._make, saves.view(-1, len(Save._fields)).tolist()))

    def __call__(self, layer: DeltaLayer, inputs: Tensor) -> Tensor:
        shape = self._shape
        heads = torch.arange(shape.num_key_heads)[:, None]
        *parts, gates = (
            inputs.float()[:, start + heads * stride + torch.arange(size)]
            for (start, stride), size in zip(layer.parts, shape.part_sizes, strict=True)
        )
        slots = torch.cat(parts, dim=2)  # [tokens, key heads, slot]
        outputs = torch.cat([self._run(layer, chunk, slots) for chunk in self._chunks])
        outputs = functional.rms_norm(outputs, [shape.value_size], layer.norm, layer.norm_epsilon)
        return (outputs.flatten(1) * functional.silu(gates).flatten(1)).to(inputs.dtype)

    def _run(self, layer: DeltaLayer, chunk: StateChunk, slots: Tensor) -> Tensor:
        """Returns the chunk's outputs before their norm: [tokens, value heads, value size]."""
        shape = self._shape
        first = min(chunk.start, chunk.position)
        oldest = first + 1 - shape.num_taps
        own = slots[chunk.first_token :][: chunk.end - chunk.start]
        held = range(max(0, oldest), chunk.start)
        earlier = self._pieces[self._ring(layer, chunk.table, held)]
        known = functional.pad(torch.cat([earlier, own]), (0, 0, 0, 0, held.start - oldest, 0))
        queries, keys, values, betas, decays = self._convolved(layer, known)

        matrices = own.new_zeros((shape.num_value_heads, shape.key_size, shape.value_size))
        if chunk.position:
            matrices = self._pieces[self._matrices(layer, chunk.table)]
        outputs = []
        for row, position in enumerate(range(first, chunk.end + 1)):
            for save in self._saves[chunk.first_save : chunk.end_save]:
                if save.position == position:
                    self._pieces[self._matrices(layer, save.table)] = matrices
                    end = chunk.end if save.table == chunk.table else position
                    kept = range(max(held.start, end - shape.num_slots), end)
                    ring = self._ring(layer, save.table, kept)
                    self._pieces[ring] = known[kept.start - oldest : end - oldest]
            if chunk.position <= position < chunk.end:
                matrices = matrices * decays[row, :, :, None]
                delta = betas[row] * (values[row] - (keys[row, :, :, None] * matrices).sum(dim=1))
                matrices = matrices + keys[row, :, :, None] * delta[:, None]
            if chunk.start <= position < chunk.end:
                outputs.append((queries[row, :, :, None] * matrices).sum(dim=1))
        return torch.stack(outputs) / float(shape.key_size**0.5)

    def _convolved(self, layer: DeltaLayer, slots: Tensor) -> list[Tensor]:
        """The queries, keys, values, betas and decays, each [tokens, value heads, any]."""
        shape = self._shape
        windows = slots[..., : layer.taps.shape[2]].unfold(0, shape.num_taps, 1)
        mixed = functional.silu((windows * layer.taps.transpose(1, 2)).sum(dim=3))
        both = torch.cat([mixed, slots[shape.num_taps - 1 :, :, mixed.shape[2] :]], dim=2)
        *vectors, values, betas, steps = torch.split(both, list(shape.part_sizes[:-1]), dim=2)
        vectors = [x * (x.square().sum(2, keepdim=True) + LENGTH_EPSILON).rsqrt() for x in vectors]
        decays = torch.exp(-layer.rates * functional.softplus(steps.flatten(1) + layer.biases))
        by_head = len(both), shape.num_value_heads, -1
        return [
            *(each.repeat_interleave(shape.heads_per_key, dim=1) for each in vectors),
            *(each.reshape(by_head) for each in (values, betas.sigmoid(), decays)),
        ]

    def _matrices(self, layer: DeltaLayer, table: int) -> tuple[Tensor, ...]:
        shape = self._shape
        floats = torch.arange(shape.num_value_heads * shape.matrix_floats)
        matrices = floats.view(shape.num_value_heads, shape.key_size, -1)[..., : shape.value_size]
        return self._where(layer, table, matrices)

    def _ring(self, layer: DeltaLayer, table: int, positions: range) -> tuple[Tensor, ...]:
        """Where those positions' inputs are: [positions, key heads, slot]."""
        shape = self._shape
        floats = torch.arange(shape.num_value_heads * shape.matrix_floats, shape.layer_floats)
        rings = floats.view(shape.num_key_heads, shape.num_slots, -1).transpose(0, 1)
        slots = [position % shape.num_slots for position in positions]
        return self._where(layer, table, rings[slots, :, : sum(shape.part_sizes[:-1])])

    def _where(self, layer: DeltaLayer, table: int, floats: Tensor) -> tuple[Tensor, ...]:
        """The indexes in `pieces` of some of a layer's floats."""
        num_planes, _, piece_floats = self._pieces.shape
        floats = floats.to(self._pieces.device) + layer.index * self._shape.layer_floats
        piece = floats // piece_floats
        return piece % num_planes, self._tables[table + piece // num_planes], floats % piece_floats
