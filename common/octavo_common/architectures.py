"""Checks a model's config against what the workers can run, so that a front end can refuse it."""

import re

from octavo_common import families
from octavo_common.errors import FatalError, check_one_of
from octavo_common.families.family import Config, Family, head_size
from octavo_common.positions import PositionPolicy

ROPE_TYPES = ("default", "linear", "llama3", "longrope", "yarn")

_FOLLOWED_BY_ALL = {
    "architectures",
    "eos_token_id",
    "model_type",
    "tie_word_embeddings",
    "vocab_size",
}
# The settings that change no result: they are for training, for other heads, or for the record.
_HARMLESS = re.compile(
    r".*drop(out)?|init_std|initializer_range|router_(aux_loss_coef|jitter_noise)|pretraining_tp"
    r"|summary_.*|id2label|label2id|problem_type|output_.*|return_dict|use_cache|dtype"
    r"|chunk_size_feed_forward|reorder_and_upcast_attn|(bos|pad)_token_id"
    r"|_name_or_path|transformers_version"
)


def check_classes(names: list[str] | None, prefix: str) -> None:
    """Refuses a model that was saved as a classifier, say. `prefix` starts the family's classes."""
    generates = "(?i).*(ForCausalLM|LMHeadModel|ForConditionalGeneration)"
    if names and not any(re.fullmatch(f"{generates}|{prefix}Model", name) for name in names):
        raise FatalError(f"it is a {names[0]}, and not a model that generates text")


def check_settings(config: Config, defaults: Config) -> None:
    """Refuses what no worker can run.

    `defaults` has each setting that transformers declares for the family. An unknown setting must
    have its default, so that a later transformers cannot add one that is silently ignored.
    """
    family = families.of(config)
    for name, default in {**defaults, "is_causal": True}.items():
        is_known = name in family.settings or name in _FOLLOWED_BY_ALL or _HARMLESS.fullmatch(name)
        if not is_known and config.get(name, default) != default:
            raise FatalError(f"the setting {name} is {config[name]}, which is not supported")
    for name in defaults.keys() & {"activation_function", "hidden_act", "hidden_activation"}:
        check_one_of("activation", config[name], family.activations)
    if "layer_types" in defaults:
        for kind in config["layer_types"]:
            check_one_of("kind of layer", kind, ["full_attention", "sliding_attention"])
    if "sliding_window" in defaults and (config["sliding_window"] or 0) < 0:
        raise FatalError("the setting sliding_window is negative")
    if "rope_parameters" in defaults:
        for rope in _ropes(config):
            _check_rope(rope, family)
    count = "num_local_experts" in defaults and config["num_local_experts"]
    if count and not 1 <= (active := config["num_experts_per_tok"]) <= count:
        raise FatalError(f"num_experts_per_tok is {active}, and there are {count} experts")
    family.check()


def _check_rope(rope: Config, family: Family) -> None:
    config = family.config
    check_one_of("RoPE kind", rope["rope_type"], ROPE_TYPES)
    if rope.get("partial_rotary_factor", 1) != 1 and not family.has_partial_rope:
        names = ", ".join(
            n for n, each in families.by_model_type().items() if each.has_partial_rope
        )
        raise FatalError(
            f"RoPE on part of a head (partial_rotary_factor) is supported only in {names}"
        )
    size = rotary_size(rope, config)
    if size % 2 or not 0 < size <= head_size(config):
        raise FatalError(f"RoPE cannot rotate {size} of a head's {head_size(config)} dimensions")
    if rope["rope_type"] == "longrope":
        if not PositionPolicy.of(config).switch_len:
            raise FatalError("the RoPE kind longrope is not supported for only some layers")
        for name in ("short_factor", "long_factor"):
            if len(rope[name]) != size // 2:
                raise FatalError(f"RoPE's {name} has {len(rope[name])} values, not {size // 2}")


def rotary_size(rope: Config, config: Config) -> int:
    """How many of a head's first dimensions RoPE rotates."""
    return int(head_size(config) * rope.get("partial_rotary_factor", 1))


def max_positions(config: Config) -> int:
    """The model's context length. YaRN extends it, even if the config states the old one."""
    lengths = [config.get("max_position_embeddings") or config["n_positions"]]
    for rope in _ropes(config):
        if rope.get("rope_type") == "yarn" and rope.get("factor"):
            lengths.append(rope["original_max_position_embeddings"] * rope["factor"])
    return int(max(lengths))


def _ropes(config: Config) -> list[Config]:
    """The model's RoPE settings. Gemma has a set for each kind of layer."""
    rope = config.get("rope_parameters") or {}
    return [each for each in rope.values() if isinstance(each, dict)] or [rope]
