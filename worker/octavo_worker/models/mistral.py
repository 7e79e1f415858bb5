"""Mistral, Ministral and Mixtral."""

from octavo_kernels.interface.layers import Linear
from octavo_worker.models.llama import Llama, window_by_layer_type


class Mistral(Llama):
    """Llama with no biases, and an optional sliding window in every layer."""

    def window(self, index: int) -> int:
        return self.config["sliding_window"] or 0

    def has_bias(self, kind: str) -> bool:
        return False


class Ministral(Mistral):
    """Mistral with the window in only some layers."""

    def window(self, index: int) -> int:
        return window_by_layer_type(self.config, index)


class Mixtral(Mistral):
    """Mistral with a mixture of experts in place of each MLP."""

    def mlp(self, name: str, index: int) -> Linear:
        return self.experts(name, self.config["intermediate_size"], normalize=True)
