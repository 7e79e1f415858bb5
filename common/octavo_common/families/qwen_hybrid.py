"""Qwen3.5 and its successors, and Qwen3-Next: hybrids of gated delta nets and attention."""

from octavo_common.errors import FatalError, check_one_of
from octavo_common.families.family import Config, ExpertsShape, LinearShape
from octavo_common.families.llama import LlamaFamily
from octavo_common.families.qwen import is_dense

# In the order of the kernels' `StateShape`.
DELTA_SETTINGS = (
    "linear_num_key_heads",
    "linear_num_value_heads",
    "linear_key_head_dim",
    "linear_value_head_dim",
    "linear_conv_kernel_dim",
)


class Qwen35Family(LlamaFamily):
    """Qwen3 with a gated delta net in most layers, and a gate on attention in the others."""

    model = "qwen_hybrid:Qwen35"
    settings = LlamaFamily.settings | {"layer_types", *DELTA_SETTINGS}
    activations = ("silu", "swish")
    layer_types = ("full_attention", "linear_attention")
    has_partial_rope = True
    has_qk_norm = True

    def has_bias(self, kind: str) -> bool:
        return kind != "mlp" and self.config["attention_bias"]

    def is_recurrent(self, layer: int) -> bool:
        return bool(self.config["layer_types"][layer] == "linear_attention")

    def rope(self, layer: int) -> Config | None:
        return None if self.is_recurrent(layer) else super().rope(layer)

    def mixer_linears(self, layer: int) -> dict[str, LinearShape]:
        """The output projection comes last."""
        if not self.is_recurrent(layer):
            linears = super().mixer_linears(layer)
            q = linears["self_attn.q_proj"]
            return linears | {"self_attn.q_proj": q._replace(sections=[2 * q.outputs])}
        width = self.config["hidden_size"]
        key_heads, value_heads, key_size, value_size, _ = map(
            self.config.__getitem__, DELTA_SETTINGS
        )
        sections = self.delta_sections(key_heads * key_size, value_heads * value_size, value_heads)
        inputs = {f"linear_attn.in_proj_{k}": LinearShape(width, v) for k, v in sections.items()}
        return inputs | {"linear_attn.out_proj": LinearShape(value_heads * value_size, [width])}

    def delta_sections(self, keys: int, values: int, heads: int) -> dict[str, list[int]]:
        """The outputs of each of a delta net's input projections."""
        return {"qkv": [keys, keys, values], "z": [values], "b": [heads], "a": [heads]}

    def check(self) -> None:
        # Qwen states the delta net's gate, though transformers does not read the setting.
        gate = self.config.get("output_gate_type") or "swish"
        check_one_of("output_gate_type", gate, self.activations)
        if "full_attention" not in self.config["layer_types"]:
            raise FatalError(
                "a model with no full_attention among its layer_types is not supported"
            )
        for name in DELTA_SETTINGS:
            if self.config[name] < 1:
                raise FatalError(f"the setting {name} must be above 0")
        if self.config["linear_num_value_heads"] % self.config["linear_num_key_heads"]:
            raise FatalError("linear_num_key_heads does not divide linear_num_value_heads")


class Qwen35MoeFamily(Qwen35Family):
    """Qwen3.5 with a mixture of experts, and a gated expert that every token takes."""

    settings = Qwen35Family.settings | {"num_experts", "num_experts_per_tok"}
    settings |= {"moe_intermediate_size", "shared_expert_intermediate_size"}

    def experts(self, layer: int) -> ExpertsShape | None:
        names = "num_experts", "moe_intermediate_size", "num_experts_per_tok"
        count, inner, top_k = map(self.config.__getitem__, names)
        return ExpertsShape(count, inner, top_k, normalize=True)

    def layer_linears(self, layer: int) -> dict[str, LinearShape]:
        linears = super().layer_linears(layer)
        if self.experts(layer):
            inner = self.config["shared_expert_intermediate_size"]
            linears |= self.mlp_linears("mlp.shared_expert", inner)
            linears["mlp.shared_expert_gate"] = LinearShape(self.config["hidden_size"], [1])
        return linears


class Qwen3NextFamily(Qwen35MoeFamily):
    """Qwen3.5's forerunner, which stores a delta net's inputs key head by key head."""

    model = "qwen_hybrid:Qwen3Next"
    settings = Qwen35MoeFamily.settings | {
        "decoder_sparse_step",
        "mlp_only_layers",
        "norm_topk_prob",
    }

    def delta_sections(self, keys: int, values: int, heads: int) -> dict[str, list[int]]:
        return {"qkvz": [2 * (keys + values)], "ba": [2 * heads]}

    def experts(self, layer: int) -> ExpertsShape | None:
        shape = super().experts(layer)
        if not (shape and shape.count) or is_dense(self.config, layer):
            return None
        return shape._replace(normalize=self.config["norm_topk_prob"])
