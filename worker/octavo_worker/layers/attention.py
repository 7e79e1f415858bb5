"""Attention, as a mixer."""

from dataclasses import dataclass

from torch import Tensor

from octavo_kernels.interface.cache import AttentionLayer
from octavo_kernels.interface.graphs import Context
from octavo_kernels.interface.layers import Linear


@dataclass(frozen=True)
class SelfAttention:
    """Causal attention over the paged KV cache, with its projections."""

    qkv: Linear
    settings: AttentionLayer
    output: Linear

    def __call__(self, x: Tensor, context: Context) -> Tensor:
        qkv = self.qkv(x)  # [tokens, (heads + 2 * KV heads) * head size]
        # QK-norm, RoPE, the write to the cache, and attention: [tokens, heads * head size].
        return self.output(context.attention(self.settings, qkv))
