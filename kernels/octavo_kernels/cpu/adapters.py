"""LoRA adapters for the C++ kernels, which add them to a product's sums before its activation."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import reduce

import torch
from torch import Tensor
from torch.nn import functional

from octavo_kernels.cpu import _native
from octavo_kernels.cpu.memory import Arena
from octavo_kernels.cpu.packing import DTYPES
from octavo_kernels.host_arrays import array_of
from octavo_kernels.lora import Adapters, LoraWeights, Target


class PackedAdapters:
    """The adapters of one matrix. `LoraWeights` in kernels.h describes their panels."""

    def __init__(
        self,
        native: _native.MatrixAdapters,
        lanes: int,
        dtype: torch.dtype | None,
        arenas: Mapping[int, Arena],
    ) -> None:
        self._dtype = dtype
        self.native = native
        self._lanes = lanes
        self._arenas = arenas

    def load(self, slot: int, sections: Sequence[LoraWeights | None]) -> None:
        present = [each for each in sections if each]
        matrices = [torch.cat([each.a for each in present]), *(each.b for each in present)]
        dtype = self._dtype or reduce(torch.promote_types, (each.dtype for each in matrices))
        joined = torch.cat([self._to_panels(matrix.to(dtype)).flatten() for matrix in matrices])
        panels = self._arenas[slot].copy(joined)
        ranks = [len(each.a) if each else 0 for each in sections]
        scales = [each.scale if each else 0 for each in sections]
        self.native.load(
            slot, panels.view(torch.uint8).numpy(), DTYPES[panels.dtype], ranks, scales
        )

    def unload(self, slot: int) -> None:
        self.native.unload(slot)

    def _to_panels(self, matrix: Tensor) -> Tensor:
        padded = functional.pad(matrix, (0, 0, 0, -len(matrix) % (2 * self._lanes)))
        panels = padded.reshape(-1, 2, self._lanes, matrix.shape[1]).permute(0, 3, 1, 2)
        return panels.transpose(2, 3) if matrix.dtype == torch.bfloat16 else panels


class CpuAdapters(Adapters[PackedAdapters]):
    """The cpu back end's adapter slots. A batch with no adapter pays nothing for them."""

    def __init__(self, runtime: _native.Runtime, dtype: torch.dtype | None) -> None:
        """Weights are converted to `dtype`, unless that is None."""
        super().__init__()
        self._dtype = dtype
        self._runtime = runtime
        self._rows = _native.AdapterRows()
        self._arenas = defaultdict[int, Arena](Arena)  # by slot, so that each can be freed

    def unload(self, slot: int) -> None:
        super().unload(slot)
        self._arenas.pop(slot, None)

    def select(self, slots: Tensor | None) -> None:
        self._rows.select(None if slots is None else array_of(slots))

    def _make(self, targets: Sequence[Target]) -> PackedAdapters:
        outputs = [len(target.outputs) for target in targets]
        native = _native.MatrixAdapters(self._runtime, self._rows, len(targets[0].inputs), outputs)
        return PackedAdapters(native, self._runtime.lanes, self._dtype, self._arenas)
