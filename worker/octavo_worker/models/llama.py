"""Llama's model, which also runs every family that differs only in its record."""

from collections.abc import Sequence

import torch
from torch import Tensor

from octavo_common.families.family import ExpertsShape
from octavo_common.families.llama import LlamaFamily
from octavo_kernels.interface.cache import AttentionLayer, Heads, window_of
from octavo_kernels.interface.graphs import Inputs
from octavo_kernels.interface.layers import Activation, Linear, Norm
from octavo_worker.layers.attention import SelfAttention
from octavo_worker.layers.decoder import DecoderLayer, Mixer
from octavo_worker.layers.mlp import ACTIVATIONS, load_mlp_shard
from octavo_worker.loading.layer_loader import LayerLoader
from octavo_worker.models.base import Model


class Llama(Model):
    """A subclass overrides the attributes and the methods wherever its family differs."""

    family: LlamaFamily
    qkv_modules: Sequence[str] = ("q_proj", "k_proj", "v_proj")
    gate_and_up_modules: Sequence[str] = ("gate_proj", "up_proj")
    mlp_norm_module = "post_attention_layernorm"
    activation_setting = "hidden_act"
    experts_activation: Activation | None = None  # if it is not the config's

    def __init__(self, loader: LayerLoader) -> None:
        super().__init__(loader)
        config = self.config
        self.width: int = config["hidden_size"]
        self.activation: str = config[self.activation_setting]
        self.embedding, self.head = loader.embedding_and_head("model.embed_tokens", self.width)
        scale = self.embedding_scale()
        self._scale = None if scale == 1 else loader.backend.pointwise(scale=scale)
        self.layers = [self.layer(f"model.layers.{i}", i) for i in range(self.family.num_layers)]
        self.final_norm = self.norm("model.norm")

    def embed(self, inputs: Inputs) -> tuple[Tensor, None]:
        residual = self.embedding.lookup(inputs.token_ids)
        return self._scale(residual) if self._scale else residual, None

    def layer(self, name: str, index: int) -> DecoderLayer:
        return DecoderLayer(
            self.norm(f"{name}.input_layernorm", feeds_linear=True),
            self.mixer(name, index),
            self.norm(f"{name}.{self.mlp_norm_module}", feeds_linear=True),
            self.mlp(name, index),
        )

    def mixer(self, layer: str, index: int) -> Mixer:
        name = f"{layer}.self_attn"
        qkv, settings = self.qkv(name, index), self.attention(name, index)
        return SelfAttention(qkv, settings, self.loader.row_parallel(f"{name}.o_proj"))

    def qkv(self, name: str, index: int) -> Linear:
        return self.loader.fused_linear(f"{name}.{module}" for module in self.qkv_modules)

    def attention(self, name: str, index: int) -> AttentionLayer:
        family, shard = self.family, self.loader.shard
        size = family.head_size(index)
        num_heads = shard.heads(self.config["num_attention_heads"], "heads")
        heads = Heads(num_heads, shard.kv_heads(family.num_kv_heads(index)), size)
        rope = family.rope(index)
        return AttentionLayer(
            index=self.keep_keys(index, heads),
            scale=self.attention_scale(size),
            rotary=self.rotary.table(rope, size) if rope else None,
            window=window_of(family.cache_spec(index)),
            head_norms=self.head_norms(name, index) if family.has_qk_norm else None,
            norm_epsilon=self.norm_epsilon(),
        )

    def head_norms(self, name: str, index: int, kinds: str = "qk") -> Tensor:
        size = self.family.head_size(index)
        weights = [self.norm_weight(f"{name}.{kind}_norm", size) for kind in kinds]
        return torch.stack(weights).to(self.loader.backend.device)

    def mlp(self, layer: str, index: int) -> Linear:
        name = f"{layer}.mlp"
        if shape := self.family.experts(index):
            return self.loader.summed_over_ranks(self.experts(name, shape))
        return self.loader.summed_over_ranks(self.dense_mlp(name))

    def dense_mlp(self, name: str) -> Linear:
        """This rank's share, like `experts`."""
        widening = [f"{name}.{module}" for module in self.gate_and_up_modules]
        return load_mlp_shard(self.loader, widening, f"{name}.down_proj", self.activation)

    def experts(self, name: str, shape: ExpertsShape) -> Linear:
        router = self.loader.router(f"{name}.gate", self.width, shape.count, bias=shape.bias)
        activation = self.experts_activation or ACTIVATIONS[self.activation]
        mixture = self.loader.experts(f"{name}.experts", self.width, shape, activation)
        return lambda x: mixture(x, router(x))

    def norm(self, name: str, feeds_linear: bool = False) -> Norm:
        weight = self.norm_weight(name, self.width)
        return self.loader.backend.norm(
            weight, None, self.norm_epsilon(), feeds_linear=feeds_linear
        )

    def norm_weight(self, name: str, size: int) -> Tensor:
        return self.loader.checkpoint.tensor(f"{name}.weight", size).float()

    def norm_epsilon(self) -> float:
        return float(self.config["rms_norm_eps"])

    def embedding_scale(self) -> float:
        return 1

    def attention_scale(self, head_size: int) -> float:
        return float(head_size**-0.5)
