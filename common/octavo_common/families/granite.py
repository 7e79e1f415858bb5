"""Granite, dense or as a mixture of experts."""

from octavo_common.errors import FatalError
from octavo_common.families.family import ExpertsShape
from octavo_common.families.llama import EXPERT_SETTINGS, LlamaFamily, experts_of

_POSITIVE = ("attention_multiplier", "logits_scaling", "residual_multiplier")


class GraniteFamily(LlamaFamily):
    """Llama with multipliers for the embedding, the scores, each update and the logits."""

    model = "granite:Granite"
    settings = LlamaFamily.settings | {"embedding_multiplier", *_POSITIVE}

    def check(self) -> None:
        for name in _POSITIVE:
            if not self.config[name] > 0:
                raise FatalError(f"the setting {name} must be above 0")


class GraniteMoeFamily(GraniteFamily):
    """Granite with a mixture of experts in place of each MLP."""

    settings = GraniteFamily.settings | EXPERT_SETTINGS
    renames = (
        (r"\.block_sparse_moe\.", ".mlp."),
        (r"\.mlp\.input_linear\.weight$", ".mlp.experts.gate_up_proj"),
        (r"\.mlp\.output_linear\.weight$", ".mlp.experts.down_proj"),
        (r"\.mlp\.router(\.layer)?\.", ".mlp.gate."),
    )

    def experts(self, layer: int) -> ExpertsShape:
        return experts_of(self.config)
