"""Small random models that each format's makers have quantised. write_samples.py makes them."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from tests.support import checkpoints, families

FOLDER = Path(__file__).parent
SAFETENSORS = sorted(file.parent.name for file in FOLDER.glob("*/dequantized.json"))

write_source = partial(
    checkpoints.write_llama,
    dtype=torch.float16,
    hidden_size=64,
    intermediate_size=96,
    num_hidden_layers=1,
    num_attention_heads=4,
    num_key_value_heads=2,
    tie_word_embeddings=True,
)
_write_wide = partial(
    write_source, hidden_size=256, intermediate_size=256, head_dim=64, num_attention_heads=4
)
_SCALED = {"factor": 4.0, "original_max_position_embeddings": 256, "rope_theta": 500.0}
_LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **_SCALED}
_EACH_TYPE = {
    "attn_q": "q2_k",
    "attn_k": "q5_1",
    "attn_v": "q4_1",
    "attn_output": "q5_0",
    "ffn_gate": "q3_k",
    "ffn_up": "q2_k",
    "ffn_down": "q5_k",
}
_NARROW = {"hidden_size": 32, "intermediate_size": 32}
_HYBRID = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"], **_NARROW}
_SMALL_EXPERTS = {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}


def _of_family(name, **changes):
    sizes = {"dtype": torch.float16, "hidden_size": 64, "head_dim": 16, "num_attention_heads": 4}
    return partial(families.write, name=name, **sizes | changes)


def _heads_of(size):
    return {"linear_key_head_dim": size, "linear_value_head_dim": size}


class Gguf(NamedTuple):
    write_source: Callable
    quantize: str  # llama-quantize's flags, and then its type
    pre_tokenizer: str = "default"


GGUF = {
    "llama-Q4_K_M": Gguf(partial(_write_wide, rope_parameters=_LLAMA3), "Q4_K_M"),
    "llama-mixed": Gguf(
        _write_wide,
        " ".join(f"--tensor-type {name}={kind}" for name, kind in _EACH_TYPE.items())
        + " --token-embedding-type q3_k Q2_K",
    ),
    "llama-F16": Gguf(
        partial(
            write_source,
            attention_bias=True,
            rope_parameters={"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0},
        ),
        "F16",
    ),
    "mistral-Q8_0": Gguf(
        partial(write_source, family="mistral", sliding_window=None, tie_word_embeddings=False),
        "Q8_0",
    ),
    "qwen2-Q4_0": Gguf(
        partial(write_source, family="qwen2", num_hidden_layers=2, vocab_size=320), "Q4_0", "qwen2"
    ),
    "qwen3-BF16": Gguf(
        partial(
            write_source,
            family="qwen3",
            head_dim=32,
            rope_parameters={"rope_type": "yarn", **_SCALED},
        ),
        "BF16",
        "qwen2",
    ),
    "qwen3_moe-Q4_0": Gguf(
        _of_family("qwen3_moe", moe_intermediate_size=32, mlp_only_layers=[], num_hidden_layers=1),
        "Q4_0",
        "qwen2",
    ),
    # Its output projection has one K-quant block, in which the converter has moved the heads.
    "qwen3_5-Q4_K_M": Gguf(_of_family("qwen3_5", **_HYBRID, **_heads_of(64)), "Q4_K_M", "qwen35"),
    "qwen3_5_moe-Q8_0": Gguf(
        _of_family("qwen3_5_moe", **_HYBRID, **_heads_of(32), **_SMALL_EXPERTS), "Q8_0", "qwen35"
    ),
    "gemma3-F16": Gguf(
        _of_family(
            "gemma3_text",
            **_NARROW,
            head_dim=16,
            query_pre_attn_scalar=16,
            num_hidden_layers=6,
            layer_types=None,
            rope_scaling={"rope_type": "linear", "factor": 8.0},
        ),
        "F16",
    ),
    "gemma4-Q8_0": Gguf(_of_family("gemma4", **_NARROW, hidden_size_per_layer_input=32), "Q8_0"),
    "gemma4_moe-Q8_0": Gguf(
        _of_family("gemma4_moe", **_NARROW, moe_intermediate_size=32, global_head_dim=32), "Q8_0"
    ),
    "gpt_oss-MXFP4": Gguf(_of_family("gpt_oss", **_NARROW, head_dim=16), "MXFP4_MOE", "gpt-4o"),
    "gpt2-Q8_0": Gguf(
        partial(checkpoints.write_gpt2, n_embd=32, n_layer=1, n_positions=256), "Q8_0", "gpt-2"
    ),
}
