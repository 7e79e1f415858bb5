"""What an adapter_config.json says. A setting that only peft would follow is refused by name."""

import math
import re
from collections.abc import Mapping
from typing import Any

from octavo_common.errors import FatalError

MAX_RANK = 512

# peft's settings that would change the result, and that must be unset, empty or false. peft ignores
# a setting that it does not know, such as those that training tools add.
UNFOLLOWED = {
    "alora_invocation_tokens", "arrow_config", "astra_config", "corda_config", "kasa_config",
    "layer_replication", "loftq_config", "lora_bias", "lora_ga_config", "megatron_config",
    "modules_to_save", "monteclora_config", "target_parameters", "trainable_token_indices",
    "use_bdlora", "use_dora", "use_qalora", "velora_config",
}  # fmt: skip
_SOME_VALUES: dict[str, list[object]] = {
    "bias": ["none"],
    "init_lora_weights": [True, "gaussian", "eva", "orthogonal"],  # the others change the model
    "peft_type": ["LORA"],
    "task_type": ["CAUSAL_LM"],
}


def check(config: Mapping[str, Any]) -> None:
    if not config.get("peft_type"):
        raise FatalError("adapter_config.json names no peft_type")
    if config.get("target_parameters"):  # peft adds this for a mixture of experts
        raise FatalError(
            "it changes experts or routers (target_parameters), which is not supported: "
            "train it with the target_modules q_proj, k_proj, v_proj and o_proj"
        )
    for name, value in config.items():
        if value and (name in UNFOLLOWED or value not in _SOME_VALUES.get(name, [value])):
            allowed = " or ".join(map(repr, _SOME_VALUES.get(name, []))) or "unset"
            raise FatalError(f"its setting {name} is {value!r:.80}, and can only be {allowed}")


def is_target(config: Mapping[str, Any], module: str) -> bool:
    """Whether peft would attach an adapter to the module, and so use the module's LoRA weights."""
    targets = config.get("target_modules")
    if _matches(config.get("exclude_modules") or [], module):
        return False
    if not targets or targets == "all-linear":
        return True
    layers = config.get("layers_to_transform")
    if isinstance(targets, str) or module in targets or layers in (None, []):
        return _matches(targets, module)
    layer = next((int(part) for part in module.split(".") if part.isdecimal()), None)
    return _matches(targets, module) and layer in ([layers] if isinstance(layers, int) else layers)


def rank_and_scale(config: Mapping[str, Any], module: str) -> tuple[int, float]:
    rank = _by_pattern(config.get("rank_pattern"), module, config.get("r", 8))
    alpha = _by_pattern(config.get("alpha_pattern"), module, config.get("lora_alpha", 8))
    if type(rank) is not int or not 1 <= rank <= MAX_RANK:
        raise FatalError(f"its rank r must be an integer from 1 to {MAX_RANK}, and is {rank!r:.80}")
    if type(alpha) not in (int, float) or not abs(alpha) < 1e30:
        raise FatalError(f"its lora_alpha must be a number, and is {alpha!r:.80}")
    return rank, alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)


def _matches(names: str | list[str], module: str) -> bool:
    """A string is a regex for the module's whole name. A list holds suffixes of names."""
    if isinstance(names, str):
        return bool(re.fullmatch(names, module))
    return any(f".{module}".endswith(f".{name}") for name in names)


def _by_pattern(patterns: Mapping[str, Any] | None, module: str, default: Any) -> Any:
    found = (v for key, v in (patterns or {}).items() if re.fullmatch(rf"(.*\.)?({key})", module))
    return next(found, default)
