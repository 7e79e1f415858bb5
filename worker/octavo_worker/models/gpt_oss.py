"""gpt-oss's model."""

from dataclasses import replace

import torch

from octavo_kernels.interface.cache import AttentionLayer
from octavo_worker.models.llama import Llama


class GptOss(Llama):
    """Llama with a sink for each head, and experts with a clamped activation."""

    experts_activation = "clamped_silu"

    def attention(self, name: str, index: int) -> AttentionLayer:
        loader, count = self.loader, self.config["num_attention_heads"]
        sinks = loader.checkpoint.tensor(f"{name}.sinks", count, part=(loader.shard.part(count),))
        sinks = sinks.to(loader.backend.device, torch.float32)
        return replace(super().attention(name, index), sinks=sinks)
