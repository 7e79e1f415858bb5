"""The text models of Gemma 3 and Gemma 4."""

import re
from typing import Literal

from octavo_common.cache_specs import CacheSpec
from octavo_common.errors import FatalError, check_one_of
from octavo_common.families.family import ExpertsShape, LinearShape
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


class Gemma4Family(Gemma3Family):
    """Gemma 3 with larger heads in its full layers, and with last layers that may keep no keys.

    Small models give each layer an embedding of its own. Any experts are beside the MLP.
    """

    model = "gemma4:Gemma4"
    settings = Gemma3Family.settings | {
        "attention_k_eq_v", "enable_moe_block", "final_logit_softcapping",
        "hidden_size_per_layer_input", "moe_intermediate_size", "num_experts",
        "num_kv_shared_layers", "per_layer_config", "top_k_experts", "use_bidirectional_attention",
        "use_double_wide_mlp", "vocab_size_per_layer_input",
    }  # fmt: skip

    @property
    def per_layer_width(self) -> int:
        return int(self.config.get("hidden_size_per_layer_input") or 0)

    def head_size(self, layer: int) -> int:
        return self._of_layer(layer, "head_dim")

    def num_kv_heads(self, layer: int) -> int:
        return self._of_layer(layer, "num_key_value_heads")

    def kv_source(self, layer: int) -> int:
        """The layer whose keys and values this one attends to."""
        kinds = self.config["layer_types"]
        keeping = range(min(layer + 1, self.num_layers - self.config["num_kv_shared_layers"]))
        return max((each for each in keeping if kinds[each] == kinds[layer]), default=-1)

    def projections(self, layer: int) -> Literal["qkv", "qk", "q"]:
        if self.kv_source(layer) != layer:
            return "q"
        is_full = self.config["layer_types"][layer] == "full_attention"
        return "qk" if is_full and self.config["attention_k_eq_v"] else "qkv"

    def experts(self, layer: int) -> ExpertsShape | None:
        if not self.config.get("enable_moe_block"):
            return None
        names = "num_experts", "moe_intermediate_size", "top_k_experts"
        count, inner, top_k = map(self.config.__getitem__, names)
        return ExpertsShape(count, inner, top_k, normalize=True)

    def layer_linears(self, layer: int) -> dict[str, LinearShape]:
        width, kinds = self.config["hidden_size"], self.projections(layer)
        names = [f"self_attn.{kind}_proj" for kind in f"{kinds}o"]
        linears = {name: self.mixer_linears(layer)[name] for name in names}
        is_wide = kinds == "q" and self.config["use_double_wide_mlp"]
        linears |= self.mlp_linears(inner=self.config["intermediate_size"] * (1 + is_wide))
        if experts := self.experts(layer):
            linears["router.proj"] = LinearShape(width, [experts.count])
        if size := self.per_layer_width:
            linears["per_layer_input_gate"] = LinearShape(width, [size])
            linears["per_layer_projection"] = LinearShape(size, [width])
        return linears

    def outer_linears(self) -> dict[str, LinearShape]:
        shape = LinearShape(self.config["hidden_size"], [self.num_layers * self.per_layer_width])
        return {"model.per_layer_model_projection": shape} if self.per_layer_width else {}

    def is_unused(self, tensor: str) -> bool:
        """Published checkpoints have key and value weights for the layers that share others'."""
        match = re.match(r"model\.layers\.(\d+)\.self_attn\.[kv]_", tensor)
        return bool(match and (n := int(match[1])) < self.num_layers and self.kv_source(n) != n)

    def check(self) -> None:
        config = self.config
        check_one_of(
            "use_bidirectional_attention", config["use_bidirectional_attention"], [None, "vision"]
        )
        for changes in config.get("per_layer_config", {}).values():
            for name in changes:
                check_one_of(
                    "setting in per_layer_config", name, ["head_dim", "num_key_value_heads"]
                )
        if min(map(self.kv_source, range(self.num_layers))) < 0:
            raise FatalError("num_kv_shared_layers leaves some layers no keys and values to share")
        if self.per_layer_width and config["vocab_size_per_layer_input"] < config["vocab_size"]:
            raise FatalError("vocab_size_per_layer_input is less than vocab_size")

    def _of_layer(self, layer: int, name: str) -> int:
        changes = {int(key): each for key, each in self.config.get("per_layer_config", {}).items()}
        return int(changes.get(layer, {}).get(name, self.config[name]))
