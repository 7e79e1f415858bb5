"""Ministral 3's model."""

from dataclasses import replace

from octavo_kernels.interface.cache import AttentionLayer
from octavo_worker.models.llama import Llama


class Ministral3(Llama):
    """Llama with queries that grow each time a position passes the original context length."""

    def attention(self, name: str, index: int) -> AttentionLayer:
        rope = self.config["rope_parameters"]
        growth, period = rope["llama_4_scaling_beta"], rope["original_max_position_embeddings"]
        return replace(super().attention(name, index), growth=growth, growth_period=period)
