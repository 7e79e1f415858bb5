"""Qwen2, Qwen3 and Qwen3-MoE."""

from octavo_common.cache_specs import CacheSpec
from octavo_common.families.family import Config, ExpertsShape
from octavo_common.families.llama import (
    EXPERT_SETTINGS,
    LlamaFamily,
    experts_of,
    spec_by_layer_type,
    window_spec,
)


class Qwen2Family(LlamaFamily):
    """Llama with a bias on Q, K and V, and optional sliding windows."""

    settings = LlamaFamily.settings | {"layer_types", "sliding_window"}
    settings |= {"max_window_layers", "use_sliding_window"}  # transformers puts these in those two

    def has_bias(self, kind: str) -> bool:
        return kind == "qkv"

    def cache_spec(self, layer: int) -> CacheSpec:
        return spec_by_layer_type(self.config, layer)


class Qwen3Family(Qwen2Family):
    """Qwen2 with QK-norm, and usually no biases."""

    has_qk_norm = True

    def has_bias(self, kind: str) -> bool:
        return kind != "mlp" and self.config["attention_bias"]


class Qwen3MoeFamily(Qwen3Family):
    """Qwen3 with a mixture of experts in some or all layers. Any window is in every layer."""

    settings = Qwen3Family.settings | EXPERT_SETTINGS
    settings |= {
        "decoder_sparse_step",
        "mlp_only_layers",
        "moe_intermediate_size",
        "norm_topk_prob",
    }

    def cache_spec(self, layer: int) -> CacheSpec:
        return window_spec(self.config)

    def experts(self, layer: int) -> ExpertsShape | None:
        config = self.config
        if is_dense(config, layer) or not config["num_local_experts"]:
            return None
        return experts_of(config, "moe_intermediate_size", config["norm_topk_prob"])


def is_dense(config: Config, layer: int) -> bool:
    """Whether a layer keeps its MLP, in a model that has experts."""
    return bool(layer in config["mlp_only_layers"] or (layer + 1) % config["decoder_sparse_step"])
