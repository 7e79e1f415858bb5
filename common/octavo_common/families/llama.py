"""The Llama family, which most others are variations of."""

from collections.abc import Sequence
from typing import ClassVar

from octavo_common.cache_specs import CacheSpec, FullAttention, SlidingWindow
from octavo_common.families.family import Config, ExpertsShape, Family, LinearShape

EXPERT_SETTINGS = {"num_experts_per_tok", "num_local_experts"}


class LlamaFamily(Family):
    """RoPE, RMSNorm, grouped-query attention and a gated MLP."""

    model = "llama:Llama"
    settings = frozenset({
        "attention_bias", "head_dim", "hidden_act", "hidden_size", "intermediate_size",
        "max_position_embeddings", "mlp_bias", "num_attention_heads", "num_hidden_layers",
        "num_key_value_heads", "rms_norm_eps", "rope_parameters",
    })  # fmt: skip
    layers_name = "model.layers"
    renames: ClassVar[Sequence[tuple[str, str]]] = [
        (r"^(embed_tokens\w*|layers|norm|per_layer_\w+)\.", r"model.\1.")
    ]
    has_qk_norm = False  # whether each query and key head has an RMSNorm

    def has_bias(self, kind: str) -> bool:
        """Whether the projections of a kind have biases: qkv, output or mlp."""
        return bool(self.config["mlp_bias" if kind == "mlp" else "attention_bias"])

    def experts(self, layer: int) -> ExpertsShape | None:
        """The mixture of experts that a layer has in place of its MLP, if any."""
        return None

    def layer_linears(self, layer: int) -> dict[str, LinearShape]:
        return self.mixer_linears(layer) | ({} if self.experts(layer) else self.mlp_linears())

    def rope(self, layer: int) -> Config | None:
        """Some families have settings for each kind of layer."""
        rope: Config = self.config["rope_parameters"]
        return rope if "rope_type" in rope else dict(rope[self.config["layer_types"][layer]])

    def num_kv_heads(self, layer: int) -> int:
        return int(self.config["num_key_value_heads"])

    def mixer_linears(self, layer: int) -> dict[str, LinearShape]:
        width, size = self.config["hidden_size"], self.head_size(layer)
        q_size = self.config["num_attention_heads"] * size
        kv = LinearShape(
            width, [self.num_kv_heads(layer) * size], self.has_bias("qkv"), head_size=size
        )
        return {
            "self_attn.q_proj": kv._replace(sections=[q_size]),
            "self_attn.k_proj": kv,
            "self_attn.v_proj": kv,
            "self_attn.o_proj": LinearShape(q_size, [width], self.has_bias("output")),
        }

    def mlp_linears(self, name: str = "mlp", inner: int = 0) -> dict[str, LinearShape]:
        width, inner = self.config["hidden_size"], inner or self.config["intermediate_size"]
        up = LinearShape(width, [inner], self.has_bias("mlp"))
        down = LinearShape(inner, [width], up.bias)
        return {f"{name}.gate_proj": up, f"{name}.up_proj": up, f"{name}.down_proj": down}


def window_spec(config: Config) -> CacheSpec:
    """The cache spec of a layer that has the config's sliding window, if one is set."""
    return SlidingWindow(window) if (window := config["sliding_window"]) else FullAttention()


def spec_by_layer_type(config: Config, layer: int) -> CacheSpec:
    is_sliding = config["layer_types"][layer] == "sliding_attention"
    return window_spec(config) if is_sliding else FullAttention()


def experts_of(
    config: Config, inner: str = "intermediate_size", normalize: bool = True
) -> ExpertsShape:
    """`inner` names the setting for an expert's hidden size."""
    count, top_k = config["num_local_experts"], config["num_experts_per_tok"]
    return ExpertsShape(count, config[inner], top_k, normalize)
