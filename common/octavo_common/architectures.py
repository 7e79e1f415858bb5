"""Which models the workers can run. The scheduler checks this too, to refuse a model at start."""

from collections.abc import Mapping
from typing import Any

from octavo_common.errors import FatalError, check_one_of

MODEL_TYPES = ("gpt2", "llama", "mistral", "opt", "qwen2", "qwen3")
ROPE_TYPES = ("default", "linear", "llama3", "yarn")
ACTIVATIONS = ("relu", "silu", "swish", "gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh")


def check_model_type(name: str) -> None:
    check_one_of("architecture", name, MODEL_TYPES)


def check_settings(config: Mapping[str, Any]) -> None:
    """Refuses what no worker can run. `config` has transformers' defaults filled in."""
    if config["model_type"] in ("gpt2", "opt"):
        check_one_of("activation", config["activation_function"], ACTIVATIONS)
    else:
        check_one_of("activation", config["hidden_act"], ACTIVATIONS)
        check_one_of("RoPE kind", config["rope_parameters"]["rope_type"], ROPE_TYPES)
        if config["rope_parameters"].get("partial_rotary_factor", 1) != 1:
            raise FatalError("RoPE on part of a head (partial_rotary_factor) is not supported")
    if config.get("do_layer_norm_before") and config.get("_remove_final_layer_norm"):
        raise FatalError(
            "an OPT without its final norm (_remove_final_layer_norm) is not supported"
        )
