"""One name for each tensor, whichever class or version of transformers saved it."""

import re

_RENAMES = [
    # A model that was saved without its head, or as part of a multimodal one.
    (r"^(model\.)?language_model\.(model\.)?", ""),
    (r"^(embed_tokens|layers|norm|decoder)\.", r"model.\1."),
    (r"^(wte|wpe|h|ln_f)\.", r"transformer.\1."),
    # Mixtral's experts, and Granite's.
    (r"\.block_sparse_moe\.", ".mlp."),
    (r"(\.experts\.\d+)\.w1\.", r"\1.gate_proj."),
    (r"(\.experts\.\d+)\.w2\.", r"\1.down_proj."),
    (r"(\.experts\.\d+)\.w3\.", r"\1.up_proj."),
    (r"\.mlp\.input_linear\.weight$", ".mlp.experts.gate_up_proj"),
    (r"\.mlp\.output_linear\.weight$", ".mlp.experts.down_proj"),
    (r"\.mlp\.router(\.layer)?\.", ".mlp.gate."),
]


def canonical(name: str) -> str:
    """The name that the models ask for."""
    for pattern, replacement in _RENAMES:
        name = re.sub(pattern, replacement, name)
    return name


def is_for_images(name: str) -> bool:
    """Whether it is in a multimodal model's vision tower, which no text passes through."""
    return bool(re.match(r"(model\.)?(vision_tower|multi_modal_projector)\.", name))
