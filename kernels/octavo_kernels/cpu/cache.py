"""The paged cache of the C++ kernels."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from octavo_kernels.cpu import _native, memory
from octavo_kernels.cpu.packing import DTYPES
from octavo_kernels.cpu.tape import Tape
from octavo_kernels.host_arrays import array_of
from octavo_kernels.interface.block_layout import BlockLayout
from octavo_kernels.interface.cache import (
    Attention,
    AttentionLayer,
    Batch,
    CacheShape,
    KVCache,
    window_of,
)
from octavo_kernels.interface.recurrence import DeltaLayer, Recurrence


class PagedCache(KVCache):
    """A plane is one KV head of a layer. `output_dtype` gives a result's type from its width."""

    def __init__(
        self,
        runtime: _native.Runtime,
        tape: Tape,
        dtype: torch.dtype,
        output_dtype: Callable[[int], torch.dtype],
        shape: CacheShape,
        layout: BlockLayout,
        num_blocks: int,
        block_size: int,
    ) -> None:
        self._tape = tape
        self._output_dtype = output_dtype
        self._places = layout.places
        self.shape = shape
        self.block_size = block_size
        self.state_blocks = layout.state_blocks
        size = num_blocks * layout.block_bytes
        data = memory.allocate(size + _native.CACHE_PADDING)
        pieces = data[:size].view(layout.num_planes, num_blocks, -1)
        self._pieces = pieces.numpy()
        self.blocks = pieces.view(dtype).movedim(1, 0)
        sizes = num_blocks, block_size, layout.piece_bytes
        self._attention = _native.PagedAttention(runtime, data.numpy(), DTYPES[dtype], *sizes)
        for group, heads in shape.readers:
            self._attention.add_reader(group, window_of(shape.kv_groups[group]), *heads)
        if state := shape.state:
            self._recurrence = _native.PagedRecurrence(
                runtime,
                self._pieces.view(np.float32),
                state.num_layers,
                state.num_key_heads,
                state.heads_per_key,
                state.key_size,
                state.value_size,
                state.num_taps,
                state.num_slots,
                state.slot_floats,
                state.matrix_floats,
                state.layer_floats,
            )

    def copy_blocks(self, sources: Tensor, targets: Tensor) -> None:
        # numpy copies contiguous spans, where torch goes value by value.
        for source, target in zip(sources.tolist(), targets.tolist(), strict=True):
            self._pieces[:, target] = self._pieces[:, source]

    def attention(self, batch: Batch) -> Attention:
        self._attention.set_batch(
            array_of(batch.positions),
            array_of(batch.rope_rows),
            array_of(batch.slot_mapping),
            array_of(batch.query_starts),
            array_of(batch.table_starts),
            array_of(batch.block_tables),
        )
        return self._attend

    def recurrence(self, batch: Batch) -> Recurrence:
        assert batch.states is not None
        self._recurrence.set_batch(array_of(batch.states), array_of(batch.block_tables))
        return self._recur

    def _attend(self, layer: AttentionLayer, qkv: Tensor) -> Tensor:
        heads = self.shape.layers[layer.index]
        y = self._output(qkv, heads.num_heads * heads.head_size)
        kernel = self._attention.attend(
            self.shape.reader_of(layer.index),
            *self._places[layer.index],
            layer.columns(heads),
            layer.scale,
            _floats(layer.rotary),
            layer.window,
            _floats(layer.head_norms),
            layer.norm_epsilon,
            layer.normalizes_values,
            _floats(layer.sinks),
            layer.growth,
            layer.growth_period,
            qkv.numpy(),
            array_of(y),
        )
        self._tape.call(kernel)
        return y

    def _recur(self, layer: DeltaLayer, inputs: Tensor) -> Tensor:
        y = self._output(inputs, len(layer.rates) * len(layer.norm))
        weights = layer.taps.numpy(), layer.rates.numpy(), layer.biases.numpy(), layer.norm.numpy()
        kernel = self._recurrence.recur(
            layer.index, layer.parts, *weights, layer.norm_epsilon, inputs.numpy(), array_of(y)
        )
        self._tape.call(kernel)
        return y

    def _output(self, like: Tensor, width: int) -> Tensor:
        return self._tape.output(len(like), width, self._output_dtype(width))


def _floats(tensor: Tensor | None) -> NDArray[np.float32] | None:
    return None if tensor is None else tensor.numpy()
