"""LoRA adapters on a GPU.

Each adapter takes memory when it is loaded, and only for its own rank.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
import triton
from torch import Tensor
from torch.nn import functional

from octavo_kernels.lora import MAX_RANK, Adapters, LoraWeights, Target
from octavo_kernels.triton.card import Card
from octavo_kernels.triton.kernels import lora
from octavo_kernels.triton.row_lists import RowLists, list_by_id

_TILE = 128


@dataclass
class _Selection:
    """The current batch's rows by slot, if any row has an adapter."""

    row_lists: RowLists | None = None


class DeviceAdapters:
    """The adapters of one matrix, and the table through which the kernels find them."""

    def __init__(self, selection: _Selection, sizes: list[int], card: Card, like: Tensor) -> None:
        self._selection = selection
        self._sizes = sizes
        self._card = card
        self._dtype = like.dtype
        self._table = like.new_zeros(0, dtype=torch.int64)
        self._tensors: dict[int, list[Tensor]] = {}  # keeps alive what the table points to

    def resize(self, num_slots: int) -> None:
        self._table = self._table.new_zeros((1 + num_slots, len(self._sizes), int(lora.ENTRY_SIZE)))

    def load(self, slot: int, sections: Sequence[LoraWeights | None]) -> None:
        tensors = self._tensors[slot] = []
        entries = np.zeros(self._table.shape[1:], np.int64)
        starts = accumulate(self._sizes, initial=0)
        for entry, each, start in zip(entries, sections, starts, strict=False):
            if each:
                padding = -len(each.a) % int(lora.RANK_TILE)
                a = self._upload(functional.pad(each.a, (0, 0, 0, padding)))
                b = self._upload(functional.pad(each.b, (0, padding)))
                tensors += [a, b]
                scale = np.float32(each.scale).view(np.int32)
                entry[:] = len(a), a.data_ptr(), b.data_ptr(), start, len(b), scale
        self._table[slot] = torch.from_numpy(entries)

    def unload(self, slot: int) -> None:
        if self._tensors.pop(slot, None) is not None:
            self._table[slot] = 0

    @property
    def are_selected(self) -> bool:
        """Whether any row of the current batch has an adapter."""
        return self._selection.row_lists is not None

    def add_to(self, y: Tensor, x: Tensor) -> None:
        tiles = len(self._sizes) * triton.cdiv(max(self._sizes), _TILE)
        self._launch(lora.lora_expand, tiles, y, self.shrink(x), y.shape[1])

    def shrink(self, x: Tensor) -> Tensor:
        """Returns `x @ A.T` as [rows, sections, MAX_RANK], filled up to each adapter's rank."""
        low_rank = x.new_empty((len(x), len(self._sizes), MAX_RANK))
        self._launch(lora.lora_shrink, len(self._sizes), low_rank, x, x.shape[1])
        return low_rank

    def _launch(
        self, kernel: triton.JITFunction, depth: int, output: Tensor, x: Tensor, width: int
    ) -> None:
        """`depth` is the grid's third dimension, after the tiles of rows and the slots."""
        assert self._selection.row_lists
        kernel[triton.cdiv(len(x), int(lora.ROW_TILE)), len(self._table), depth](
            output,
            x,
            self._table,
            *self._selection.row_lists,
            len(x),
            width,
            len(self._sizes),
            MAX_RANK,
            _TILE,
            **self._card.early_launch,
        )

    def _upload(self, matrix: Tensor) -> Tensor:
        layout = torch.contiguous_format
        return matrix.to(self._table.device, self._dtype, copy=True, memory_format=layout)


class TritonAdapters(Adapters[DeviceAdapters]):
    """The triton back end's adapter slots. A batch with no adapter launches none of its kernels."""

    def __init__(self, card: Card, like: Tensor) -> None:
        super().__init__()
        self._card = card
        self._like = like
        self._selection = _Selection()
        self._made: list[DeviceAdapters] = []

    def reset(self, num_slots: int) -> None:
        super().reset(num_slots)
        for matrix in self._made:
            matrix.resize(num_slots)

    def select(self, slots: Tensor | None) -> None:
        self._selection.row_lists = (
            None if slots is None else list_by_id(self._card, slots, 1 + self.num_slots, len(slots))
        )

    def _make(self, targets: Sequence[Target]) -> DeviceAdapters:
        sizes = [len(target.outputs) for target in targets]
        self._made.append(DeviceAdapters(self._selection, sizes, self._card, self._like))
        return self._made[-1]
