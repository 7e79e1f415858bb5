"""The model of OLMo 2 and OLMo 3."""

from dataclasses import replace

import torch
from torch import Tensor

from octavo_kernels.interface.graphs import Context, Inputs
from octavo_kernels.interface.layers import Linear
from octavo_worker.layers.decoder import DecoderLayer
from octavo_worker.loading.layer_loader import LayerLoader
from octavo_worker.models.llama import Llama


class Olmo(Llama):
    """Llama with each norm after its sublayer, and norms over all queries and over all keys."""

    def __init__(self, loader: LayerLoader) -> None:
        super().__init__(loader)
        self._add = loader.backend.pointwise()

    def forward(self, inputs: Inputs, context: Context) -> Tensor:
        residual, _ = self.embed(inputs)
        for layer in self.layers:
            self._add(layer.mixer_norm(layer.mixer(residual, context), None), addend=residual)
            self._add(layer.mlp_norm(layer.mlp(residual), None), addend=residual)
        return self.final_norm(residual, None)

    def layer(self, name: str, index: int) -> DecoderLayer:
        return DecoderLayer(
            self.norm(f"{name}.post_attention_layernorm"),
            self.mixer(name, index),
            self.norm(f"{name}.post_feedforward_layernorm"),
            self.mlp(name, index),
        )

    def qkv(self, name: str, index: int) -> Linear:
        size = self.family.head_size(index)
        counts = {"q": self.config["num_attention_heads"], "k": self.family.num_kv_heads(index)}
        weights = [self.norm_weight(f"{name}.{k}_norm", n * size) for k, n in counts.items()]
        project, normalise = super().qkv(name, index), self._norm_across_ranks(weights, size)
        return lambda x: normalise(project(x))

    def _norm_across_ranks(self, weights: list[Tensor], head_size: int) -> Linear:
        """Each rank normalises the heads of all the ranks, and keeps its own."""
        backend, shard = self.loader.backend, self.loader.shard
        ranks = [replace(shard, rank=rank) for rank in range(shard.size)]
        parts = [[each[rank.part(len(each), head_size)] for rank in ranks] for each in weights]
        norm = backend.section_norm(list(map(torch.cat, parts)), self.norm_epsilon())
        if shard.size == 1:
            return norm
        q, k = (len(each[0]) for each in parts)

        def gather(qkv: Tensor) -> Tensor:
            found = shard.all_gather(qkv[:, : q + k])
            return torch.cat([x[:, :q] for x in found] + [x[:, q:] for x in found], dim=1)

        def keep(qkv: Tensor, whole: Tensor) -> Tensor:
            qkv[:, :q] = whole[:, q * shard.rank :][:, :q]
            qkv[:, q : q + k] = whole[:, q * shard.size + k * shard.rank :][:, :k]
            return qkv

        gathered, kept = backend.op(gather), backend.op(keep)
        return lambda qkv: kept(qkv, norm(gathered(qkv)))
