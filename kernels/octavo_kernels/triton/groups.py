"""Groups a batch's rows by their expert, or by their adapter."""

from typing import NamedTuple

import torch
from torch import Tensor

from octavo_kernels.triton.card import Card
from octavo_kernels.triton.kernels import experts

_TILE = 1024


class Groups(NamedTuple):
    """For each id, the indices that have it."""

    members: Tensor  # int32 [ids, capacity]
    counts: Tensor  # int32 [ids]


def group_by_id(card: Card, ids: Tensor, num_groups: int, capacity: int) -> Groups:
    """No id may come more than `capacity` times."""
    groups = Groups(ids.new_empty((num_groups, capacity)), ids.new_empty(num_groups))
    experts.group_by_id[(num_groups,)](*groups, ids, len(ids), capacity, _TILE, **card.early_launch)
    return groups


def group_by_torch(ids: Tensor, num_groups: int, capacity: int) -> Groups:
    """`group_by_id` in torch: the kernel's oracle, and what the tuner uses before the check."""
    is_member = ids == torch.arange(num_groups, device=ids.device)[:, None]
    members = is_member.int().argsort(dim=1, descending=True, stable=True)[:, :capacity]
    return Groups(members.int().contiguous(), is_member.sum(dim=1).int())
