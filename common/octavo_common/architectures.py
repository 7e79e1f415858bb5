"""Checks a model's config against what the workers can run, so that a front end can refuse it."""

import re

from octavo_common import families
from octavo_common.errors import FatalError, check_one_of
from octavo_common.families.family import Config, Family
from octavo_common.families.llama import LlamaFamily
from octavo_common.positions import PositionPolicy

ROPE_TYPES = ("default", "linear", "llama3", "longrope", "proportional", "yarn")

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
    r"|summary_.*|id2label|label2id|problem_type|return_dict|use_cache|dtype"
    r"|output_(attentions|hidden_states|router_logits)"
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
            check_one_of("kind of layer", kind, family.layer_types)
    if "sliding_window" in defaults and (config["sliding_window"] or 0) < 0:
        raise FatalError("the setting sliding_window is negative")
    family.check()
    for layer in range(family.num_layers):
        if rope := family.rope(layer):
            _check_rope(rope, family.head_size(layer), family)
        experts = isinstance(family, LlamaFamily) and family.experts(layer)
        if experts and not 1 <= experts.top_k <= experts.count:
            raise FatalError(
                f"a token takes {experts.top_k} experts, and there are {experts.count}"
            )


def _check_rope(rope: Config, head_size: int, family: Family) -> None:
    config = family.config
    check_one_of("RoPE kind", rope["rope_type"], ROPE_TYPES)
    size = rotary_size(rope, head_size)
    if size != head_size and not family.has_partial_rope:
        names = ", ".join(
            n for n, each in families.by_model_type().items() if each.has_partial_rope
        )
        raise FatalError(
            f"RoPE on part of a head (partial_rotary_factor) is supported only in {names}"
        )
    if size % 2 or not 0 < size <= head_size:
        raise FatalError(f"RoPE cannot rotate {size} of a head's {head_size} dimensions")
    if rope["rope_type"] == "longrope":
        if not PositionPolicy.of(config).switch_len:
            raise FatalError("the RoPE kind longrope is not supported for only some layers")
        for name in ("short_factor", "long_factor"):
            if len(rope[name]) != size // 2:
                raise FatalError(f"RoPE's {name} has {len(rope[name])} values, not {size // 2}")


def rotary_size(rope: Config, head_size: int) -> int:
    """How many of a head's first dimensions RoPE rotates. Proportional RoPE turns some by 0."""
    if rope["rope_type"] == "proportional":
        return head_size
    return int(head_size * rope.get("partial_rotary_factor", 1))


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
