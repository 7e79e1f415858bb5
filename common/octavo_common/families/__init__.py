"""What both the front end and the worker know of each model family, with no torch."""

from functools import cache
from pkgutil import resolve_name

from octavo_common.families.family import Config, Family

# Each `model_type`'s record in this package. A multimodal type has its text model's.
RECORDS = {
    "gemma3": "gemma:Gemma3Family",
    "gemma3_text": "gemma:Gemma3Family",
    "gemma4": "gemma:Gemma4Family",
    "gemma4_text": "gemma:Gemma4Family",
    "gemma4_unified": "gemma:Gemma4Family",
    "gemma4_unified_text": "gemma:Gemma4Family",
    "gpt2": "gpt2:GPT2Family",
    "gpt_oss": "gpt_oss:GptOssFamily",
    "granite": "granite:GraniteFamily",
    "granitemoe": "granite:GraniteMoeFamily",
    "llama": "llama:LlamaFamily",
    "ministral": "mistral:MinistralFamily",
    "ministral3": "mistral:Ministral3Family",
    "mistral": "mistral:MistralFamily",
    "mistral3": "mistral:Ministral3Family",
    "mixtral": "mistral:MixtralFamily",
    "olmo2": "olmo:Olmo2Family",
    "olmo3": "olmo:Olmo3Family",
    "opt": "opt:OPTFamily",
    "phi3": "phi:Phi3Family",
    "qwen2": "qwen:Qwen2Family",
    "qwen3": "qwen:Qwen3Family",
    "qwen3_5": "qwen_hybrid:Qwen35Family",
    "qwen3_5_moe": "qwen_hybrid:Qwen35MoeFamily",
    "qwen3_5_moe_text": "qwen_hybrid:Qwen35MoeFamily",
    "qwen3_5_text": "qwen_hybrid:Qwen35Family",
    "qwen3_moe": "qwen:Qwen3MoeFamily",
    "qwen3_next": "qwen_hybrid:Qwen3NextFamily",
    "smollm3": "smollm:SmolLM3Family",
}


@cache
def by_model_type() -> dict[str, type[Family]]:
    return {name: resolve_name(f"{__name__}.{record}") for name, record in RECORDS.items()}


def of(config: Config) -> Family:
    return by_model_type()[config["model_type"]](config)
