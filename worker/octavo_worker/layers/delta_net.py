"""A gated delta net, as a mixer."""

from dataclasses import dataclass

import torch
from torch import Tensor

from octavo_kernels.interface.graphs import Context
from octavo_kernels.interface.layers import Linear
from octavo_kernels.interface.recurrence import DeltaLayer, Parts, StateShape
from octavo_worker.loading.layer_loader import LayerLoader


@dataclass(frozen=True)
class DeltaNet:
    """The gated delta rule over each sequence's paged state, with its projections."""

    inputs: Linear
    settings: DeltaLayer
    output: Linear

    def __call__(self, x: Tensor, context: Context) -> Tensor:
        # The convolution, the rule and the gated norm: [tokens, value heads * value size].
        return self.output(context.recurrence(self.settings, self.inputs(x)))


def load_delta_layer(
    loader: LayerLoader, name: str, shape: StateShape, parts: Parts, epsilon: float
) -> DeltaLayer:
    """Reads the weights of the last of the shape's layers, whose heads are this rank's."""
    shard, device = loader.shard, loader.backend.device

    def read(kind: str, *sizes: int) -> Tensor:
        return loader.checkpoint.tensor(f"{name}.{kind}", *sizes).to(device, torch.float32)

    def own(whole: Tensor) -> Tensor:
        return whole[shard.part(len(whole))].contiguous()

    key_heads, value_heads = shape.num_key_heads * shard.size, shape.num_value_heads * shard.size
    channels = [key_heads * size for size in shape.part_sizes[:3]]  # of queries, keys and values
    stored = torch.split(read("conv1d.weight", sum(channels), 1, shape.num_taps), channels)
    taps = torch.cat([each.view(key_heads, -1, shape.num_taps) for each in stored], dim=1)
    return DeltaLayer(
        index=shape.num_layers - 1,
        parts=parts,
        taps=own(taps.transpose(1, 2)),
        rates=own(read("A_log", value_heads).double().exp().float()),  # the same on any processor
        biases=own(read("dt_bias", value_heads)),
        norm=read("norm.weight", shape.value_size),
        norm_epsilon=epsilon,
    )
