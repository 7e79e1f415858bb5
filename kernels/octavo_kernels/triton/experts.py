"""A mixture of experts on a GPU: stacks the experts' weights, and launches its kernels."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from octavo_kernels.interface import Expert, Linear, Routing, Weight
from octavo_kernels.quantized import concatenate
from octavo_kernels.triton import quantized_linear
from octavo_kernels.triton.kernels import experts as kernels
from octavo_kernels.triton.kernels.quantized import Sizes
from octavo_kernels.triton.tiles import product_tile

_FEW_ROWS = 16
_WIDE_TILE = 1024


class Groups(NamedTuple):
    """For each id, the indices that have it."""

    members: Tensor  # int32 [ids, capacity]
    counts: Tensor  # int32 [ids]


def group_by_id(ids: Tensor, num_groups: int, capacity: int) -> Groups:
    """No id may come more than `capacity` times."""
    groups = Groups(ids.new_empty((num_groups, capacity)), ids.new_empty(num_groups))
    kernels.group_by_id[(num_groups,)](*groups, ids, len(ids), capacity, _WIDE_TILE)
    return groups


class Experts:
    """The layer. `activate` takes rows of a gate and an up projection side by side."""

    def __init__(
        self,
        routing: Routing,
        router: Linear,
        experts: Iterable[Expert],
        activate: Callable[[Tensor], Tensor],
        like: Tensor,
        deterministic: bool,
    ) -> None:
        self._num_experts = len(routing.router)
        self._top_k = routing.top_k
        self._normalize = routing.normalize
        self._router = router
        self._activate = activate
        self._deterministic = deterministic
        gates, ups, downs = zip(*experts, strict=True)
        self._inner = len(ups[0])
        self._gates, self._ups, self._downs = (_stacks(each, like) for each in (gates, ups, downs))

    def __call__(self, x: Tensor) -> Tensor:
        tokens, width = x.shape
        count = self._num_experts
        top_k = self._top_k
        ids = x.new_empty(tokens * top_k, dtype=torch.int32)
        weights = x.new_empty(len(ids), dtype=torch.float32)
        tile = triton.next_power_of_2(count)
        kernels.route[(tokens,)](
            ids, weights, self._router(x), count, top_k, self._normalize, tile, num_warps=1
        )
        groups = group_by_id(ids, count, tokens)
        has_few = len(ids) <= _FEW_ROWS * count and not self._deterministic
        row_tile = _FEW_ROWS if has_few else product_tile(x.dtype)[0]

        both = x.new_empty((len(ids), 2 * self._inner))
        for stacks, output in zip((self._gates, self._ups), both.chunk(2, dim=1), strict=True):
            for stack in stacks:
                stack.multiply(output, x, groups, top_k, row_tile)
        hidden = self._activate(both)
        by_place = x.new_empty((len(ids), width))
        for stack in self._downs:
            stack.multiply(by_place, hidden, groups, 1, row_tile)
        y = torch.empty_like(x)
        kernels.add_experts[tokens, triton.cdiv(width, _WIDE_TILE)](
            y, by_place, weights, width, top_k, _WIDE_TILE
        )
        return y


class _Stack:
    """The same matrix of several experts, all of one layout, on the device of `like`."""

    def __init__(self, by_expert: dict[int, Weight], like: Tensor) -> None:
        self._experts = torch.tensor(list(by_expert), dtype=torch.int32, device=like.device)
        weights = list(by_expert.values())
        outputs, inputs = weights[0].shape
        self._plain = self._fields = self._order = None
        if quantized := [each for each in weights if not isinstance(each, Tensor)]:
            self._fields = quantized_linear.upload(concatenate(quantized), like.device)
            self._sizes = quantized_linear.sizes_of(quantized[0], self._fields)
            if orders := [each.order for each in quantized if each.order is not None]:
                self._order = torch.stack(orders).to(like.device)
        else:
            self._plain = like.new_empty((len(weights), outputs, inputs))
            for target, weight in zip(self._plain, weights, strict=True):
                target.copy_(torch.as_tensor(weight))
            self._sizes = Sizes(outputs, inputs, 0, 0, 0, 0)

    def multiply(
        self, output: Tensor, x: Tensor, groups: Groups, places_per_input: int, row_tile: int
    ) -> None:
        side, warps = product_tile(x.dtype)
        kernels.multiply_experts[triton.cdiv(self._sizes.outputs, side), len(self._experts)](
            output,
            x,
            self._plain,
            self._fields,
            self._order,
            self._experts,
            *groups,
            groups.members.shape[1],
            self._sizes,
            x.stride(0),
            output.stride(0),
            places_per_input,
            row_tile,
            side,
            num_warps=warps,
            maxnreg=255,
        )


def _stacks(weights: Sequence[Weight], like: Tensor) -> list[_Stack]:
    """One as a rule. Experts may be quantised differently, though, or padded differently."""
    by_layout = defaultdict[str, dict[int, Weight]](dict)
    for expert, weight in enumerate(weights):
        layout = None
        if not isinstance(weight, Tensor):
            layout = replace(weight, order=None).layout(), weight.order is None
        by_layout[repr(layout)][expert] = weight
    return [_Stack(each, like) for each in by_layout.values()]
