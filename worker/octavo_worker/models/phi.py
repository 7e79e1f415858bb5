"""Phi-3 and Phi-4. rotary.py has their partial RoPE and their LongRoPE."""

from octavo_kernels.interface.layers import Projection
from octavo_worker.models.mistral import Mistral


class Phi3(Mistral):
    """Mistral with Q, K and V in one tensor, and the gate and up projections in another."""

    def qkv(self, name: str) -> list[Projection]:
        sizes = [self.q_size, self.kv_size, self.kv_size]
        return self.loader.fused_column_parallel(f"{name}.qkv_proj", sizes, self.width, bias=False)

    def gate_and_up(self, name: str, inner: int) -> list[Projection]:
        return self.loader.fused_column_parallel(
            f"{name}.gate_up_proj", [inner, inner], self.width, bias=False
        )
