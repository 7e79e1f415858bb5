"""The settings of config.json that are particular to each GGUF architecture."""

from collections.abc import Callable
from typing import Any

from octavo_common.errors import FatalError, check_one_of
from octavo_common.gguf_header import Header
from octavo_scheduler.frontend.gguf.metadata import Metadata

Settings = dict[str, Any]

# llama.cpp ignores `yarn_attn_factor`, as transformers does the setting that it mostly comes from.
_YARN = {
    "original_context_length": ("original_max_position_embeddings", int),
    "yarn_beta_fast": ("beta_fast", float),
    "yarn_beta_slow": ("beta_slow", float),
    "yarn_truncate": ("truncate", bool),
}
_LAYERS_OF_GEMMA_27B = 62


def _gpt2(header: Header, keys: Metadata, layers: int) -> Settings:
    return {
        "n_inner": keys.size("feed_forward_length"),
        "layer_norm_epsilon": keys.get("attention.layer_norm_epsilon", float),
    }


def _attention(header: Header, keys: Metadata, *, has_partial_rope: bool = False) -> Settings:
    """The settings of Llama's attention and norms, which most families have."""
    heads = keys.size("attention.head_count")
    head_size = keys.size("attention.key_length", keys.size("embedding_length") // heads)
    for key in ["attention.value_length", *["rope.dimension_count"] * (not has_partial_rope)]:
        check_one_of(key, keys.size(key, head_size), [head_size])
    return {
        "head_dim": head_size,
        "rope_parameters": _rope(keys),
        "attention_bias": any(f"blk.0.attn_{kind}.bias" in header.tensors for kind in ("q", "qkv")),
        "rms_norm_eps": keys.get("attention.layer_norm_rms_epsilon", float),
    }


def _kv_heads(keys: Metadata) -> Settings:
    heads = keys.size("attention.head_count")
    return {"num_key_value_heads": keys.size("attention.head_count_kv", heads)}


def _rope(keys: Metadata) -> Settings:
    rope: Settings = {"rope_type": "default", "rope_theta": keys.get("rope.freq_base", float, 1e4)}
    factor = keys.get("rope.scaling.factor", float, keys.get("rope.scale_linear", float, 1.0))
    kind = keys.get("rope.scaling.type", str, "linear")
    if kind == "none" or factor in (0, 1):
        return rope
    check_one_of("RoPE kind", kind, ["linear", "yarn"])
    for key in ("attn_factor", "yarn_ext_factor"):
        check_one_of(f"rope.scaling.{key}", keys.get(f"rope.scaling.{key}", float, 1.0), [1.0])
    rope |= {"rope_type": kind, "factor": factor}
    for key, (name, of_type) in _YARN.items():
        if f"rope.scaling.{key}" in keys.values and kind == "yarn":
            rope[name] = keys.get(f"rope.scaling.{key}", of_type)
    return rope


def _qwen(header: Header, keys: Metadata, layers: int) -> Settings:
    mlp = {"intermediate_size": keys.size("feed_forward_length")}
    return _attention(header, keys) | _kv_heads(keys) | mlp


def _llama(header: Header, keys: Metadata, layers: int) -> Settings:
    settings = _qwen(header, keys, layers) | {"mlp_bias": "blk.0.ffn_up.bias" in header.tensors}
    if window := keys.get("attention.sliding_window", int, 0):
        settings |= {"model_type": "mistral", "sliding_window": window}
    return settings


def _experts(keys: Metadata, *names: str) -> Settings:
    """`names` are the settings for how many there are, how many a token takes, and their size."""
    sizes = map(keys.size, ["expert_count", "expert_used_count", "expert_feed_forward_length"])
    return dict(zip(names, sizes, strict=True))


def _qwen_experts(keys: Metadata) -> Settings:
    return _experts(keys, "num_experts", "num_experts_per_tok", "moe_intermediate_size")


def _qwen3_moe(header: Header, keys: Metadata, layers: int) -> Settings:
    return _qwen(header, keys, layers) | _qwen_experts(keys) | {"norm_topk_prob": True}


def _delta_nets(header: Header, keys: Metadata, layers: int) -> Settings:
    settings = _attention(header, keys, has_partial_rope=True) | _kv_heads(keys)
    rotated = keys.size("rope.dimension_count") / settings["head_dim"]
    settings["rope_parameters"]["partial_rotary_factor"] = rotated
    value_heads = keys.size("ssm.time_step_rank")
    return settings | {
        "layer_types": [
            "linear_attention" if f"blk.{layer}.ssm_a" in header.tensors else "full_attention"
            for layer in range(layers)
        ],
        "linear_conv_kernel_dim": keys.size("ssm.conv_kernel"),
        "linear_num_key_heads": keys.size("ssm.group_count"),
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": keys.size("ssm.state_size"),
        "linear_value_head_dim": keys.size("ssm.inner_size") // value_heads,
    }


def _qwen35(header: Header, keys: Metadata, layers: int) -> Settings:
    mlp = {"intermediate_size": keys.size("feed_forward_length")}
    return _delta_nets(header, keys, layers) | mlp


def _qwen35_moe(header: Header, keys: Metadata, layers: int) -> Settings:
    shared = {"shared_expert_intermediate_size": keys.size("expert_shared_feed_forward_length")}
    return _delta_nets(header, keys, layers) | _qwen_experts(keys) | shared


def _windows(keys: Metadata, layers: int, period: int) -> Settings:
    """Every `period`th layer attends to all of the sequence, unless the file says otherwise."""
    key, window = "attention.sliding_window_pattern", keys.get("attention.sliding_window", int, 0)
    if isinstance(keys.values.get(key), list):
        slides = keys.array(key, bool, layers)
    else:
        slides = [bool(window and (layer + 1) % keys.size(key, period)) for layer in range(layers)]
    kinds = ["sliding_attention" if each else "full_attention" for each in slides]
    return {"layer_types": kinds} | ({"sliding_window": window} if window else {})


def _gpt_oss(header: Header, keys: Metadata, layers: int) -> Settings:
    settings = _attention(header, keys) | _kv_heads(keys) | _windows(keys, layers, 2)
    if settings["rope_parameters"]["rope_type"] == "yarn":  # early files omit this
        settings["rope_parameters"].setdefault("truncate", False)
    return settings | _experts(
        keys, "num_local_experts", "num_experts_per_tok", "intermediate_size"
    )


def _gemma(header: Header, keys: Metadata, layers: int) -> Settings:
    settings = _attention(header, keys) | _windows(keys, layers, 6)
    local = {"rope_type": "default", "rope_theta": keys.get("rope.freq_base_swa", float, 1e4)}
    return settings | {
        "rope_parameters": {"full_attention": _rope(keys), "sliding_attention": local},
        "final_logit_softcapping": keys.get("final_logit_softcapping", float, 0.0) or None,
    }


def _gemma3(header: Header, keys: Metadata, layers: int) -> Settings:
    """A file does not have the scale of attention, and only the 27B model's is unusual."""
    settings = _qwen(header, keys, layers) | _gemma(header, keys, layers)
    of_27b = keys.size("embedding_length") // keys.size("attention.head_count")
    scalar = of_27b if layers == _LAYERS_OF_GEMMA_27B else settings["head_dim"]
    return settings | {"query_pre_attn_scalar": scalar}


def _gemma4(header: Header, keys: Metadata, layers: int) -> Settings:
    settings = _gemma(header, keys, layers)
    head_size = keys.size("attention.key_length_swa")
    for key in ("attention.value_length_swa", "rope.dimension_count_swa"):
        check_one_of(key, keys.size(key, head_size), [head_size])
    kv_heads = keys.sizes("attention.head_count_kv", layers)
    widths = keys.sizes("feed_forward_length", layers)
    full = [i for i, kind in enumerate(settings["layer_types"]) if kind == "full_attention"]
    if not full:
        raise FatalError("it has no layer with full attention")
    tensors = {name.removeprefix(f"blk.{full[0]}.") for name in header.tensors}
    if "ffn_gate_inp.weight" in tensors:
        settings |= _experts(keys, "num_experts", "top_k_experts", "moe_intermediate_size")
    return settings | {
        "head_dim": head_size,
        "num_key_value_heads": kv_heads[0],
        "per_layer_config": {
            layer: {"head_dim": settings["head_dim"], "num_key_value_heads": kv_heads[layer]}
            for layer in full
        },
        "attention_k_eq_v": tensors.isdisjoint(["attn_v.weight", "attn_qkv.weight"]),
        "num_kv_shared_layers": keys.get("attention.shared_kv_layers", int, 0),
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] > widths[0],
        "enable_moe_block": "ffn_gate_inp.weight" in tensors,
        "hidden_size_per_layer_input": keys.get("embedding_length_per_layer_input", int, 0),
        "vocab_size_per_layer_input": header.tensors["token_embd.weight"].shape[0],
    }


# Each takes the header, the architecture's own keys, and the number of layers.
BY_ARCHITECTURE: dict[str, Callable[[Header, Metadata, int], Settings]] = {
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "gpt-oss": _gpt_oss,
    "gpt2": _gpt2,
    "llama": _llama,
    "qwen2": _qwen,
    "qwen3": _qwen,
    "qwen35": _qwen35,
    "qwen35moe": _qwen35_moe,
    "qwen3moe": _qwen3_moe,
}
