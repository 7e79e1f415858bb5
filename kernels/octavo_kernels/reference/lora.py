"""LoRA adapters in plain torch."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from octavo_kernels.lora import Adapters, LoraWeights, Target


@dataclass
class _Selection:
    slots: Tensor | None = None


class TorchMatrixAdapters:
    """The adapters of one matrix."""

    def __init__(self, selection: _Selection, sizes: list[int], device: torch.device) -> None:
        self._selection = selection
        self._sizes = sizes
        self._device = device
        self._loaded: dict[int, list[LoraWeights | None]] = {}

    def load(self, slot: int, sections: Sequence[LoraWeights | None]) -> None:
        def copy(weights: LoraWeights) -> LoraWeights:
            a, b = (each.to(self._device, torch.float32, copy=True) for each in weights[:2])
            return LoraWeights(a, b, weights.scale)

        self._loaded[slot] = [each and copy(each) for each in sections]

    def unload(self, slot: int) -> None:
        self._loaded.pop(slot, None)

    def add_to(self, y: Tensor, x: Tensor) -> None:
        if (slots := self._selection.slots) is None:
            return
        for slot, sections in self._loaded.items():
            rows = (slots == slot).nonzero().flatten()
            for outputs, each in zip(torch.split(y, self._sizes, dim=1), sections, strict=True):
                if each:
                    outputs[rows] += (x[rows].float() @ each.a.T @ each.b.T * each.scale).to(
                        y.dtype
                    )


class TorchAdapters(Adapters[TorchMatrixAdapters]):
    """The reference back end's adapter slots."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self._selection = _Selection()

    def select(self, slots: Tensor | None) -> None:
        self._selection.slots = slots

    def _make(self, targets: Sequence[Target]) -> TorchMatrixAdapters:
        sizes = [len(target.outputs) for target in targets]
        return TorchMatrixAdapters(self._selection, sizes, self._device)
