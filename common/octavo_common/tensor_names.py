"""One name for each tensor, whichever class or version of transformers saved it."""

import re

from octavo_common import families

_RENAMES = [
    (r"^(model\.)?language_model\.(model\.)?", ""),  # the text model of a multimodal checkpoint
    *dict.fromkeys(each for record in families.by_model_type().values() for each in record.renames),
]


def canonical(name: str) -> str:
    """The name that the models ask for. Every family's renames apply, so they must not conflict."""
    for pattern, replacement in _RENAMES:
        name = re.sub(pattern, replacement, name)
    return name


def is_for_images(name: str) -> bool:
    """Whether the tensor is in a multimodal model's vision tower, which no text passes through."""
    return bool(re.match(r"(model\.)?(vision_tower|multi_modal_projector)\.", name))
