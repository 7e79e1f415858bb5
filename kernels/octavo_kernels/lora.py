"""LoRA adapters. Each row of a batch may use any one adapter, or none.

An adapter lies in a numbered slot, and a batch names each row's slot. Kernels read both as they
run, so a recorded forward pass serves every mix of adapters, even adapters that are loaded later.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Generic, NamedTuple, Protocol, TypeVar

from torch import Tensor
from torch.nn import functional

MAX_RANK = 512
HEAD = "lm_head"


class Target(NamedTuple):
    """The part of a checkpoint's linear module that a projection computes."""

    module: str
    outputs: range
    inputs: range


class LoraWeights(NamedTuple):
    """What an adapter adds to one module's outputs: `scale * b @ a @ x`."""

    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank]
    scale: float

    def part(self, target: Target) -> "LoraWeights":
        a = self.a[:, target.inputs.start : target.inputs.stop]
        b = self.b[target.outputs.start : target.outputs.stop]
        if padding := len(target.outputs) - len(b):  # of the last rank's part of the head
            b = functional.pad(b, (0, 0, 0, padding))
        return LoraWeights(a, b, self.scale)


class MatrixAdapters(Protocol):
    """The adapters of one matrix product, which computes one target or several side by side."""

    def load(self, slot: int, sections: Sequence[LoraWeights | None], /) -> None:
        """Takes an adapter's weights for each target. At least one section is not None."""

    def unload(self, slot: int, /) -> None: ...


Matrix = TypeVar("Matrix", bound=MatrixAdapters, covariant=True)


class Adapters(ABC, Generic[Matrix]):
    """One back end's adapter slots. Slots count from 1, since 0 stands for the base model."""

    def __init__(self) -> None:
        self.num_slots = 0
        self.head_slots: set[int] = set()  # those whose adapters change the LM head
        self._matrices: list[tuple[Sequence[Target], MatrixAdapters]] = []

    @property
    def targets(self) -> list[Target]:
        return [target for targets, _ in self._matrices for target in targets]

    def of(self, targets: Sequence[Target]) -> Matrix | None:
        """Makes the adapters of a new matrix, unless it has no target."""
        if not targets:
            return None
        matrix = self._make(targets)
        self._matrices.append((targets, matrix))
        return matrix

    def reset(self, num_slots: int) -> None:
        """Makes `num_slots` empty slots. Any graph that was captured before becomes invalid."""
        for slot in range(1, self.num_slots + 1):
            self.unload(slot)
        self.num_slots = num_slots

    def load(self, slot: int, modules: Mapping[str, LoraWeights]) -> None:
        """Adds some whole layers' modules to a slot's adapter."""
        if HEAD in modules:
            self.head_slots.add(slot)
        for targets, matrix in self._matrices:
            sections = [modules[t.module].part(t) if t.module in modules else None for t in targets]
            if any(sections):
                matrix.load(slot, sections)

    def unload(self, slot: int) -> None:
        self.head_slots.discard(slot)
        for _, matrix in self._matrices:
            matrix.unload(slot)

    @abstractmethod
    def select(self, slots: Tensor | None) -> None:
        """Takes each row's slot for the coming forward pass, or None if no row has an adapter."""

    @abstractmethod
    def _make(self, targets: Sequence[Target]) -> Matrix: ...
