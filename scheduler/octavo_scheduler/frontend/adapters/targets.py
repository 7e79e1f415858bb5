"""The linear modules of a model that an adapter may change."""

from octavo_common import families
from octavo_common.families.family import Config

HEAD = "lm_head"

Shapes = dict[str, tuple[int, int]]  # (outputs, inputs), by name


def targets_of(config: Config) -> Shapes:
    """The modules of attention and of dense MLPs, and the head, but no embedding or expert."""
    family = families.of(config)
    shapes = {name: (shape.outputs, shape.inputs) for name, shape in family.linears().items()}
    return shapes | {HEAD: (config["vocab_size"], family.embedding_size)}
