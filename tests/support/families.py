"""A small random checkpoint of each model family, with all that sets the family apart."""

from copy import deepcopy

import pytest
import torch

from tests.support import in_process, oracle
from tests.support.checkpoints import (
    VOCAB_SIZE,
    write_gpt2,
    write_llama,
    write_multimodal,
    write_opt,
)
from tests.support.servers import random_prompt

WINDOWED = {"use_sliding_window": True, "sliding_window": 24, "max_window_layers": 1}
_MIXED = {
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    "sliding_window": 20,
}
GEMMA = _MIXED | {"query_pre_attn_scalar": 40}
_GRANITE = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.3,
    "attention_multiplier": 0.1,
    "logits_scaling": 0.7,
    "rms_norm_eps": 0.05,
}
LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 500.0,
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0, 1.1, 1.2, 1.4, 1.7, 2.0],
    "long_factor": [1.5, 2.0, 3.0, 5.0, 9.0, 17.0],
}
_PHI = {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 100, "pad_token_id": 0}
_EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 104}
_QWEN3_MOE = {"moe_intermediate_size": 40, "norm_topk_prob": True, "mlp_only_layers": [0]}
HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
}
_SHARED_EXPERT = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 40}
_SHARED_EXPERT |= {"shared_expert_intermediate_size": 56}
_GEMMA4 = {
    "num_hidden_layers": 5,
    "layer_types": ["sliding_attention", *2 * ["sliding_attention", "full_attention"]],
    "sliding_window": 20,
    "global_head_dim": 32,
    "final_logit_softcapping": 3.0,
}
_PER_LAYER = {"hidden_size_per_layer_input": 12, "vocab_size_per_layer_input": VOCAB_SIZE}
_PER_LAYER |= {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
_GEMMA4_MOE = {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2}
_GEMMA4_MOE |= {"moe_intermediate_size": 40, "hidden_size_per_layer_input": 0}
_GEMMA4_MOE |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "global_head_dim": 512}
_GEMMA4_MOE |= {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
_YARN = {"rope_type": "yarn", "factor": 64.0, "original_max_position_embeddings": 16}
_YARN |= {"rope_theta": 500.0}
_MINISTRAL3 = {"rope_parameters": _YARN | {"llama_4_scaling_beta": 0.3}}
_OLMO3 = {
    "full_attention": _YARN,
    "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
}
FAMILIES = {
    "llama": (write_llama, {}),
    "gpt2": (write_gpt2, {}),
    "mistral": (write_llama, {"family": "mistral", "sliding_window": 24}),
    "ministral": (write_llama, {"family": "ministral", **_MIXED}),
    "mixtral": (write_llama, {"family": "mixtral", **_EXPERTS}),
    "qwen2": (write_llama, {"family": "qwen2", **WINDOWED}),
    "qwen3": (write_llama, {"family": "qwen3", "tie_word_embeddings": True}),
    "qwen3_moe": (write_llama, {"family": "qwen3_moe", **_EXPERTS, **_QWEN3_MOE}),
    "gemma3_text": (write_llama, {"family": "gemma3_text", "head_dim": 256, **GEMMA}),
    "gemma3": (write_multimodal, {"family": "gemma3", **GEMMA}),
    "phi3": (write_llama, {"family": "phi3", "hidden_size": 96, **_PHI}),
    "granite": (write_llama, {"family": "granite", **_GRANITE}),
    "granitemoe": (write_llama, {"family": "granitemoe", **_GRANITE, **_EXPERTS}),
    "qwen3_5": (write_llama, {"family": "qwen3_5_text", **HYBRID}),
    "qwen3_5_moe": (write_multimodal, {"family": "qwen3_5_moe", **HYBRID, **_SHARED_EXPERT}),
    "qwen3_next": (
        write_llama,
        {"family": "qwen3_next", **HYBRID, **_SHARED_EXPERT, "mlp_only_layers": [1]},
    ),
    "gemma4": (write_multimodal, {"family": "gemma4", **_GEMMA4, **_PER_LAYER}),
    "gemma4_moe": (write_llama, {"family": "gemma4_text", **_GEMMA4 | _GEMMA4_MOE}),
    "gpt_oss": (write_llama, {"family": "gpt_oss", **_EXPERTS, "sliding_window": 20}),
    "smollm3": (write_llama, {"family": "smollm3", "no_rope_layer_interval": 2, "pad_token_id": 0}),
    "olmo2": (write_llama, {"family": "olmo2"}),
    "olmo3": (write_llama, {"family": "olmo3", **_MIXED, "rope_parameters": _OLMO3}),
    "ministral3": (write_multimodal, {"family": "mistral3", **_MINISTRAL3}),
    "opt": (write_opt, {}),
    "opt-350m": (write_opt, {"do_layer_norm_before": False, "word_embed_proj_dim": 24}),
}


def write(folder, name, **changes):
    writer, settings = FAMILIES[name]
    return writer(folder, **deepcopy(settings) | changes)  # transformers changes the dicts


def assert_equals_transformers(folder, prompt_length=30, expected_folder=None, **options):
    loaded, prompt = in_process.Worker(folder, **options), random_prompt(prompt_length)
    loaded.rank.runner.cache.blocks.fill_(torch.nan)
    tokens, logprobs = loaded.generate(prompt, 6)
    best, expected = oracle.logprobs(expected_folder or folder, prompt, tokens).max(dim=1)
    assert tokens == expected.tolist()
    assert logprobs == pytest.approx(best.tolist(), abs=1e-4)
