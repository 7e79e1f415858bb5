"""The linear modules of a model that an adapter may change."""

from octavo_common import families
from octavo_common.families.family import Config

Shapes = dict[str, tuple[int, int]]  # (outputs, inputs), by name


def targets_of(config: Config) -> Shapes:
    """The modules of attention and of dense MLPs, but no embedding, head, router or expert."""
    linears = families.of(config).linears()
    return {name: (shape.outputs, shape.inputs) for name, shape in linears.items()}
