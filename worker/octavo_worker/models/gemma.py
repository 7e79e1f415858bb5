"""Gemma 3's text model."""

from dataclasses import replace

from torch import Tensor

from octavo_kernels.interface.layers import Linear
from octavo_worker.layers.attention import SelfAttention
from octavo_worker.models.llama import Llama


class Gemma3(Llama):
    """Llama with a norm after each sublayer too."""

    mlp_norm_module = "pre_feedforward_layernorm"
    activation_setting = "hidden_activation"

    def mixer(self, layer: str, index: int) -> SelfAttention:
        attention = super().mixer(layer, index)
        assert isinstance(attention, SelfAttention)
        output = self._with_norm(attention.output, f"{layer}.post_attention_layernorm")
        return replace(attention, output=output)

    def mlp(self, layer: str, index: int) -> Linear:
        return self._with_norm(super().mlp(layer, index), f"{layer}.post_feedforward_layernorm")

    def norm_weight(self, name: str, size: int) -> Tensor:
        return 1 + super().norm_weight(name, size)

    def embedding_scale(self) -> float:
        return float(self.width**0.5)

    def attention_scale(self, head_size: int) -> float:
        return float(self.config["query_pre_attn_scalar"] ** -0.5)

    def _with_norm(self, sublayer: Linear, name: str) -> Linear:
        norm = self.norm(name)
        return lambda x: norm(sublayer(x), None)
