"""Builds layers in torch."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from octavo_kernels.interface.backend import Backend
from octavo_kernels.interface.cache import CacheShape, KVCache
from octavo_kernels.interface.layers import (
    Activation,
    Expert,
    Linear,
    Mixture,
    Norm,
    Pointwise,
    Projection,
    Routing,
    Table,
    Weight,
)
from octavo_kernels.interface.sampling import LogitEdits, TokenMasks
from octavo_kernels.lora import Target
from octavo_kernels.reference import logit_edits, sampling
from octavo_kernels.reference.cache import TorchCache
from octavo_kernels.reference.lora import TorchAdapters, TorchMatrixAdapters

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "relu": functional.relu,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "clamped_silu": lambda x: functional.silu(1.702 * x.clamp(max=7)) / 1.702,
}


def activated(activation: Activation, x: Tensor, up: Tensor | None = None) -> Tensor:
    """The activation of `x`, times any up projection."""
    y = ACTIVATIONS[activation](x)
    if up is None:
        return y
    return y * (up.clamp(-7, 7) + 1 if activation == "clamped_silu" else up)


class ReferenceBackend(Backend):
    """Runs every operation as plain torch, on any device. It dequantises weights as they load."""

    name = "reference"
    adapters: TorchAdapters

    def __init__(self, device: torch.device, dtype: torch.dtype, kv_dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        self.kv_dtype = kv_dtype
        self.adapters = TorchAdapters(device)
        hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
        self.numerics = f"{hardware}, torch {torch.__version__}, {dtype}, cache {kv_dtype}"

    def _to_device(self, weight: Weight) -> Tensor:
        tensor = weight if isinstance(weight, Tensor) else weight.dequantize()
        return tensor.to(self.device, self.dtype, copy=True)

    def linear(
        self,
        projection: Projection,
        activation: Activation = "none",
        gate: Projection | None = None,
    ) -> Linear:
        if gate is not None:
            return self._gated_apart(projection, activation, gate)
        weight = self._to_device(projection.weight)
        bias = None if projection.bias is None else self._to_device(projection.bias)
        adapters = self.adapters.of(projection.targets)

        def multiply(x: Tensor) -> Tensor:
            y = functional.linear(x, weight, bias)
            if adapters:
                adapters.add_to(y, x)
            return activated(activation, y)

        return multiply

    def experts(
        self, routing: Routing, experts: Iterable[Expert], activation: Activation
    ) -> Mixture:
        layers = [
            (self.linear(up, activation, gate), self.linear(down)) for gate, up, down in experts
        ]

        def mix(x: Tensor, logits: Tensor) -> Tensor:
            ids, weights = route(logits.float(), routing)
            y = torch.zeros_like(x, dtype=torch.float32)
            for expert in sorted(set(ids.flatten().tolist())):
                rows, places = (ids == expert).nonzero(as_tuple=True)
                up, down = layers[expert]
                y[rows] += down(up(x[rows])) * weights[rows, places, None]
            return y.to(x.dtype)

        return mix

    def table(self, weight: Weight, targets: tuple[Target, ...] = ()) -> Table:
        return _EmbeddingTable(self._to_device(weight), self.adapters.of(targets))

    def norm(
        self, weight: Tensor, bias: Tensor | None, epsilon: float, *, feeds_linear: bool = False
    ) -> Norm:
        scale = weight.to(self.device, torch.float32, copy=True)
        shift = None if bias is None else bias.to(scale, copy=True)

        def normalise(residual: Tensor, update: Tensor | None) -> Tensor:
            if update is not None:
                residual += update
            x = residual.float()
            if shift is None:
                return functional.rms_norm(x, list(scale.shape), scale, epsilon).to(residual.dtype)
            return functional.layer_norm(x, scale.shape, scale, shift, epsilon).to(residual.dtype)

        return normalise

    def section_norm(self, weights: Sequence[Tensor], epsilon: float) -> Linear:
        norms = [self.norm(weight, None, epsilon) for weight in weights]
        sizes = list(map(len, weights))

        def normalise(x: Tensor) -> Tensor:
            for norm, section in zip(norms, torch.split(x[:, : sum(sizes)], sizes, 1), strict=True):
                section.copy_(norm(section, None))
            return x

        return normalise

    def pointwise(
        self, activation: Activation = "none", scale: float = 1, first_factor: int = 0
    ) -> Pointwise:
        def run(x: Tensor, factors: Tensor | None = None, addend: Tensor | None = None) -> Tensor:
            if factors is not None and x.shape[1] > 1:
                factors = factors[:, first_factor:][:, : x.shape[1]]
            y = activated(activation, x.float(), factors)
            return (scale * y).to(x.dtype) if addend is None else addend.copy_(scale * (y + addend))

        return run

    def kv_cache(self, shape: CacheShape, num_blocks: int, block_size: int) -> KVCache:
        return TorchCache(self, shape, num_blocks, block_size)

    def edit_logits(self, logits: Tensor, edits: LogitEdits) -> None:
        logit_edits.apply(logits, edits)

    def mask_logits(self, logits: Tensor, masks: TokenMasks) -> None:
        logit_edits.mask(logits, masks)

    def sample(self, logits: Tensor, vocab_size: int, samples: Tensor) -> Tensor:
        return sampling.sample(logits[:, :vocab_size], samples)

    def logprobs(
        self,
        logits: Tensor,
        vocab_size: int,
        tokens: Tensor,
        top: int,
        own_tops: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        ids = torch.cat([tokens[:, None], logits[:, :vocab_size].topk(top).indices], dim=1)
        return ids.int(), logits.log_softmax(dim=1).gather(1, ids)


def route(logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    """Each row's experts, the likeliest first, and their weights."""
    ids = logits.argsort(dim=1, descending=True, stable=True)[:, : routing.top_k]
    weights = logits.softmax(dim=1).gather(1, ids)
    if routing.normalize:
        weights /= weights.sum(dim=1, keepdim=True)
    return ids, weights if routing.scales is None else weights * routing.scales.to(weights)[ids]


class _EmbeddingTable:
    """An embedding table, which can also serve as a tied output head."""

    def __init__(self, weight: Tensor, adapters: TorchMatrixAdapters | None) -> None:
        self.weight = weight
        self._adapters = adapters

    def __call__(self, x: Tensor) -> Tensor:
        y = functional.linear(x, self.weight)
        if self._adapters:
            self._adapters.add_to(y, x)
        return y

    def lookup(self, ids: Tensor) -> Tensor:
        return self.weight[ids]
