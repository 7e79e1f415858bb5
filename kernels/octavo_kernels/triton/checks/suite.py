"""Collects a check for each kind of layer that a back end builds, and runs them all."""

import time
from collections.abc import Callable, Hashable, Iterator, Sequence

import structlog
from torch import Tensor

from octavo_kernels.interface.backend import Backend
from octavo_kernels.interface.cache import AttentionShape
from octavo_kernels.interface.graphs import Workload
from octavo_kernels.interface.layers import Activation, Expert, Norm, Projection, Routing
from octavo_kernels.triton.checks.attention import AttentionCheck
from octavo_kernels.triton.checks.comparison import Comparison
from octavo_kernels.triton.checks.experts import ExpertsCheck, check_row_lists
from octavo_kernels.triton.checks.layers import LinearCheck, check_norm
from octavo_kernels.triton.checks.sampling import check_sampling
from octavo_kernels.triton.experts import Experts
from octavo_kernels.triton.linear import TritonLinear
from octavo_kernels.triton.products import Launcher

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

    def attention(self, workload: Workload) -> Iterator[tuple[AttentionShape, AttentionCheck]]:
        for shape, layers, _ in workload.models:
            kinds = {
                (
                    each.window > 0,
                    each.head_norms is None,
                    getattr(each.rotary, "shape", None),
                ): each
                for each in layers
            }
            for layer in kinds.values():
                block_size = workload.block_size
                yield shape, AttentionCheck(self._compare, self._card, shape, layer, block_size)

    def run(self, workload: Workload) -> None:
        began = time.monotonic()
        log.info("checking the kernels")
        check_row_lists(self._compare, self._card)
        for check in self._of_layers.values():
            check(workload)
        for _, check_attention in self.attention(workload):
            check_attention()
        for width in {model.logits_width for model in workload.models}:
            check_sampling(self._compare, workload.vocab_size, width)
        log.info("kernels checked", seconds=round(time.monotonic() - began, 1))
