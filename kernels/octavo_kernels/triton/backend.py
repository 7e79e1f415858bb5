"""Launches the Triton kernels. Matrix products, norms and sampling are torch's, on the device."""

import torch
import triton
from torch import Tensor

from octavo_kernels.interface import (
    AttentionShape,
    BackendUnavailableError,
    Batch,
    KVCache,
    build_id,
)
from octavo_kernels.reference import ReferenceBackend, SlotCache
from octavo_kernels.triton import kernels

_SMALLEST_DOT = 16  # tl.dot takes no smaller side


class TritonBackend(ReferenceBackend):
    name = "triton"

    def __init__(self, device: torch.device, dtype: torch.dtype, kv_dtype: torch.dtype) -> None:
        interpreted = triton.knobs.runtime.interpret
        if device.type != "cuda" and not interpreted:
            raise BackendUnavailableError(
                "it needs a CUDA device, or TRITON_INTERPRET=1 to run slowly without one"
            )
        if interpreted and torch.bfloat16 in (dtype, kv_dtype):
            raise BackendUnavailableError("Triton's interpreter gets bfloat16 wrong")
        if device.type == "cuda":
            torch.cuda.set_device(device.index or 0)  # Triton launches on the current device
        super().__init__(device, dtype, kv_dtype)
        self.numerics += f", triton {triton.__version__}, build {build_id(kernels)}"

    def kv_cache(self, shape: AttentionShape, num_blocks: int, block_size: int) -> KVCache:
        return _Cache(self, shape, num_blocks, block_size)


class _Cache(SlotCache):
    def _attend(
        self, batch: Batch, layer: int, qkv: Tensor, rotary: Tensor | None, scale: float
    ) -> Tensor:
        shape, (keys, values) = self.shape, self._slots[layer]
        heads = (shape.num_heads, shape.num_kv_heads, shape.head_size)
        head_tile = max(_SMALLEST_DOT, triton.next_power_of_2(shape.head_size))
        kernels.rotate_and_write[(len(qkv),)](
            qkv,
            keys,
            values,
            rotary,
            batch.positions,
            batch.slot_mapping,
            *heads,
            HEADS_TILE=triton.next_power_of_2(shape.num_heads + 2 * shape.num_kv_heads),
            HALF_TILE=head_tile // 2,
            ROTATE=rotary is not None,
        )
        most_rows = batch.max_query_len * shape.num_heads // shape.num_kv_heads
        row_tile = _SMALLEST_DOT if most_rows <= _SMALLEST_DOT else 64
        grid = (triton.cdiv(most_rows, row_tile), len(batch.query_starts) - 1, shape.num_kv_heads)
        output = qkv.new_empty((len(qkv), shape.num_heads * shape.head_size))
        kernels.paged_attention[grid](
            output,
            qkv,
            keys,
            values,
            batch.positions,
            batch.query_starts,
            batch.table_starts,
            batch.block_tables,
            scale,
            *heads,
            BLOCK_SIZE=self.block_size,
            HEAD_TILE=head_tile,
            ROW_TILE=row_tile,
            KEY_TILE=32,
        )
        return output
