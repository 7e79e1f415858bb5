"""Which models the workers can run. The scheduler checks this too, to refuse a model at start."""

import re
from collections.abc import Mapping
from typing import Any

from octavo_common.errors import FatalError, check_one_of

Config = Mapping[str, Any]  # config.json, with transformers' defaults filled in

MODEL_TYPES = (
    "gemma3_text", "gpt2", "granite", "granitemoe", "llama", "ministral", "mistral", "mixtral",
    "opt", "phi3", "qwen2", "qwen3", "qwen3_moe",
)  # fmt: skip
MULTIMODAL_TYPES = ("gemma3",)  # of these, the model in `text_config` is served
ROPE_TYPES = ("default", "linear", "llama3", "longrope", "yarn")
ACTIVATIONS = ("relu", "silu", "swish", "gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh")

# The settings that each family follows, if transformers declares them for that family.
_FOLLOWED = {
    "activation_function", "attention_bias", "attention_multiplier", "decoder_sparse_step",
    "do_layer_norm_before", "embedding_multiplier", "enable_bias", "eos_token_id", "ffn_dim",
    "head_dim", "hidden_act", "hidden_activation", "hidden_size", "intermediate_size",
    "layer_norm_elementwise_affine", "layer_norm_epsilon", "layer_types", "logits_scaling",
    "max_position_embeddings", "mlp_bias", "mlp_only_layers", "model_type", "moe_intermediate_size",
    "n_embd", "n_head", "n_inner", "n_layer", "n_positions", "norm_topk_prob",
    "num_attention_heads", "num_experts_per_tok", "num_hidden_layers", "num_key_value_heads",
    "num_local_experts", "query_pre_attn_scalar", "residual_multiplier", "rms_norm_eps",
    "rope_parameters", "scale_attn_by_inverse_layer_idx", "scale_attn_weights", "sliding_window",
    "tie_word_embeddings", "vocab_size", "word_embed_proj_dim",
    # transformers works these into `layer_types`, `sliding_window` or `rope_parameters`.
    "_sliding_window_pattern", "max_window_layers", "original_max_position_embeddings",
    "use_sliding_window",
    # `check_settings` has rules for these.
    "_remove_final_layer_norm", "architectures",
}  # fmt: skip
# The settings that change no result: they are for training, for other heads, or for the record.
_HARMLESS = re.compile(
    r".*drop(out)?|init_std|initializer_range|router_(aux_loss_coef|jitter_noise)|pretraining_tp"
    r"|summary_.*|id2label|label2id|problem_type|output_.*|return_dict|use_cache|dtype"
    r"|chunk_size_feed_forward|reorder_and_upcast_attn|(bos|pad)_token_id"
    r"|_name_or_path|transformers_version"
)


def check_model_type(name: str) -> None:
    check_one_of("architecture", name, sorted(MODEL_TYPES + MULTIMODAL_TYPES))


def check_classes(names: list[str] | None, prefix: str) -> None:
    """Refuses a model that was saved as a classifier, say. Its own classes start with `prefix`."""
    generates = "(?i).*(ForCausalLM|LMHeadModel|ForConditionalGeneration)"
    if names and not any(re.fullmatch(f"{generates}|{prefix}Model", name) for name in names):
        raise FatalError(f"it is a {names[0]}, and not a model that generates text")


def check_settings(config: Config, defaults: Config) -> None:
    """Refuses what no worker can run.

    `defaults` has each setting that transformers declares for the family. One that Octavo does not
    know must have that value, so a later transformers cannot bring a setting that is ignored.
    """
    for name, default in {**defaults, "is_causal": True}.items():
        is_known = name in _FOLLOWED or _HARMLESS.fullmatch(name)
        if not is_known and config.get(name, default) != default:
            raise FatalError(f"the setting {name} is {config[name]}, which is not supported")
    for name in defaults.keys() & {"activation_function", "hidden_act", "hidden_activation"}:
        check_one_of("activation", config[name], ACTIVATIONS)
    if "layer_types" in defaults:
        for kind in config["layer_types"]:
            check_one_of("kind of layer", kind, ["full_attention", "sliding_attention"])
    if "sliding_window" in defaults and (config["sliding_window"] or 0) < 0:
        raise FatalError("the setting sliding_window is negative")
    if "rope_parameters" in defaults:
        for rope in _ropes(config):
            _check_rope(rope, config)
    count = "num_local_experts" in defaults and config["num_local_experts"]
    if count and not 1 <= (active := config["num_experts_per_tok"]) <= count:
        raise FatalError(f"num_experts_per_tok is {active}, and there are {count} experts")
    for name in defaults.keys() & {"attention_multiplier", "logits_scaling", "residual_multiplier"}:
        if not config[name] > 0:
            raise FatalError(f"the setting {name} must be above 0")
    if config.get("do_layer_norm_before") and config.get("_remove_final_layer_norm"):
        raise FatalError(
            "an OPT without its final norm (_remove_final_layer_norm) is not supported"
        )


def _check_rope(rope: Config, config: Config) -> None:
    check_one_of("RoPE kind", rope["rope_type"], ROPE_TYPES)
    if rope.get("partial_rotary_factor", 1) != 1 and config["model_type"] != "phi3":
        raise FatalError("RoPE on part of a head (partial_rotary_factor) is supported only in phi3")
    size = rotary_size(rope, config)
    if size % 2 or not 0 < size <= head_size(config):
        raise FatalError(f"RoPE cannot rotate {size} of a head's {head_size(config)} dimensions")
    if rope["rope_type"] == "longrope":
        if not long_rope_threshold(config):
            raise FatalError("the RoPE kind longrope is not supported for only some layers")
        for name in ("short_factor", "long_factor"):
            if len(rope[name]) != size // 2:
                raise FatalError(f"RoPE's {name} has {len(rope[name])} values, not {size // 2}")


def head_size(config: Config) -> int:
    return int(config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"])


def rotary_size(rope: Config, config: Config) -> int:
    """How many of a head's first dimensions RoPE rotates."""
    return int(head_size(config) * rope.get("partial_rotary_factor", 1))


def has_experts(config: Config, layer: int) -> bool:
    """Whether a layer has a mixture of experts in place of its MLP."""
    if config["model_type"] != "qwen3_moe":
        return config["model_type"] in ("granitemoe", "mixtral")
    is_dense = layer in config["mlp_only_layers"] or (layer + 1) % config["decoder_sparse_step"]
    return bool(config["num_local_experts"] and not is_dense)


def long_rope_threshold(config: Config) -> int:
    """The longest sequence that has LongRoPE's short factors. It is 0 without LongRoPE."""
    rope = config.get("rope_parameters") or {}
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else 0


def max_positions(config: Config) -> int:
    """The model's context length. YaRN extends it, even if the config states the old one."""
    lengths = [config.get("max_position_embeddings") or config["n_positions"]]
    for rope in _ropes(config):
        if rope.get("rope_type") == "yarn" and rope.get("factor"):
            lengths.append(rope["original_max_position_embeddings"] * rope["factor"])
    return int(max(lengths))


def _ropes(config: Config) -> list[Config]:
    """The model's RoPE settings. Gemma has some for each kind of layer."""
    rope = config.get("rope_parameters") or {}
    return [each for each in rope.values() if isinstance(each, dict)] or [rope]
