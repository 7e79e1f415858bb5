"""The model families. To add one, write its file, and name it here and in architectures.py."""

from collections.abc import Callable

from octavo_worker.loading.layer_loader import LayerLoader
from octavo_worker.models.base import Config, Model
from octavo_worker.models.gpt2 import GPT2
from octavo_worker.models.llama import Llama
from octavo_worker.models.llama_variants import mistral, qwen2, qwen3
from octavo_worker.models.opt import OPT

FAMILIES: dict[str, Callable[[Config, LayerLoader], Model]] = {
    "gpt2": GPT2,
    "llama": Llama,
    "mistral": mistral,
    "opt": OPT,
    "qwen2": qwen2,
    "qwen3": qwen3,
}
