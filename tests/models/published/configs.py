"""The config.json of published checkpoints.

The text models' settings are whole. Left out are most settings of the towers, the ids of image and
audio tokens, and the writer's version.
"""

_FULL, _SLIDING = ["full_attention"], ["sliding_attention"]
_COMMON = {"attention_dropout": 0.0, "initializer_range": 0.02, "rms_norm_eps": 1e-6}
_SILU = _COMMON | {"hidden_act": "silu"}


def _sizes(layers, hidden, heads, kv_heads, inner=None):
    return {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
    } | ({"intermediate_size": inner} if inner else {})


def _multimodal(architecture, kind, text, **others):
    architectures = [f"{architecture}ForConditionalGeneration"]
    return {"architectures": architectures, "model_type": kind, "text_config": text} | others


# fmt: off
_DELTA = _SILU | {
    "full_attention_interval": 4, "head_dim": 256, "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128, "linear_num_key_heads": 16, "linear_value_head_dim": 128,
    "max_position_embeddings": 262144, "use_cache": True,
}
_QWEN_ROPE = {"rope_type": "default", "rope_theta": 10000000, "partial_rotary_factor": 0.25}
_QWEN36 = {
    "bos_token_id": 248044, "output_gate_type": "swish", "pad_token_id": None,
    "partial_rotary_factor": 0.25, "tie_word_embeddings": False,
}


