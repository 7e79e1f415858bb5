"""`--hf-overrides` and `--override-generation-config`: changes to what a model's files say."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

_SUB_CONFIGS = ("text_config", "vision_config")
ROPE_SETTINGS = ("rope_parameters", "rope_scaling", "rope_theta")
_ROPE_BASE = ("rope_theta", "partial_rotary_factor")  # kept when the kind of scaling changes


def of_config(stated: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """config.json with the overrides. As in vLLM, a sub-config is merged and all else replaced."""
    config = deepcopy({**stated, **overrides})  # transformers changes what it is given
    for name in _SUB_CONFIGS:
        if isinstance(stated.get(name), dict) and isinstance(overrides.get(name), dict):
            config[name] = of_config(stated[name], overrides[name])
    if overrides.keys() & ROPE_SETTINGS:
        config.pop("rope_scaling", None)
        config |= deepcopy(_rope(stated, overrides))
    return config


def _rope(stated: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Merges RoPE's old and new config keys, so that an override under either key wins.

    If each kind of layer has its own RoPE, an override that names no kind changes full attention.
    """
    old = stated.get("rope_scaling") or stated.get("rope_parameters") or {}
    is_given = overrides.keys() & {"rope_scaling", "rope_parameters"}
    new = overrides.get("rope_scaling") or overrides.get("rope_parameters") or {}
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return {"rope_parameters": new}  # transformers will refuse this
    if _is_by_layer(new):
        by_layer = old if _is_by_layer(old) else {"full_attention": old}
        changed = {kind: _base_of(by_layer.get(kind) or {}) | new[kind] for kind in new}
        return {"rope_parameters": by_layer | changed}
    own = old.get("full_attention", old)
    rope = _base_of(own) | new if is_given else dict(own)
    if "rope_theta" in overrides:
        rope["rope_theta"] = overrides["rope_theta"]
    if _is_by_layer(old):
        return {"rope_parameters": old | {"full_attention": rope}}
    return {"rope_parameters": None, "rope_scaling": rope}  # every family reads the old spelling


def _is_by_layer(rope: Mapping[str, Any]) -> bool:
    return bool(rope) and all(isinstance(each, dict) for each in rope.values())


def _base_of(rope: Mapping[str, Any]) -> dict[str, Any]:
    return {name: rope[name] for name in _ROPE_BASE if name in rope}


def of_generation(stated: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """generation_config.json with the overrides. A temperature wins over the file's `do_sample`."""
    samples = {} if overrides.get("temperature") is None else {"do_sample": True}
    return {**stated, **samples, **overrides}
