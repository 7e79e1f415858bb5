"""A quantised matrix as a file stores it, and how to cut out one rank's part."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from octavo_common.integers import cdiv
from octavo_kernels.quantized import UNIT, QuantizedRows, QuantizedWeight, WeightType


class StoredWeight(NamedTuple):
    """The codes are in input order. Quantisation groups may have any size, and may be scattered."""

    type: WeightType
    outputs: int
    groups: Tensor  # int64 [inputs]: each input's quantisation group
    read: Callable[[slice], QuantizedRows]
    # The inputs in the order that any sub-groups follow, if that is not input order.
    stored_order: Tensor | None = None

    def reordered(self, columns: Tensor) -> "StoredWeight":
        """The matrix whose input `i` is this one's input `columns[i]`."""
        groups = self.groups[columns]
        # Numbered as they now come, groups that have moved whole need no reordering at run time.
        old = torch.tensor(list(dict.fromkeys(groups.tolist())))
        places = old.argsort()[self.groups].argsort(stable=True)

        def read(rows: slice) -> QuantizedRows:
            stored = self.read(rows)
            return QuantizedRows._make([stored.codes[:, columns], *_of_groups(stored, old)])

        order = columns.argsort()[places]
        return self._replace(groups=old.argsort()[groups], read=read, stored_order=order)

    def part(self, rows: range, inputs: range) -> QuantizedWeight:
        """Some rows and inputs, with the groups made whole and equal, as the kernels need.

        A group that the part cuts is padded, so that every weight keeps its value. Rows past the
        matrix's end are zeros.
        """
        kept, columns = self._columns(inputs)
        is_own = (columns >= inputs.start) & (columns < inputs.stop)
        order = torch.where(is_own, columns - inputs.start, -1).int()
        is_in_order = torch.equal(order, torch.arange(len(inputs), dtype=torch.int32))
        selected = slice(inputs.start, inputs.stop) if is_in_order else columns.clamp(min=0)

        def read(wanted: slice) -> QuantizedRows:
            own = rows[wanted]
            first = min(own.start, self.outputs - 1)  # a reader is never asked for no rows
            stored = self.read(slice(first, min(own.stop, self.outputs)))
            part = QuantizedRows._make([stored.codes[:, selected], *_of_groups(stored, kept)])
            return part.map(lambda field: field[own.start - first :: own.step]).padded(len(own))

        return QuantizedWeight(
            self.type, (len(rows), len(inputs)), read, None if is_in_order else order
        )

    def _columns(self, inputs: range) -> tuple[Tensor, Tensor]:
        """The inputs' quantisation groups, and the stored column for each slot in them, or -1."""
        own = self.groups[inputs.start : inputs.stop]
        kept, counts = own.unique(return_counts=True)  # type: ignore[no-untyped-call]
        if self.read(slice(0, 1)).sub_scales is not None:  # sub-groups fix each column's place
            order = (
                torch.arange(len(self.groups)) if self.stored_order is None else self.stored_order
            )
            return kept, order[torch.isin(self.groups[order], kept)]
        size = cdiv(int(counts.max()), UNIT) * UNIT
        columns = torch.full((len(kept), size), -1)
        columns[torch.arange(size) < counts[:, None]] = own.argsort(stable=True) + inputs.start
        return kept, columns.flatten()


def _of_groups(rows: QuantizedRows, groups: Tensor) -> list[Tensor | None]:
    """The fields that follow the codes, for those quantisation groups."""
    shape = rows.scales.shape[1], -1
    return [
        None if field is None else torch.unflatten(field, 1, shape)[:, groups].flatten(1)
        for field in rows[1:]
    ]


def consecutive_groups(inputs: int, size: int) -> Tensor:
    return torch.arange(inputs) // size
