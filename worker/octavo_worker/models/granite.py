"""Granite, dense or as a mixture of experts."""

from torch import Tensor

from octavo_kernels.interface.layers import Linear
from octavo_worker.models.llama import Llama


class Granite(Llama):
    """Llama with multipliers for the embedding, the scores, each update and the logits.

    No update is multiplied here. The residual stream is kept divided by that multiplier instead,
    which changes no RMSNorm's result if its epsilon is scaled to match.
    """

    def embedding_scale(self) -> float:
        return float(self.config["embedding_multiplier"] / self.config["residual_multiplier"])

    def norm_epsilon(self) -> float:
        return float(super().norm_epsilon() / self.config["residual_multiplier"] ** 2)

    def attention_scale(self) -> float:
        return float(self.config["attention_multiplier"])

    def norm_weight(self, name: str, size: int) -> Tensor:
        """The final norm does the scaling of the logits."""
        divisor: float = self.config["logits_scaling"] if name == "model.norm" else 1
        return super().norm_weight(name, size) / divisor


class GraniteMoe(Granite):
    """Granite with a mixture of experts in place of each MLP."""

    def mlp(self, name: str, index: int) -> Linear:
        return self.experts(name, self.config["intermediate_size"], normalize=True)
