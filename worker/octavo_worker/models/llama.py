"""Llama's model, which also runs every family that differs only in its record."""

from collections.abc import Sequence

import torch
from torch import Tensor

from octavo_common.families.family import Config, head_size
from octavo_common.families.llama import LlamaFamily
from octavo_kernels.interface.cache import AttentionLayer, AttentionShape, window_of
from octavo_kernels.interface.graphs import Inputs
from octavo_kernels.interface.layers import Linear, Norm
from octavo_worker.layers.attention import SelfAttention
from octavo_worker.layers.decoder import DecoderLayer
from octavo_worker.layers.mlp import ACTIVATIONS, load_mlp
from octavo_worker.loading.layer_loader import LayerLoader
from octavo_worker.models.base import Model


class Llama(Model):
    """A subclass overrides the attributes and the methods wherever its family differs."""

    family: LlamaFamily
    qkv_modules: Sequence[str] = ("q_proj", "k_proj", "v_proj")
    gate_and_up_modules: Sequence[str] = ("gate_proj", "up_proj")
    mlp_norm_module = "post_attention_layernorm"
    activation_setting = "hidden_act"

    def __init__(self, loader: LayerLoader) -> None:
        super().__init__(loader)
        config = self.config
        self.width: int = config["hidden_size"]
        self.shape = AttentionShape(
            num_layers=self.family.num_layers,
            num_heads=loader.shard.heads(config["num_attention_heads"], "heads"),
            num_kv_heads=loader.shard.heads(config["num_key_value_heads"], "KV heads"),
            head_size=head_size(config),
        )
        self.embedding, self.head = loader.embedding_and_head("model.embed_tokens", self.width)
        scale = self.embedding_scale()
        self._scale = None if scale == 1 else loader.backend.op(lambda x: x.mul_(scale))
        self.layers = [self.layer(f"model.layers.{i}", i) for i in range(self.shape.num_layers)]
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

    def mixer(self, layer: str, index: int) -> SelfAttention:
        loader, name = self.loader, f"{layer}.self_attn"
        qkv = loader.fused_linear(f"{name}.{module}" for module in self.qkv_modules)
        norms = None
        if self.family.has_qk_norm:
            weights = [self.norm_weight(f"{name}.{k}_norm", self.shape.head_size) for k in "qk"]
            norms = torch.stack(weights).to(loader.backend.device)
        rotary, window = self.rotary.table(self.rope(index)), window_of(self.cache_specs[index])
        settings = AttentionLayer(
            index, self.attention_scale(), rotary, window, norms, self.norm_epsilon()
        )
        return SelfAttention(qkv, settings, loader.row_parallel(f"{name}.o_proj"))

    def mlp(self, layer: str, index: int) -> Linear:
        name, activation = f"{layer}.mlp", self.config[self.activation_setting]
        if experts := self.family.experts(index):
            return self.loader.experts(name, self.width, experts, ACTIVATIONS[activation])
        widening = [f"{name}.{module}" for module in self.gate_and_up_modules]
        return load_mlp(self.loader, widening, f"{name}.down_proj", activation)

    def norm(self, name: str, feeds_linear: bool = False) -> Norm:
        weight = self.norm_weight(name, self.width)
        return self.loader.backend.norm(
            weight, None, self.norm_epsilon(), feeds_linear=feeds_linear
        )

    def norm_weight(self, name: str, size: int) -> Tensor:
        return self.loader.checkpoint.tensor(f"{name}.weight", size).float()

    def norm_epsilon(self) -> float:
        return float(self.config["rms_norm_eps"])

    def rope(self, index: int) -> Config:
        """A layer's RoPE settings."""
        return dict(self.config["rope_parameters"])

    def embedding_scale(self) -> float:
        return 1

    def attention_scale(self) -> float:
        return float(self.shape.head_size**-0.5)
