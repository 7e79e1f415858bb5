"""SmolLM3."""

from octavo_common.cache_specs import CacheSpec
from octavo_common.families.family import Config
from octavo_common.families.llama import LlamaFamily, spec_by_layer_type


class SmolLM3Family(LlamaFamily):
    """Llama with no RoPE in some layers."""

    settings = LlamaFamily.settings | {"no_rope_layers", "no_rope_layer_interval"}
    settings |= {"layer_types", "sliding_window", "use_sliding_window"}

    def rope(self, layer: int) -> Config | None:
        return super().rope(layer) if self.config["no_rope_layers"][layer] else None

    def cache_spec(self, layer: int) -> CacheSpec:
        return spec_by_layer_type(self.config, layer)
