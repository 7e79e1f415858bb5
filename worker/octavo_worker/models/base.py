"""The forward pass that the model families share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from octavo_common.cache_specs import CacheSpec
from octavo_common.positions import PositionPolicy
from octavo_kernels.interface.cache import CacheShape, Heads
from octavo_kernels.interface.graphs import Context, Inputs
from octavo_kernels.interface.layers import Linear, Norm, Table
from octavo_worker.layers.decoder import DecoderLayer
from octavo_worker.layers.rotary import RotaryTables
from octavo_worker.loading.layer_loader import LayerLoader


class Model(ABC):
    """A decoder-only transformer, written against the back ends' kernel interface.

    A model keeps `residual`, the residual stream, apart from `update`, the last sublayer's output.
    Each norm adds `update` to `residual` in place and then normalises, as one fused operation.
    Between the back end's layers, torch code must go through `Backend.op`.
    """

    # A subclass's constructor builds these.
    embedding: Table
    layers: Sequence[DecoderLayer]
    final_norm: Norm
    head: Linear  # the LM head; not part of `forward`, because few tokens need logits

    def __init__(self, loader: LayerLoader) -> None:
        self.loader = loader
        self.family = family = loader.family
        self.config = family.config
        self.shape = CacheShape()  # with this rank's heads only. It grows as layers are built
        self.cache_specs: list[CacheSpec] = []  # for each of `shape.layers`
        self.positions = PositionPolicy.of(self.config)
        self.rotary = RotaryTables(self.config, loader.backend.device)

    def keep_keys(self, layer: int, heads: Heads) -> int:
        """Makes room in the cache for a layer's keys and values. Returns their index there."""
        self.shape = replace(self.shape, layers=(*self.shape.layers, heads))
        self.cache_specs.append(self.family.cache_spec(layer))
        return len(self.cache_specs) - 1

    @abstractmethod
    def embed(self, inputs: Inputs) -> tuple[Tensor, Tensor | None]:
        """Returns the residual stream, and any first update to it."""

    def forward(self, inputs: Inputs, context: Context) -> Tensor:
        """Returns each token's final hidden state. Every tensor here is [tokens, width]."""
        residual, update = self.embed(inputs)
        for layer in self.layers:
            update = layer.mixer(layer.mixer_norm(residual, update), context)
            update = layer.mlp(layer.mlp_norm(residual, update))
        return self.final_norm(residual, update)

    def logits(self, hidden: Tensor, rows: Tensor, slots: Tensor | None = None) -> Tensor:
        """The float32 logits of some rows of `forward`'s result.

        `slots` has every row's adapter, and is needed only if one of those changes the head.
        """
        self.loader.backend.adapters.select(None if slots is None else slots[rows])
        return self.head(hidden[rows]).float()
