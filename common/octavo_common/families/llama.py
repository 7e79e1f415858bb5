"""The Llama family, which most others are variations of."""

from collections.abc import Sequence
from typing import ClassVar

from octavo_common.cache_specs import CacheSpec, FullAttention, SlidingWindow
from octavo_common.families.family import Config, ExpertsShape, Family, Gguf, LinearShape, head_size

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
        (r"^(embed_tokens|layers|norm)\.", r"model.\1.")
    ]
    gguf = Gguf(
        modules={
            "token_embd": "model.embed_tokens",
            "output_norm": "model.norm",
            "output": "lm_head",
            "blk.{}.attn_norm": "model.layers.{}.input_layernorm",
            "blk.{}.attn_q": "model.layers.{}.self_attn.q_proj",
            "blk.{}.attn_k": "model.layers.{}.self_attn.k_proj",
            "blk.{}.attn_v": "model.layers.{}.self_attn.v_proj",
            "blk.{}.attn_output": "model.layers.{}.self_attn.o_proj",
            "blk.{}.ffn_norm": "model.layers.{}.post_attention_layernorm",
            "blk.{}.ffn_gate": "model.layers.{}.mlp.gate_proj",
            "blk.{}.ffn_up": "model.layers.{}.mlp.up_proj",
            "blk.{}.ffn_down": "model.layers.{}.mlp.down_proj",
        },
        sizes={"intermediate_size": "feed_forward_length"},
        floats={"rms_norm_eps": "attention.layer_norm_rms_epsilon"},
        interleaves_rope=True,
        windowed_type="mistral",
    )
    has_qk_norm = False  # whether each query and key head has an RMSNorm

    def has_bias(self, kind: str) -> bool:
        """Whether the projections of a kind have biases: qkv, output or mlp."""
        return bool(self.config["mlp_bias" if kind == "mlp" else "attention_bias"])

    def experts(self, layer: int) -> ExpertsShape | None:
        """The mixture of experts that a layer has in place of its MLP, if any."""
        return None

    def layer_linears(self, layer: int) -> dict[str, LinearShape]:
        return self.attention_linears() | ({} if self.experts(layer) else self.mlp_linears())

    def attention_linears(self) -> dict[str, LinearShape]:
        width, size = self.config["hidden_size"], head_size(self.config)
        q_size = self.config["num_attention_heads"] * size
        kv = LinearShape(width, [self.config["num_key_value_heads"] * size], self.has_bias("qkv"))
        return {
            "self_attn.q_proj": kv._replace(sections=[q_size]),
            "self_attn.k_proj": kv,
            "self_attn.v_proj": kv,
            "self_attn.o_proj": LinearShape(q_size, [width], self.has_bias("output")),
        }

    def mlp_linears(self) -> dict[str, LinearShape]:
        width, inner = self.config["hidden_size"], self.config["intermediate_size"]
        up = LinearShape(width, [inner], self.has_bias("mlp"))
        down = LinearShape(inner, [width], up.bias)
        return {"mlp.gate_proj": up, "mlp.up_proj": up, "mlp.down_proj": down}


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
