"""Where each layer's keys and values, and each float of a recurrent state, lie in a block."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from octavo_common.integers import cdiv
from octavo_kernels.interface.cache import CacheShape, Heads
from octavo_kernels.interface.recurrence import GRANULE


class Place(NamedTuple):
    """Where a layer's first part is. Each further part is at the same offset of the next plane."""

    plane: int
    offset: int  # in bytes, within a piece


class BlockLayout:
    """A cache is [planes, blocks, piece], so a block is one piece of each plane.

    A back end cuts a layer's share of a block into equal parts, such as its keys and its values.
    A piece holds one part, or the parts of several layers if those have smaller heads than others.
    A recurrent state fills all the pieces of its first block, then of its second, and so on.
    """

    def __init__(self, shape: CacheShape, parts: Callable[[Heads], tuple[int, int]]) -> None:
        """`parts` gives the number of a layer's parts, and the bytes of each."""
        sizes = [parts(heads)[1] for heads in shape.layers]
        self.piece_bytes = max(size * round(max(sizes) / size) for size in sizes)
        if shape.state:
            self.piece_bytes += -self.piece_bytes % (4 * GRANULE)
        self.places: list[Place] = []
        planes = Counter[int]()  # by KV group
        vacant: dict[tuple[int, Heads], Place] = {}
        for layer, heads in enumerate(shape.layers):
            group, (count, size) = shape.group_of(layer), parts(heads)
            place = vacant.get((group, heads))
            if not place or place.offset + size > self.piece_bytes:
                place = Place(planes[group], 0)
                planes[group] += count
            self.places.append(place)
            vacant[group, heads] = Place(place.plane, place.offset + size)
        self.num_planes = max(planes.values())
        self.block_bytes = self.num_planes * self.piece_bytes
        state_floats = shape.state.num_layers * shape.state.layer_floats if shape.state else 0
        self.state_blocks = cdiv(4 * state_floats, self.block_bytes)
