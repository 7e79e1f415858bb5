"""Granite's model, dense or with experts."""

from torch import Tensor

from octavo_worker.models.llama import Llama


class Granite(Llama):
    """Llama with multipliers for the embedding, the scores, each update and the logits.

    Multiplying each update would take two more operations in every layer. So the residual stream is
    kept divided by `residual_multiplier` instead, which changes no RMSNorm's result if the norm's
    epsilon is scaled to match.
    """

    def embedding_scale(self) -> float:
        return float(self.config["embedding_multiplier"] / self.config["residual_multiplier"])

    def norm_epsilon(self) -> float:
        return float(super().norm_epsilon() / self.config["residual_multiplier"] ** 2)

    def attention_scale(self, head_size: int) -> float:
        return float(self.config["attention_multiplier"])

    def norm_weight(self, name: str, size: int) -> Tensor:
        """The final norm does the scaling of the logits."""
        divisor: float = self.config["logits_scaling"] if name == "model.norm" else 1
        return super().norm_weight(name, size) / divisor
