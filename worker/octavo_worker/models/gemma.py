"""Gemma 3's text model."""

from torch import Tensor

from octavo_common.architectures import Config
from octavo_kernels.interface.layers import Activation, Linear
from octavo_worker.models.base import ACTIVATIONS
from octavo_worker.models.llama import Layer, Llama, window_by_layer_type


class Gemma3(Llama):
    """Llama with a norm after each sublayer too, and a window in most layers."""

    has_qk_norm = True

    def window(self, index: int) -> int:
        return window_by_layer_type(self.config, index)

    def rope(self, index: int) -> Config:
        return dict(self.config["rope_parameters"][self.config["layer_types"][index]])

    def embedding_scale(self) -> float:
        return float(self.width**0.5)

    def attention_scale(self) -> float:
        return float(self.config["query_pre_attn_scalar"] ** -0.5)

    def activation(self) -> Activation:
        return ACTIVATIONS[self.config["hidden_activation"]]

    def has_bias(self, kind: str) -> bool:
        return kind != "mlp" and self.config["attention_bias"]

    def norm_weight(self, name: str, size: int) -> Tensor:
        return 1 + super().norm_weight(name, size)

    def layer(self, name: str, index: int, mlp_norm: str = "pre_feedforward_layernorm") -> Layer:
        layer = super().layer(name, index, mlp_norm)
        return layer._replace(
            output=self._with_norm(layer.output, f"{name}.post_attention_layernorm"),
            mlp=self._with_norm(layer.mlp, f"{name}.post_feedforward_layernorm"),
        )

    def _with_norm(self, sublayer: Linear, name: str) -> Linear:
        norm = self.norm(name)
        return lambda x: norm(sublayer(x), None)
