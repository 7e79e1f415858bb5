"""Collects a check for each kind of layer that a back end builds, and runs them all."""

import time
from collections.abc import Callable, Hashable, Iterator, Sequence

import structlog
from torch import Tensor

from octavo_kernels.interface.backend import Backend
from octavo_kernels.interface.cache import AttentionLayer, Heads
from octavo_kernels.interface.graphs import Workload
from octavo_kernels.interface.layers import Activation, Expert, Linear, Norm, Projection, Routing
from octavo_kernels.interface.recurrence import DeltaLayer
from octavo_kernels.triton.checks.attention import AttentionCheck, variant_of
from octavo_kernels.triton.checks.comparison import Comparison
from octavo_kernels.triton.checks.experts import ExpertsCheck, check_row_lists
from octavo_kernels.triton.checks.layers import LinearCheck
from octavo_kernels.triton.checks.recurrence import check_recurrence
from octavo_kernels.triton.checks.rowwise import check_norm, check_pointwise, check_section_norm
from octavo_kernels.triton.checks.sampling import check_sampling
from octavo_kernels.triton.experts import Experts
from octavo_kernels.triton.linear import TritonLinear
from octavo_kernels.triton.products import Launcher
from octavo_kernels.triton.rowwise import TritonPointwise

log = structlog.get_logger()


class CheckSuite:
    """Layers that launch the same kernels at the same sizes share the first one's check."""

    def __init__(self, backend: Backend, launcher: Launcher) -> None:
        self._compare = Comparison(backend, launcher.like.dtype)
        self._card = launcher.card
        self._of_layers: dict[Hashable, Callable[[Workload], None]] = {}

    def add_linear(self, layer: TritonLinear, projection: Projection) -> None:
        key = layer.product.name, layer.order is None, len(projection.targets)
        if key not in self._of_layers:
            self._of_layers[key] = LinearCheck(self._compare, layer, projection)

    def add_experts(
        self, layer: Experts, routing: Routing, experts: Sequence[Expert], activation: Activation
    ) -> None:
        if (key := tuple(product.name for product in layer.products)) not in self._of_layers:
            self._of_layers[key] = ExpertsCheck(self._compare, layer, routing, experts, activation)

    def add_norm(self, norm: Norm, weight: Tensor, bias: Tensor | None, epsilon: float) -> None:
        compare = self._compare
        if (key := (len(weight), bias is None)) not in self._of_layers:
            reference = compare.reference.norm(weight, bias, epsilon)
            self._of_layers[key] = lambda _: check_norm(compare, norm, reference, key[0])

    def add_section_norm(self, norm: Linear, weights: Sequence[Tensor], epsilon: float) -> None:
        compare = self._compare
        if (key := ("sections", *map(len, weights))) not in self._of_layers:
            reference = compare.reference.section_norm(weights, epsilon)
            width = sum(map(len, weights))
            self._of_layers[key] = lambda _: check_section_norm(compare, norm, reference, width)

    def add_pointwise(self, activation: Activation) -> None:
        layer = TritonPointwise(self._card, activation, 0.5)
        reference = self._compare.reference.pointwise(activation, 0.5)
        self._of_layers[activation] = lambda _: check_pointwise(self._compare, layer, reference)

    def attention(self, workload: Workload) -> Iterator[tuple[Heads, AttentionCheck]]:
        for shape, layers, _ in workload.models:
            kinds = {
                (shape.layers[each.index], variant_of(each)): each
                for each in layers
                if isinstance(each, AttentionLayer)
            }
            for (heads, _), layer in kinds.items():
                block_size = workload.block_size
                yield heads, AttentionCheck(self._compare, self._card, heads, layer, block_size)

    def run(self, workload: Workload) -> None:
        began = time.monotonic()
        log.info("checking the kernels")
        check_row_lists(self._compare, self._card)
        for check in self._of_layers.values():
            check(workload)
        for _, check_attention in self.attention(workload):
            check_attention()
        for shape, layers, _ in workload.models:
            if layer := next((each for each in layers if isinstance(each, DeltaLayer)), None):
                check_recurrence(self._compare, shape, layer, workload.block_size)
        for width in {model.logits_width for model in workload.models}:
            check_sampling(self._compare, workload.vocab_size, width)
        log.info("kernels checked", seconds=round(time.monotonic() - began, 1))
