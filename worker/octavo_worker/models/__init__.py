"""The model families. To add one, write its file, and name it here and in architectures.py."""

from collections.abc import Callable

from octavo_common.architectures import Config
from octavo_worker.loading.layer_loader import LayerLoader
from octavo_worker.models.base import Model
from octavo_worker.models.gemma import Gemma3
from octavo_worker.models.gpt2 import GPT2
from octavo_worker.models.granite import Granite, GraniteMoe
from octavo_worker.models.llama import Llama
from octavo_worker.models.mistral import Ministral, Mistral, Mixtral
from octavo_worker.models.opt import OPT
from octavo_worker.models.phi import Phi3
from octavo_worker.models.qwen import Qwen2, Qwen3, Qwen3Moe

FAMILIES: dict[str, Callable[[Config, LayerLoader], Model]] = {
    "gemma3_text": Gemma3,
    "gpt2": GPT2,
    "granite": Granite,
    "granitemoe": GraniteMoe,
    "llama": Llama,
    "ministral": Ministral,
    "mistral": Mistral,
    "mixtral": Mixtral,
    "opt": OPT,
    "phi3": Phi3,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_moe": Qwen3Moe,
}


def build(config: Config, loader: LayerLoader) -> Model:
    """Loads a model, and refuses its checkpoint if that has a tensor which the model left out."""
    model = FAMILIES[config["model_type"]](config, loader)
    model.logits_width = config["vocab_size"]
    loader.checkpoint.check_all_used()
    return model
