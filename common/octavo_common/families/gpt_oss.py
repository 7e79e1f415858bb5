"""The gpt-oss family."""

from octavo_common.cache_specs import CacheSpec
from octavo_common.families.family import ExpertsShape
from octavo_common.families.llama import (
    EXPERT_SETTINGS,
    LlamaFamily,
    experts_of,
    spec_by_layer_type,
)


class GptOssFamily(LlamaFamily):
    """Llama with attention sinks, a window in every other layer, and biased experts."""

    model = "gpt_oss:GptOss"
    settings = LlamaFamily.settings | EXPERT_SETTINGS | {"layer_types", "sliding_window"}
    activations = ("silu",)

    def cache_spec(self, layer: int) -> CacheSpec:
        return spec_by_layer_type(self.config, layer)

    def experts(self, layer: int) -> ExpertsShape:
        return experts_of(self.config)._replace(bias=True, is_interleaved=True)
