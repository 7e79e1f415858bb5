"""The model families. To add one, write its file and name it in `FAMILIES`."""

from collections.abc import Callable

from octavo_common.errors import FatalError
from octavo_worker.loading.layer_loader import LayerLoader
from octavo_worker.models.base import Config, Model
from octavo_worker.models.gpt2 import GPT2
from octavo_worker.models.llama import Llama
from octavo_worker.models.llama_variants import mistral, qwen2, qwen3
from octavo_worker.models.opt import OPT

# Builds a model from its config, a loader and the maximum sequence length.
Family = Callable[[Config, LayerLoader, int], Model]

FAMILIES: dict[str, Family] = {
    "gpt2": GPT2,
    "llama": Llama,
    "mistral": mistral,
    "opt": OPT,
    "qwen2": qwen2,
    "qwen3": qwen3,
}


def family_of(config: Config) -> Family:
    """Returns the constructor for the config's `model_type`. Raises if it is not supported."""
    if config["model_type"] not in FAMILIES:
        raise FatalError(
            f"the architecture {config['model_type']} is not supported; "
            f"these are: {', '.join(FAMILIES)}"
        )
    if config.get("quantization_config"):
        raise FatalError("the checkpoint is quantised, which is not supported")
    return FAMILIES[config["model_type"]]
