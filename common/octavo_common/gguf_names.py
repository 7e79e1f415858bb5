"""The name that transformers has for each tensor of a GGUF file."""

import re
from collections.abc import Iterable

from octavo_common.errors import FatalError
from octavo_common.families import by_model_type

ROPE_FACTORS = "rope_freqs.weight"  # a tensor that is read into the config

# By GGUF's name for the architecture.
ARCHITECTURES = {name: each.gguf for name, each in by_model_type().items() if "gguf" in vars(each)}


def rename(architecture: str, names: Iterable[str]) -> dict[str, str]:
    """Maps each tensor's name to transformers' name. Refuses a tensor that no model would use."""
    modules = ARCHITECTURES[architecture].modules
    renamed = {}
    for name in names:
        module, _, kind = name.rpartition(".")
        template = re.sub(r"\d+", "{}", module, count=1)
        if template in modules and kind in ("weight", "bias") and "{" not in module:
            renamed[name] = f"{modules[template].format(*re.findall('[0-9]+', module))}.{kind}"
        elif name != ROPE_FACTORS:
            raise FatalError(f"its tensor {name!r} is no part of a {architecture} that Octavo runs")
    return renamed
