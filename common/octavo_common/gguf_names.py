"""The name that transformers has for each tensor of a GGUF file."""

import re
from collections.abc import Iterable

from octavo_common.errors import FatalError

ROPE_FACTORS = "rope_freqs.weight"  # it is part of the config

_LLAMA = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "blk.{}.attn_norm": "model.layers.{}.input_layernorm",
    "blk.{}.attn_q": "model.layers.{}.self_attn.q_proj",
    "blk.{}.attn_k": "model.layers.{}.self_attn.k_proj",
    "blk.{}.attn_v": "model.layers.{}.self_attn.v_proj",
    "blk.{}.attn_output": "model.layers.{}.self_attn.o_proj",
    "blk.{}.ffn_norm": "model.layers.{}.post_attention_layernorm",
    "blk.{}.ffn_gate": "model.layers.{}.mlp.gate_proj",
    "blk.{}.ffn_up": "model.layers.{}.mlp.up_proj",
    "blk.{}.ffn_down": "model.layers.{}.mlp.down_proj",
}
_HEAD_NORMS = {f"blk.{{}}.attn_{k}_norm": f"model.layers.{{}}.self_attn.{k}_norm" for k in "qk"}
_GPT2 = {
    "token_embd": "transformer.wte",
    "position_embd": "transformer.wpe",
    "output_norm": "transformer.ln_f",
    "output": "lm_head",
    "blk.{}.attn_norm": "transformer.h.{}.ln_1",
    "blk.{}.attn_qkv": "transformer.h.{}.attn.c_attn",
    "blk.{}.attn_output": "transformer.h.{}.attn.c_proj",
    "blk.{}.ffn_norm": "transformer.h.{}.ln_2",
    "blk.{}.ffn_up": "transformer.h.{}.mlp.c_fc",
    "blk.{}.ffn_down": "transformer.h.{}.mlp.c_proj",
}
# By GGUF's name for the architecture. It stores a Mistral as a llama, and has no OPT.
ARCHITECTURES = {"gpt2": _GPT2, "llama": _LLAMA, "qwen2": _LLAMA, "qwen3": _LLAMA | _HEAD_NORMS}


def rename(architecture: str, names: Iterable[str]) -> dict[str, str]:
    """Maps each name to transformers'. It refuses any other, which the model would leave unused."""
    modules = ARCHITECTURES[architecture]
    renamed = {}
    for name in names:
        module, _, kind = name.rpartition(".")
        template = re.sub(r"\d+", "{}", module, count=1)
        if template in modules and kind in ("weight", "bias") and "{" not in module:
            renamed[name] = f"{modules[template].format(*re.findall('[0-9]+', module))}.{kind}"
        elif name != ROPE_FACTORS:
            raise FatalError(f"its tensor {name!r} is no part of a {architecture} that Octavo runs")
    return renamed
