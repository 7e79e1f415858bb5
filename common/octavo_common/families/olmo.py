"""OLMo 2 and OLMo 3."""

from octavo_common.cache_specs import CacheSpec
from octavo_common.families.llama import LlamaFamily, spec_by_layer_type


class Olmo2Family(LlamaFamily):
    """Llama with its norms after the sublayers, and norms over all queries and over all keys."""

    model = "olmo:Olmo"

    def has_bias(self, kind: str) -> bool:
        return kind != "mlp" and self.config["attention_bias"]


class Olmo3Family(Olmo2Family):
    """OLMo 2 with a window in most layers."""

    settings = Olmo2Family.settings | {"layer_types", "sliding_window"}

    def cache_spec(self, layer: int) -> CacheSpec:
        return spec_by_layer_type(self.config, layer)
