"""Checks of a mixture of experts, and of the row lists that adapters use too."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from octavo_kernels.interface.graphs import Workload
from octavo_kernels.interface.layers import Activation, Expert, Routing
from octavo_kernels.reference.backend import route
from octavo_kernels.triton.card import Card
from octavo_kernels.triton.checks.comparison import Comparison
from octavo_kernels.triton.checks.layers import NUM_ROWS, batches
from octavo_kernels.triton.experts import Experts
from octavo_kernels.triton.row_lists import list_by_id, list_by_torch


class ExpertsCheck:
    """Checks the routing and the sum by themselves, and then the whole layer with each tile."""

    def __init__(
        self,
        compare: Comparison,
        layer: Experts,
        routing: Routing,
        experts: Sequence[Expert],
        activation: Activation,
    ) -> None:
        self._compare = compare
        self._layer = layer
        self._routing = routing
        self._x = compare.random(NUM_ROWS, experts[0].up.weight.shape[1])
        self._logits = compare.random(NUM_ROWS, len(experts), seed=1)
        reference = compare.reference.experts(routing, experts, activation)
        self._expected = reference(self._x.float(), self._logits.float())

    def __call__(self, workload: Workload) -> None:
        compare = self._compare
        layer = self._layer
        case = f"{layer.top_k} of {layer.num_experts} experts"
        ids, weights = route(self._logits.float(), self._routing)
        ids, order = ids.sort(dim=1)
        weights = weights.gather(1, order).flatten()
        compare.equal("route", case, lambda: layer.route(self._logits)[0], ids.flatten())
        compare.close("route", case, lambda: layer.route(self._logits)[1], weights)
        by_place = compare.random(len(weights), self._x.shape[1])
        sums = (by_place * weights[:, None]).view(NUM_ROWS, layer.top_k, -1).sum(dim=1)
        compare.close("add_experts", case, partial(layer.add, by_place, weights), sums)

        by_count = {len(rows): rows for each in layer.products for rows in batches(each, workload)}
        alone = None
        for count, rows in sorted(by_count.items()):
            tiles = "; ".join(f"{each.name}, {each.choice(count)}" for each in layer.products)
            named = "multiply", f"{count} rows, in one of: {tiles}"
            run = partial(layer, self._x[rows], self._logits[rows])
            result = compare.close(*named, run, self._expected, rows=rows)
            alone = result if alone is None else alone
            compare.invariant(*named, alone, result[::NUM_ROWS])


def check_row_lists(compare: Comparison, card: Card) -> None:
    """Checks `list_by_id`, with more ids than one tile of the kernel holds."""
    num_ids = 5
    ids = (100 * compare.random(1500)).int() % num_ids
    expected = list_by_torch(ids, num_ids, len(ids))
    is_member = torch.arange(len(ids), device=ids.device) < expected.counts[:, None]

    def listed(members: Tensor, counts: Tensor) -> Tensor:
        return torch.cat([members * is_member, counts[:, None]], dim=1)

    compare.equal(
        "list_by_id",
        f"{len(ids)} ids",
        lambda: listed(*list_by_id(card, ids, num_ids, len(ids))),
        listed(*expected),
    )
