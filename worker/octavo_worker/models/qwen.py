"""Qwen2, Qwen3 and Qwen3-MoE."""

from octavo_common import architectures
from octavo_kernels.interface.layers import Linear
from octavo_worker.models.llama import Llama, window_by_layer_type


class Qwen2(Llama):
    """Llama with a bias on Q, K and V, and optional sliding windows."""

    def window(self, index: int) -> int:
        return window_by_layer_type(self.config, index)

    def has_bias(self, kind: str) -> bool:
        return kind == "qkv"


class Qwen3(Qwen2):
    """Qwen2 with QK-norm, and as a rule no biases."""

    has_qk_norm = True

    def has_bias(self, kind: str) -> bool:
        return kind != "mlp" and self.config["attention_bias"]


class Qwen3Moe(Qwen3):
    """Qwen3 with a mixture of experts in some or all layers. Any window is in every layer."""

    def window(self, index: int) -> int:
        return self.config["sliding_window"] or 0

    def mlp(self, name: str, index: int) -> Linear:
        if not architectures.has_experts(self.config, index):
            return super().mlp(name, index)
        inner = self.config["moe_intermediate_size"]
        return self.experts(name, inner, normalize=self.config["norm_topk_prob"])
