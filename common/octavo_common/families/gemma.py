"""Gemma 3's text model."""

from octavo_common.cache_specs import CacheSpec
from octavo_common.families.llama import LlamaFamily, spec_by_layer_type


class Gemma3Family(LlamaFamily):
    """Llama with QK-norm, a norm after each sublayer too, and a window in most layers."""

    model = "gemma:Gemma3"
    settings = LlamaFamily.settings | {"hidden_activation", "query_pre_attn_scalar"}
    settings |= {"layer_types", "sliding_window", "_sliding_window_pattern"}
    has_qk_norm = True

    def has_bias(self, kind: str) -> bool:
        return kind != "mlp" and self.config["attention_bias"]

    def cache_spec(self, layer: int) -> CacheSpec:
        return spec_by_layer_type(self.config, layer)
