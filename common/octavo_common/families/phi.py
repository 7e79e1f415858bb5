"""Phi-3 and Phi-4."""

from octavo_common.families.family import LinearShape
from octavo_common.families.mistral import MistralFamily


class Phi3Family(MistralFamily):
    """Mistral with Q, K and V in one tensor, and the gate and up projections in another."""

    model = "phi:Phi3"
    settings = MistralFamily.settings | {"original_max_position_embeddings"}
    has_partial_rope = True

    def mixer_linears(self, layer: int) -> dict[str, LinearShape]:
        q, k, v, output = super().mixer_linears(layer).values()
        qkv = q._replace(sections=[q.outputs, k.outputs, v.outputs])
        return {"self_attn.qkv_proj": qkv, "self_attn.o_proj": output}

    def mlp_linears(self, name: str = "mlp", inner: int = 0) -> dict[str, LinearShape]:
        gate, up, down = super().mlp_linears(name, inner).values()
        gate_up = LinearShape(up.inputs, [gate.outputs, up.outputs])
        return {f"{name}.gate_up_proj": gate_up, f"{name}.down_proj": down}