def _qwen35_text(kind, sizes, value_heads, **others):
    return _DELTA | sizes | {
        "attention_bias": False, "attn_output_gate": True, "dtype": "bfloat16",
        "eos_token_id": 248044, "linear_num_value_heads": value_heads,
        "layer_types": (3 * ["linear_attention"] + _FULL) * (sizes["num_hidden_layers"] // 4),
        "mamba_ssm_dtype": "float32", "model_type": f"{kind}_text", "mtp_num_hidden_layers": 1,
        "mtp_use_dedicated_embeddings": False, "vocab_size": 248320,
        "rope_parameters": _QWEN_ROPE | {"mrope_interleaved": True, "mrope_section": [11, 11, 10]},
    } | others


def _qwen35(architecture, kind, *arguments, **settings):
    text = _qwen35_text(kind, *arguments, **settings)
    tower = {
        "model_type": kind, "deepstack_visual_indexes": [], "out_hidden_size": text["hidden_size"]
    }
    tied = text.get("tie_word_embeddings", False)
    return _multimodal(architecture, kind, text, vision_config=tower, tie_word_embeddings=tied)


def _qwen_experts(count, top_k, inner):
    return {
        "num_experts": count, "num_experts_per_tok": top_k, "moe_intermediate_size": inner,
        "shared_expert_intermediate_size": inner, "router_aux_loss_coef": 0.001,
    }


def _gemma4(sizes, period, towers, kind="gemma4", architecture="Gemma4", **others):
    text = _COMMON | sizes | {
        "attention_bias": False, "attention_k_eq_v": True, "bos_token_id": 2, "dtype": "bfloat16",
        "enable_moe_block": False, "eos_token_id": 1, "final_logit_softcapping": 30.0,
        "global_head_dim": 512, "head_dim": 256, "hidden_activation": "gelu_pytorch_tanh",
        "hidden_size_per_layer_input": 0, "max_position_embeddings": 262144,
        "layer_types": ((period - 1) * _SLIDING + _FULL) * (sizes["num_hidden_layers"] // period),
        "model_type": f"{kind}_text", "num_experts": None, "num_kv_shared_layers": 0,
        "pad_token_id": 0, "sliding_window": 1024, "tie_word_embeddings": True,
        "top_k_experts": None, "use_bidirectional_attention": "vision", "use_cache": True,
        "use_double_wide_mlp": False, "vocab_size": 262144, "vocab_size_per_layer_input": 262144,
        "rope_parameters": {
            "full_attention": {
                "partial_rotary_factor": 0.25, "rope_theta": 1000000.0, "rope_type": "proportional"
            },
            "sliding_attention": {"rope_theta": 10000.0, "rope_type": "default"},
        },
    } | others
    whole = {"dtype": "bfloat16", "eos_token_id": [1, 106], "tie_word_embeddings": True}
    return _multimodal(architecture, kind, text, **whole, **towers)


_SEES = {
    "audio_config": None,
    "vision_config": {
        "model_type": "gemma4_vision", "standardize": True, "use_clipped_linears": False,
        "rope_parameters": {"rope_theta": 100.0, "rope_type": "default"},
    },
}
_SEES_AND_HEARS = {
    f"{sense}_config": {"model_type": f"gemma4_{sense}", "use_clipped_linears": True}
    for sense in ("audio", "vision")
}
_UNIFIED = {
    "audio_config": {
        "model_type": "gemma4_unified_audio", "audio_embed_dim": 640,
        "audio_samples_per_token": 640, "hidden_size": 640, "output_proj_dims": 640,
    },
    "vision_config": {
        "model_type": "gemma4_unified_vision", "mm_embed_dim": 3840, "mm_posemb_size": 1120,
        "model_patch_size": 48, "num_soft_tokens": 280, "output_proj_dims": 3840,
    },
}
_YARN = {"rope_type": "yarn", "beta_fast": 32.0, "beta_slow": 1.0}
_MINISTRAL3 = _SILU | {
    "head_dim": 128, "max_position_embeddings": 262144, "model_type": "ministral3",
    "rms_norm_eps": 1e-5, "sliding_window": None, "use_cache": True, "vocab_size": 131072,
    "rope_parameters": _YARN | {
        "factor": 16.0, "llama_4_scaling_beta": 0.1, "mscale": 1.0, "mscale_all_dim": 1.0,
        "original_max_position_embeddings": 16384, "rope_theta": 1000000.0, "type": "yarn",
    },
}
_PIXTRAL = {
    "dtype": "bfloat16", "multimodal_projector_bias": False, "projector_hidden_act": "gelu",
    "spatial_merge_size": 2, "vision_config": {"model_type": "pixtral", "patch_size": 14},
}
_OLMO = _SILU | {
    "attention_bias": False, "eos_token_id": 100257, "pad_token_id": 100277, "rope_theta": 500000,
    "tie_word_embeddings": False, "use_cache": False,
}

CONFIGS = {
    "Qwen3.5-4B": _qwen35(
        "Qwen3_5", "qwen3_5", _sizes(32, 2560, 16, 4, 9216), 32,
        mlp_only_layers=[], tie_word_embeddings=True,
    ),
    "Qwen3.6-27B": _qwen35(
        "Qwen3_5", "qwen3_5", _sizes(64, 5120, 24, 4, 17408), 48, **_QWEN36
    ) | {"language_model_only": False},
    "Qwen3.5-122B-A10B": _qwen35(
        "Qwen3_5Moe", "qwen3_5_moe", _sizes(48, 3072, 32, 2), 64,
        mlp_only_layers=[], **_qwen_experts(256, 8, 1024),
    ),
    "Qwen3.8-2.4T-A95B": _qwen35_text(
        "qwen3_5_moe", _sizes(92, 8192, 64, 4), 128, architectures=["Qwen3_5MoeForCausalLM"],
        output_router_logits=False, rope_parameters=_QWEN_ROPE,
        **_QWEN36, **_qwen_experts(512, 10, 2048),
    ),
    "Qwen3-Next-80B-A3B": _DELTA | _sizes(48, 2048, 16, 2, 5120) | _qwen_experts(512, 10, 512) | {
        "architectures": ["Qwen3NextForCausalLM"], "bos_token_id": 151643, "decoder_sparse_step": 1,
        "eos_token_id": 151645, "linear_num_value_heads": 32, "mlp_only_layers": [],
        "model_type": "qwen3_next", "norm_topk_prob": True, "output_router_logits": False,
        "partial_rotary_factor": 0.25, "rope_scaling": None, "rope_theta": 10000000,
        "tie_word_embeddings": False, "torch_dtype": "bfloat16", "use_sliding_window": False,
        "vocab_size": 151936,
    },
    "gemma-4-E2B": _gemma4(
        _sizes(35, 1536, 8, 1, 6144), 5, _SEES_AND_HEARS, attention_k_eq_v=False,
        expert_intermediate_size=None, hidden_size_per_layer_input=256,
        max_position_embeddings=131072, num_global_key_value_heads=None, num_kv_shared_layers=20,
        sliding_window=512, use_bidirectional_attention=None, use_double_wide_mlp=True,
    ),
    "gemma-4-12B": _gemma4(
        _sizes(48, 3840, 16, 8, 15360), 6, _UNIFIED, "gemma4_unified", "Gemma4Unified",
        moe_intermediate_size=None, num_global_key_value_heads=1,
    ),
    "gemma-4-26B-A4B": _gemma4(
        _sizes(30, 2816, 16, 8, 2112), 6, _SEES, enable_moe_block=True, moe_intermediate_size=704,
        num_experts=128, num_global_key_value_heads=2, top_k_experts=8,
    ),
    "gemma-4-31B": _gemma4(
        _sizes(60, 5376, 32, 16, 21504), 6, _SEES,
        expert_intermediate_size=None, num_global_key_value_heads=4,
    ),
    "gpt-oss-20b": _SILU | _sizes(24, 2880, 64, 8, 2880) | {
        "architectures": ["GptOssForCausalLM"], "attention_bias": True, "eos_token_id": 200002,
        "experts_per_token": 4, "head_dim": 64, "initial_context_length": 4096,
        "layer_types": 12 * (_SLIDING + _FULL), "max_position_embeddings": 131072,
        "model_type": "gpt_oss", "num_experts_per_tok": 4, "num_local_experts": 32,
        "output_router_logits": False, "pad_token_id": 199999, "rms_norm_eps": 1e-5,
        "rope_theta": 150000, "router_aux_loss_coef": 0.9, "sliding_window": 128,
        "swiglu_limit": 7.0, "tie_word_embeddings": False, "use_cache": True, "vocab_size": 201088,
        "rope_scaling": _YARN | {
            "factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False
        },
        "quantization_config": {
            "quant_method": "mxfp4",
            "modules_to_not_convert": [
                "model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens",
                "lm_head",
            ],
        },
    },
    "Ministral-3-3B": _multimodal(
        "Mistral3", "mistral3",
        _MINISTRAL3 | _sizes(26, 3072, 32, 8, 9216) | {"tie_word_embeddings": True}, **_PIXTRAL,
    ),
    "Olmo-3-7B": _OLMO | _sizes(32, 4096, 32, 32, 11008) | {
        "architectures": ["Olmo3ForCausalLM"], "dtype": "bfloat16",
        "layer_types": 8 * (3 * _SLIDING + _FULL), "max_position_embeddings": 65536,
        "model_type": "olmo3", "sliding_window": 4096, "vocab_size": 100278,
        "rope_scaling": _YARN | {
            "attention_factor": 1.2079441541679836, "factor": 8.0,
            "original_max_position_embeddings": 8192,
        },
    },
    "OLMo-2-0425-1B": _OLMO | _sizes(16, 2048, 16, 16, 8192) | {
        "architectures": ["Olmo2ForCausalLM"], "max_position_embeddings": 4096,
        "model_type": "olmo2", "rope_scaling": None, "torch_dtype": "bfloat16",
        "vocab_size": 100352,
    },
    "SmolLM3-3B": _SILU | _sizes(36, 2048, 16, 4, 11008) | {
        "architectures": ["SmolLM3ForCausalLM"], "attention_bias": False, "bos_token_id": 128000,
        "eos_token_id": 128012, "layer_types": 36 * _FULL, "max_position_embeddings": 65536,
        "max_window_layers": 28, "mlp_bias": False, "model_type": "smollm3",
        "no_rope_layer_interval": 4, "no_rope_layers": 9 * [1, 1, 1, 0], "pad_token_id": 128004,
        "pretraining_tp": 2, "rope_scaling": None, "rope_theta": 5000000.0, "sliding_window": None,
        "tie_word_embeddings": True, "torch_dtype": "bfloat16", "use_cache": False,
        "use_sliding_window": False, "vocab_size": 128256,
    },
}
# fmt: on
