"""A mixture of experts on a GPU: stacks the experts' weights, and launches its kernels."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import torch
import triton
from torch import Tensor

from octavo_kernels.interface.layers import Activation, Expert, Projection, Routing
from octavo_kernels.triton.kernels import experts as kernels
from octavo_kernels.triton.linear import order_of, reorder
from octavo_kernels.triton.packing import pack
from octavo_kernels.triton.products import Inputs, Launcher, Product, Stack
from octavo_kernels.triton.row_lists import RowLists, list_by_id
from octavo_kernels.triton.rowwise import TritonPointwise

_SUM_TILE = 1024


class Experts:
    """The layer. Gate, up and activation are one launch, unless gate and up differ in layout."""

    def __init__(
        self,
        launcher: Launcher,
        routing: Routing,
        experts: Sequence[Expert],
        activation: Activation,
    ) -> None:
        self._launcher = launcher
        self.num_experts = len(experts)
        self.top_k = routing.top_k
        self._normalize = routing.normalize
        self._scales = None
        if routing.scales is not None:
            self._scales = routing.scales.to(launcher.like.device, torch.float32, copy=True)
        self._multiply = TritonPointwise(launcher.card, activation)
        gates, ups, downs = zip(*experts, strict=True)
        self._down = Projections(launcher, self.top_k, [downs])
        if all(gate.layout() == up.layout() for gate, up, _ in experts):
            self._widening = [Projections(launcher, self.top_k, [gates, ups], activation)]
        else:
            self._widening = [Projections(launcher, self.top_k, [each]) for each in (gates, ups)]
        self.products = [each for part in (*self._widening, self._down) for each, _ in part.stacks]

    def __call__(self, x: Tensor, logits: Tensor) -> Tensor:
        ids, weights = self.route(logits)
        row_lists = list_by_id(self._launcher.card, ids, self.num_experts, len(x))
        hidden, *ups = [each(x, ids, row_lists) for each in self._widening]
        if ups:
            hidden = self._multiply(hidden, *ups)
        return self.add(self._down(hidden, ids, row_lists), weights)

    def route(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Returns each place's expert and weight. A place is one (token, chosen expert) pair."""
        ids = logits.new_empty(len(logits) * self.top_k, dtype=torch.int32)
        weights = torch.empty_like(ids, dtype=torch.float32)
        kernels.route[(len(logits),)](
            ids,
            weights,
            logits,
            self._scales,
            self.num_experts,
            self.top_k,
            self._normalize,
            triton.next_power_of_2(self.num_experts),
            num_warps=1,
            **self._launcher.card.early_launch,
        )
        return ids, weights

    def add(self, by_place: Tensor, weights: Tensor) -> Tensor:
        """Each token's weighted sum over its places."""
        width = by_place.shape[1]
        y = by_place.new_empty((len(by_place) // self.top_k, width))
        kernels.add_experts[len(y), triton.cdiv(width, _SUM_TILE)](
            y, by_place, weights, width, self.top_k, _SUM_TILE, **self._launcher.card.early_launch
        )
        return y


class Projections:
    """One projection of every expert. With two `parts`, the first has the gates.

    Experts are stacked by their layout. There is usually one stack, and so one launch.
    """

    def __init__(
        self,
        launcher: Launcher,
        top_k: int,
        parts: Sequence[Sequence[Projection]],
        activation: Activation = "none",
    ) -> None:
        self._launcher = launcher
        weights = [each.weight for each in parts[0]]
        by_layout = defaultdict[str, list[int]](list)
        for expert, weight in enumerate(weights):
            layout = None
            if not isinstance(weight, Tensor):
                layout = replace(weight, order=None).layout(), weight.order is None
            by_layout[repr(layout)].append(expert)
        self.stacks: list[tuple[Product, Tensor | None]] = []  # each with its experts' input orders
        for experts in by_layout.values():
            stacked = [part[expert] for expert in experts for part in parts]
            matrix = pack([each.weight for each in stacked], launcher.like)
            biases = [each.bias.to(launcher.like) for each in stacked if each.bias is not None]
            bias = torch.cat(biases) if biases else None
            stack = Stack(experts, len(weights), top_k)
            product = Product(launcher, matrix, bias, activation, len(parts) > 1, stack)
            orders = None
            if own := [order for i in experts if (order := order_of(weights[i])) is not None]:
                orders = own[0].new_full((len(weights), matrix.num_inputs), -1)
                orders[experts] = torch.stack(own)
                orders = orders.to(launcher.like.device)
            self.stacks.append((product, orders))

    def __call__(self, x: Tensor, ids: Tensor, row_lists: RowLists) -> Tensor:
        """Returns a row for each place. `x` has a row for each token, or for each place."""
        output = None
        for product, orders in self.stacks:
            own = x if orders is None else reorder(self._launcher, x, orders, ids)
            output = product(Inputs(own, row_lists=row_lists), output=output)
        assert output is not None
        return output
