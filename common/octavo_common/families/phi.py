"""Phi-3 and Phi-4."""

from octavo_common.families.family import LinearShape
from octavo_common.families.mistral import MistralFamily


class Phi3Family(MistralFamily):
    """Mistral with Q, K and V in one tensor, and the gate and up projections in another."""

    model = "phi:Phi3"
    settings = MistralFamily.settings | {"original_max_position_embeddings"}
    has_partial_rope = True

    def attention_linears(self) -> dict[str, LinearShape]:
        q, k, v, output = super().attention_linears().values()
        qkv = LinearShape(q.inputs, [q.outputs, k.outputs, v.outputs])
        return {"self_attn.qkv_proj": qkv, "self_attn.o_proj": output}

    def mlp_linears(self) -> dict[str, LinearShape]:
        gate, up, down = super().mlp_linears().values()
        gate_up = LinearShape(up.inputs, [gate.outputs, up.outputs])
        return {"mlp.gate_up_proj": gate_up, "mlp.down_proj": down}
