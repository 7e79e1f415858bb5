"""Phi-3 and Phi-4."""

from octavo_worker.models.llama import Llama


class Phi3(Llama):
    """Llama with Q, K and V in one tensor, and the gate and up projections in another."""

    qkv_modules = ("qkv_proj",)
    gate_and_up_modules = ("gate_up_proj",)
