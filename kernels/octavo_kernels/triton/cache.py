"""The KV cache on a GPU: chooses tiles and splits, and launches attention."""

import torch
import triton
from torch import Tensor

from octavo_kernels.interface import AttentionLayer, AttentionShape, Backend, Batch
from octavo_kernels.reference import TorchCache
from octavo_kernels.triton.kernels import attention, kv_write

_MIN_DOT_SIZE = 16  # the smallest dimension that tl.dot accepts
_KV_WRITE_HEADS = 16  # heads for each program of rope_and_write
_PROGRAMS_PER_SM = 4
_MAX_SPLITS = 16
_16_BIT_DTYPES = ({torch.float16}, {torch.bfloat16})


class TritonCache(TorchCache):
    """A TorchCache whose writes, copies and attention run as Triton kernels."""

    def __init__(
        self,
        backend: Backend,
        shape: AttentionShape,
        num_blocks: int,
        block_size: int,
        deterministic: bool,
    ) -> None:
        super().__init__(backend, shape, num_blocks, block_size)
        self._deterministic = deterministic
        num_sms = 3  # for the interpreter: few, but enough that small batches split
        if backend.device.type == "cuda":
            num_sms = torch.cuda.get_device_properties(backend.device).multi_processor_count
        self._programs_to_fill = _PROGRAMS_PER_SM * num_sms
        self._heads = (shape.num_heads, shape.num_kv_heads, shape.head_size)
        self._head_tile = max(_MIN_DOT_SIZE, triton.next_power_of_2(shape.head_size))

    def copy_blocks(self, sources: Tensor, targets: Tensor) -> None:
        num_blocks, num_layers, _, block_values = self.blocks.shape
        kv_write.copy_blocks[(len(sources), 2 * num_layers)](
            self._storage, sources, targets, num_blocks, block_values, TILE=2048
        )

    def _attend(self, batch: Batch, layer: AttentionLayer, qkv: Tensor) -> Tensor:
        num_heads, num_kv_heads, head_size = self._heads
        group, index = self.shape.places[layer.index]
        slots, table_starts = batch.of_group(group)
        keys, values = self._slots[index]
        scales = (None, None) if self._scales is None else self._scales[index].unbind()
        layout = {"BLOCK_SIZE": self.block_size, "BLOCK_STRIDE": self._storage.shape[3]}
        kv_write.rope_and_write[(len(qkv), triton.cdiv(num_heads + num_kv_heads, _KV_WRITE_HEADS))](
            qkv,
            keys,
            values,
            *scales,
            layer.rotary,
            layer.head_norms,
            batch.rope_rows,
            slots,
            layer.norm_epsilon,
            *self._heads,
            **layout,
            ROTARY_SIZE=head_size if layer.rotary is None else layer.rotary.shape[1],
            HEADS_TILE=_KV_WRITE_HEADS,
            HALF_TILE=self._head_tile // 2,
            enable_fp_fusion=False,  # so a key rounds into the cache as on the other back ends
        )

        num_sequences = len(batch.query_starts) - 1
        num_rows = len(qkv) * num_heads
        is_decode = batch.max_query_len == 1
        # Large heads and float32 or mixed dtypes would overflow the registers or shared memory.
        dtypes = {qkv.dtype, keys.dtype} - {torch.int8}
        needs_small_tiles = self._head_tile > 128 or dtypes not in _16_BIT_DTYPES
        row_tile = _MIN_DOT_SIZE if is_decode or self._deterministic or needs_small_tiles else 64
        needs_more_warps = (
            self._deterministic or needs_small_tiles or row_tile * self._head_tile > 64 * 64
        )
        num_splits = self._num_splits(num_sequences) if is_decode else 1
        output = qkv.new_empty((len(qkv), num_heads * head_size))
        num_partials = num_rows * num_splits if num_splits > 1 else 1
        partials = [qkv.new_empty((num_partials, n), dtype=torch.float32) for n in (head_size, 2)]
        # With FMA fusion on, the two kernels might round the same merge differently.
        fusion = {"enable_fp_fusion": not self._deterministic}
        tiles = num_rows // num_kv_heads // row_tile + num_sequences
        attention.paged_attention[(tiles, num_kv_heads, num_splits)](
            output,
            *partials,
            qkv,
            keys,
            values,
            *scales,
            batch.positions,
            batch.query_starts,
            table_starts,
            batch.block_tables,
            num_sequences,
            num_splits,
            layer.window,
            layer.scale,
            *self._heads,
            **layout,
            HEAD_TILE=self._head_tile,
            ROW_TILE=row_tile,
            KEY_TILE=32 if needs_small_tiles else 64,
            FIXED_SEGMENTS=self._deterministic,
            num_warps=8 if needs_more_warps else 4,  # with 4, those variants spill registers
            maxnreg=255,  # otherwise ptxas picks a lower limit, and spills
            num_stages=3,
            **fusion,
        )
        if num_splits > 1:
            attention.merge_splits[(triton.cdiv(num_rows, 4),)](
                output, *partials, num_rows, num_splits, head_size, self._head_tile, 4, **fusion
            )
        return output

    def _num_splits(self, num_sequences: int) -> int:
        """How many programs share each context, so that a small decode batch fills the GPU.

        It depends on the batch's size and not on its lengths, so a CUDA graph's grid stays valid.
        """
        wanted = self._programs_to_fill // (num_sequences * self.shape.num_kv_heads)
        if wanted < 2:
            return 1
        return (
            int(attention.NUM_FIXED_SEGMENTS) if self._deterministic else min(wanted, _MAX_SPLITS)
        )
