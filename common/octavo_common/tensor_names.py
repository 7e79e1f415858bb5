"""One name for each tensor, whichever class or version of transformers saved it."""

import re

from octavo_common import families

_RENAMES = [
    # The text model of a multimodal checkpoint. Some versions of transformers repeated the prefix,
    # and gave it to the towers too.
    (r"^(model\.)?(language_model\.)+(model\.)?", ""),
    *dict.fromkeys(each for record in families.by_model_type().values() for each in record.renames),
]
_UNLOADED = re.compile(
    r"(model\.)?(language_model\.)*((vision|audio)_tower|multi_modal_projector|visual"
    r"|embed_(vision|audio)|vision_embedder|mtp)\."
)


def canonical(name: str) -> str:
    """The name that the models ask for. Every family's renames apply, so they must not conflict."""
    for pattern, replacement in _RENAMES:
        name = re.sub(pattern, replacement, name)
    return name


def is_unloaded(name: str) -> bool:
    """Whether the tensor is for images, for audio, or in a head that predicts further tokens."""
    return bool(_UNLOADED.match(name))
