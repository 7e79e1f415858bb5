"""What both the front end and the worker know of each model family, with no torch."""

from functools import cache
from pkgutil import resolve_name

from octavo_common.families.family import Config, Family

# Each `model_type`'s record in this package. A multimodal type has its text model's.
RECORDS = {
    "gemma3": "gemma:Gemma3Family",
    "gemma3_text": "gemma:Gemma3Family",
    "gpt2": "gpt2:GPT2Family",
    "granite": "granite:GraniteFamily",
    "granitemoe": "granite:GraniteMoeFamily",
    "llama": "llama:LlamaFamily",
    "ministral": "mistral:MinistralFamily",
    "mistral": "mistral:MistralFamily",
    "mixtral": "mistral:MixtralFamily",
    "opt": "opt:OPTFamily",
    "phi3": "phi:Phi3Family",
    "qwen2": "qwen:Qwen2Family",
    "qwen3": "qwen:Qwen3Family",
    "qwen3_moe": "qwen:Qwen3MoeFamily",
}


@cache
def by_model_type() -> dict[str, type[Family]]:
    return {name: resolve_name(f"{__name__}.{record}") for name, record in RECORDS.items()}


def of(config: Config) -> Family:
    return by_model_type()[config["model_type"]](config)
