"""Builds layers in torch."""

from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from octavo_kernels.interface.backend import Backend
from octavo_kernels.interface.cache import AttentionShape, KVCache
from octavo_kernels.interface.layers import (
    Activation,
    Expert,
    Linear,
    Norm,
    Projection,
    Routing,
    Table,
    Weight,
)
from octavo_kernels.interface.sampling import LogitEdits, TokenMasks
from octavo_kernels.reference import logit_edits, sampling
from octavo_kernels.reference.cache import TorchCache
from octavo_kernels.reference.lora import TorchAdapters

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "relu": functional.relu,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}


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
            return ACTIVATIONS[activation](y)

        return multiply

    def experts(
        self, routing: Routing, experts: Iterable[Expert], activation: Activation
    ) -> Linear:
        router = self.linear(Projection(routing.router))
        layers = [
            (
                self.linear(Projection(up), activation, Projection(gate)),
                self.linear(Projection(down)),
            )
            for gate, up, down in experts
        ]

        def mix(x: Tensor) -> Tensor:
            ids, weights = route(router(x).float(), routing)
            y = torch.zeros_like(x, dtype=torch.float32)
            for expert in sorted(set(ids.flatten().tolist())):
                rows, places = (ids == expert).nonzero(as_tuple=True)
                up, down = layers[expert]
                y[rows] += down(up(x[rows])) * weights[rows, places, None]
            return y.to(x.dtype)

        return mix

    def table(self, weight: Weight) -> Table:
        return _EmbeddingTable(self._to_device(weight))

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

    def kv_cache(self, shape: AttentionShape, num_blocks: int, block_size: int) -> KVCache:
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
    return ids, weights / weights.sum(dim=1, keepdim=True) if routing.normalize else weights


class _EmbeddingTable:
    """An embedding table, which can also serve as a tied output head."""

    def __init__(self, weight: Tensor) -> None:
        self.weight = weight

    def __call__(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight)

    def lookup(self, ids: Tensor) -> Tensor:
        return self.weight[ids]
