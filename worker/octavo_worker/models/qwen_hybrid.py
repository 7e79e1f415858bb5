"""The models of Qwen3.5 and Qwen3-Next."""

from dataclasses import replace
from itertools import accumulate

from torch import Tensor

from octavo_common.families.family import ExpertsShape
from octavo_common.families.qwen_hybrid import DELTA_SETTINGS, Qwen35Family
from octavo_kernels.interface.cache import AttentionLayer
from octavo_kernels.interface.layers import Linear
from octavo_kernels.interface.recurrence import Parts, StateShape
from octavo_worker.layers.decoder import Mixer
from octavo_worker.layers.delta_net import DeltaNet, load_delta_layer
from octavo_worker.models.llama import Llama

_STORED_ORDER = "queries", "keys", "values", "gates", "betas", "steps"


class Qwen35(Llama):
    """Llama with a gated delta net in most layers, and a gate on attention in the others."""

    family: Qwen35Family

    def mixer(self, layer: str, index: int) -> Mixer:
        if not self.family.is_recurrent(index):
            return super().mixer(layer, index)
        loader, state = self.loader, self.shape.state
        key_heads, value_heads, *sizes = map(self.config.__getitem__, DELTA_SETTINGS)
        heads = loader.shard.heads(key_heads, "linear key heads"), value_heads // loader.shard.size
        state = StateShape(state.num_layers + 1 if state else 1, *heads, *sizes)
        self.shape = replace(self.shape, state=state)

        sizes = [state.part_sizes[Parts._fields.index(part)] for part in _STORED_ORDER]
        places = self.places(sizes, state.num_key_heads)
        parts = Parts(**dict(zip(_STORED_ORDER, places, strict=True)))
        name = f"{layer}.linear_attn"
        settings = load_delta_layer(loader, name, state, parts, self.norm_epsilon())
        *inputs, output = (f"{layer}.{module}" for module in self.family.mixer_linears(index))
        return DeltaNet(loader.fused_linear(inputs), settings, loader.row_parallel(output))

    def places(self, sizes: list[int], num_heads: int) -> list[tuple[int, int]]:
        """Each part's first column and stride, from its size for one key head."""
        starts = accumulate(sizes, initial=0)
        return [(start * num_heads, size) for start, size in zip(starts, sizes, strict=False)]

    def attention(self, name: str, index: int) -> AttentionLayer:
        return replace(super().attention(name, index), is_gated=True)

    def experts(self, name: str, shape: ExpertsShape) -> Linear:
        routed, shared = super().experts(name, shape), self.dense_mlp(f"{name}.shared_expert")
        gate = self.loader.router(f"{name}.shared_expert_gate", self.width, 1)
        add_gated = self.loader.backend.pointwise("sigmoid")
        return lambda x: add_gated(gate(x), shared(x), routed(x))

    def norm_weight(self, name: str, size: int) -> Tensor:
        return 1 + super().norm_weight(name, size)


class Qwen3Next(Qwen35):
    """Qwen3.5 with each key head's parts side by side, in two projections."""

    def places(self, sizes: list[int], num_heads: int) -> list[tuple[int, int]]:
        first = sum(sizes[:4])
        qkvz = [(sum(sizes[:part]), first) for part in range(4)]
        return qkvz + [(first * num_heads + part * sizes[4], 2 * sizes[4]) for part in range(2)]
