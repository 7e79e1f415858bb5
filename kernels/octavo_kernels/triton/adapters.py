"""LoRA adapters on a GPU. Each takes memory as it is loaded, and only for its own ranks."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
import triton
from torch import Tensor
from torch.nn import functional

from octavo_kernels.lora import MAX_RANK, Adapters, LoraWeights, Target
from octavo_kernels.triton.experts import Groups, group_by_id
from octavo_kernels.triton.kernels import lora

_TILE = 128


@dataclass
class _Selection:
    """The current batch's rows by slot, if any has an adapter."""

    groups: Groups | None = None


class DeviceAdapters:
    """The adapters of one matrix, and the table through which the kernels find them."""

    def __init__(
        self, selection: _Selection, sizes: list[int], device: torch.device, dtype: torch.dtype
    ) -> None:
        self._selection = selection
        self._sizes = sizes
        self._dtype = dtype
        self._table = torch.zeros(0, device=device, dtype=torch.int64)
        self._tensors: dict[int, list[Tensor]] = {}  # which the table points to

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

    def add_to(self, y: Tensor, x: Tensor) -> None:
        if not (groups := self._selection.groups):
            return
        sections = len(self._sizes)
        low_rank = x.new_empty((len(x), sections, MAX_RANK))
        grid = triton.cdiv(len(x), int(lora.ROW_TILE)), len(self._table)
        common = self._table, *groups, len(x)
        lora.lora_shrink[*grid, sections](
            low_rank, x, *common, x.shape[1], sections, MAX_RANK, _TILE
        )
        lora.lora_expand[*grid, sections * triton.cdiv(max(self._sizes), _TILE)](
            y, low_rank, *common, y.shape[1], sections, MAX_RANK, _TILE
        )

    def _upload(self, matrix: Tensor) -> Tensor:
        layout = torch.contiguous_format
        return matrix.to(self._table.device, self._dtype, copy=True, memory_format=layout)


class TritonAdapters(Adapters[DeviceAdapters]):
    """The triton back end's adapter slots. A batch with no adapter launches none of its kernels."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        self._device = device
        self._dtype = dtype
        self._selection = _Selection()
        self._made: list[DeviceAdapters] = []

    def reset(self, num_slots: int) -> None:
        super().reset(num_slots)
        for matrix in self._made:
            matrix.resize(num_slots)

    def select(self, slots: Tensor | None) -> None:
        self._selection.groups = (
            None if slots is None else group_by_id(slots, 1 + self.num_slots, len(slots))
        )

    def _make(self, targets: Sequence[Target]) -> DeviceAdapters:
        sizes = [len(target.outputs) for target in targets]
        self._made.append(DeviceAdapters(self._selection, sizes, self._device, self._dtype))
        return self._made[-1]
