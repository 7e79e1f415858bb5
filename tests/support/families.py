"""A small random checkpoint of each model family, with all that sets the family apart."""

from copy import deepcopy

import pytest
import torch

from tests.support import in_process, oracle
from tests.support.checkpoints import write_gpt2, write_llama, write_multimodal_gemma, write_opt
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
    "gemma3": (write_multimodal_gemma, GEMMA),
    "phi3": (write_llama, {"family": "phi3", "hidden_size": 96, **_PHI}),
    "granite": (write_llama, {"family": "granite", **_GRANITE}),
    "granitemoe": (write_llama, {"family": "granitemoe", **_GRANITE, **_EXPERTS}),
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
