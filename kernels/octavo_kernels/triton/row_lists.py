"""Lists a batch's rows by their expert, or by their adapter."""

from typing import NamedTuple

import torch
from torch import Tensor

from octavo_kernels.triton.card import Card
from octavo_kernels.triton.kernels import experts

_TILE = 1024


class RowLists(NamedTuple):
    """For each id, the indices at which it occurs."""

    members: Tensor  # int32 [ids, capacity]
    counts: Tensor  # int32 [ids]


def list_by_id(card: Card, ids: Tensor, num_ids: int, capacity: int) -> RowLists:
    """No id may occur more than `capacity` times."""
    row_lists = RowLists(ids.new_empty((num_ids, capacity)), ids.new_empty(num_ids))
    experts.list_by_id[(num_ids,)](*row_lists, ids, len(ids), capacity, _TILE, **card.early_launch)
    return row_lists


def list_by_torch(ids: Tensor, num_ids: int, capacity: int) -> RowLists:
    """`list_by_id` in torch. It is the kernel's oracle, and the tuner uses it before the check."""
    is_member = ids == torch.arange(num_ids, device=ids.device)[:, None]
    members = is_member.int().argsort(dim=1, descending=True, stable=True)[:, :capacity]
    return RowLists(members.int().contiguous(), is_member.sum(dim=1).int())
