"""Mistral, the Ministrals and Mixtral."""

from octavo_common.cache_specs import CacheSpec
from octavo_common.errors import FatalError
from octavo_common.families.family import Config, ExpertsShape
from octavo_common.families.llama import (
    EXPERT_SETTINGS,
    LlamaFamily,
    experts_of,
    spec_by_layer_type,
    window_spec,
)


class MistralFamily(LlamaFamily):
    """Llama with no biases, and an optional sliding window in every layer."""

    settings = LlamaFamily.settings | {"sliding_window"}

    @classmethod
    def model_type(cls, stated: Config) -> str:
        is_ministral = stated["model_type"] == "mistral" and "layer_types" in stated
        return "ministral" if is_ministral else super().model_type(stated)

    def has_bias(self, kind: str) -> bool:
        return False

    def cache_spec(self, layer: int) -> CacheSpec:
        return window_spec(self.config)


class MinistralFamily(MistralFamily):
    """Mistral with the window in only some layers."""

    settings = MistralFamily.settings | {"layer_types"}

    def cache_spec(self, layer: int) -> CacheSpec:
        return spec_by_layer_type(self.config, layer)


class Ministral3Family(MistralFamily):
    """Mistral with queries that grow with their position."""

    model = "mistral:Ministral3"

    def check(self) -> None:
        for name in ("llama_4_scaling_beta", "original_max_position_embeddings"):
            if not isinstance(self.config["rope_parameters"].get(name), int | float):
                raise FatalError(f"the setting rope_parameters has no {name}")


class MixtralFamily(MistralFamily):
    """Mistral with a mixture of experts in place of each MLP."""

    settings = MistralFamily.settings | EXPERT_SETTINGS
    renames = (
        (r"\.block_sparse_moe\.", ".mlp."),
        (r"(\.experts\.\d+)\.w1\.", r"\1.gate_proj."),
        (r"(\.experts\.\d+)\.w2\.", r"\1.down_proj."),
        (r"(\.experts\.\d+)\.w3\.", r"\1.up_proj."),
    )

    def experts(self, layer: int) -> ExpertsShape:
        return experts_of(self.config)
