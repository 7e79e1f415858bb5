"""The name that transformers has for each tensor of a GGUF file."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from octavo_common.errors import FatalError, check_one_of
from octavo_common.gguf_header import Header

ROPE_FACTORS = "rope_freqs.weight"  # a tensor that is read into the config

# A key is a module or a whole tensor's name. Several names are for a module that fuses them.
Names = Mapping[str, str]
_OUTER = {"token_embd": "model.embed_tokens", "output_norm": "model.norm"}


class Architecture(NamedTuple):
    """How llama.cpp's converter stores a family."""

    model_type: str
    layer: Names  # of the tensors in a layer
    outer: Names = _OUTER
    layers_name: str = "model.layers"
    interleaves_rope: bool = False  # whether queries and keys have RoPE's pairs side by side
    adds_one_to_norms: bool = False  # transformers stores these norms' weights less 1


_QKV = "self_attn.q_proj self_attn.k_proj self_attn.v_proj"
_LLAMA = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_qkv": _QKV,
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}
_QWEN3 = _LLAMA | {"attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm"}
_POST_NORM = {"post_attention_norm": "post_attention_layernorm"}
# {} stands for the expert, which is the tensor's first dimension.
_EACH_EXPERT = {
    f"ffn_{k}_exps": f"experts.{{}}.{k}_proj" for k in ("gate", "up", "gate_up", "down")
}
_EXPERTS = {"ffn_gate_inp": "mlp.gate"} | {k: f"mlp.{name}" for k, name in _EACH_EXPERT.items()}
_QWEN35 = {
    **_QWEN3,
    **_POST_NORM,
    "attn_qkv": f"linear_attn.in_proj_qkv {_QKV}",  # a layer has either the first or the others
    "attn_gate": "linear_attn.in_proj_z",
    "attn_qkv_gate": "linear_attn.in_proj_qkv linear_attn.in_proj_z",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta_alpha": "linear_attn.in_proj_b linear_attn.in_proj_a",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
}
_SHARED_EXPERT = {f"ffn_{k}_shexp": f"mlp.shared_expert.{k}_proj" for k in ("gate", "up", "down")}
_SHARED_EXPERT["ffn_gate_inp_shexp"] = "mlp.shared_expert_gate"
_GEMMA3 = {
    **_QWEN3,
    **_POST_NORM,
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_GEMMA4 = Architecture(
    "gemma4_text",
    {
        **_GEMMA3,
        **_EACH_EXPERT,
        "ffn_gate_inp": "router.proj",
        "ffn_gate_inp.scale": "router.scale",
        "ffn_down_exps.scale": "router.per_expert_scale",
        "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
        "post_ffw_norm_1": "post_feedforward_layernorm_1",
        "post_ffw_norm_2": "post_feedforward_layernorm_2",
        "inp_gate": "per_layer_input_gate",
        "proj": "per_layer_projection",
        "post_norm": "post_per_layer_input_norm",
        "layer_output_scale.weight": "layer_scalar",
    },
    {
        **_OUTER,
        "per_layer_token_embd": "model.embed_tokens_per_layer",
        "per_layer_model_proj": "model.per_layer_model_projection",
        "per_layer_proj_norm": "model.per_layer_projection_norm",
    },
)
_GPT2 = Architecture(
    "gpt2",
    {
        "attn_norm": "ln_1",
        "attn_qkv": "attn.c_attn",
        "attn_output": "attn.c_proj",
        "ffn_norm": "ln_2",
        "ffn_up": "mlp.c_fc",
        "ffn_down": "mlp.c_proj",
    },
    {
        "token_embd": "transformer.wte",
        "position_embd": "transformer.wpe",
        "output_norm": "transformer.ln_f",
    },
    "transformer.h",
)
_SINKS = {"attn_sinks.weight": "self_attn.sinks"}
ARCHITECTURES = {
    "gemma3": Architecture("gemma3_text", _GEMMA3, adds_one_to_norms=True),
    "gemma4": _GEMMA4,
    "gpt-oss": Architecture("gpt_oss", _LLAMA | _POST_NORM | _EXPERTS | _SINKS),
    "gpt2": _GPT2,
    "llama": Architecture("llama", _LLAMA, interleaves_rope=True),
    "qwen2": Architecture("qwen2", _LLAMA),
    "qwen3": Architecture("qwen3", _QWEN3),
    "qwen35": Architecture("qwen3_5_text", _QWEN35, adds_one_to_norms=True),
    "qwen35moe": Architecture(
        "qwen3_5_moe_text", _QWEN35 | _EXPERTS | _SHARED_EXPERT, adds_one_to_norms=True
    ),
    "qwen3moe": Architecture("qwen3_moe", _QWEN3 | _EXPERTS),
}


def architecture_of(header: Header) -> str:
    name = str(header.metadata.get("general.architecture"))
    check_one_of("GGUF architecture", name, ARCHITECTURES)
    return name


def rename(header: Header, num_layers: int) -> dict[str, list[str]]:
    """Maps each tensor's name to transformers' names. Refuses a tensor that no model would use.

    Layers from `num_layers` on only predict further tokens, and are left out.
    """
    kind = architecture_of(header)
    architecture, renamed = ARCHITECTURES[kind], {}
    for name in sorted(header.tensors.keys() - {ROPE_FACTORS}):
        names, prefix, own = {**architecture.outer, "output": "lm_head"}, "", name
        if match := re.fullmatch(r"blk\.(0|[1-9][0-9]{0,8})\.(.*)", name):
            if int(match[1]) >= num_layers:
                continue
            names, own = {**architecture.layer}, match[2]
            prefix = f"{architecture.layers_name}.{match[1]}."
        module, _, suffix = own.rpartition(".")
        if own in names:
            renamed[name] = [prefix + names[own]]
        elif module in names and suffix in ("weight", "bias"):
            renamed[name] = [f"{prefix}{each}.{suffix}" for each in names[module].split()]
        else:
            raise FatalError(f"its tensor {name!r} is no part of a {kind} that Octavo runs")
    return renamed
