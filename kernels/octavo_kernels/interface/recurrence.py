"""The gated delta rule, and the state that it keeps in the paged cache.

For each token, a layer convolves its queries, keys and values with those of the tokens just before,
applies SiLU, and scales each query and key to a length of 1. Each value head then updates a matrix:

    delta = beta * (value - decay * key @ matrix)
    matrix = decay * matrix + outer(key, delta)
    output = query @ matrix / sqrt(key size)

The output gets an RMS norm, and is multiplied by the SiLU of a gate. Prompts take the same steps as
decodes, one token at a time, so no result depends on where a chunk ends.

A state holds each matrix at some position, and a ring of the latest tokens' inputs. An update
cannot be undone, so the matrices stay behind any tokens that may be rejected. The next chunk then
replays the accepted ones from the ring.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from octavo_common.integers import cdiv

GRANULE = 32  # floats of a state that are sure to be adjacent in memory
NO_STATE = -1  # the table of a chunk that only warms a GPU up: it starts at 0, and saves nothing
LENGTH_EPSILON = 1e-6  # added to a query's or a key's squared length


class StateShape(NamedTuple):
    """The sizes of a model's recurrent layers. Each key head serves some adjacent value heads."""

    num_layers: int
    num_key_heads: int
    num_value_heads: int
    key_size: int
    value_size: int
    num_taps: int  # of the convolution
    max_lag: int = 1  # the most tokens that the matrices may stay behind

    @property
    def heads_per_key(self) -> int:
        return self.num_value_heads // self.num_key_heads

    @property
    def part_sizes(self) -> tuple[int, ...]:
        """The columns that one key head has of each of the `Parts`."""
        values = self.heads_per_key * self.value_size
        return self.key_size, self.key_size, values, self.heads_per_key, self.heads_per_key, values

    @property
    def slot_floats(self) -> int:
        """One token's inputs for one key head: each part except the gates."""
        return _whole_granules(sum(self.part_sizes[:-1]))

    @property
    def num_slots(self) -> int:
        """The slots of a ring. A token's slot is its position modulo this number."""
        return self.max_lag + self.num_taps

    @property
    def matrix_floats(self) -> int:
        return self.key_size * _whole_granules(self.value_size)

    @property
    def layer_floats(self) -> int:
        """A layer has each value head's matrix, and then each key head's ring."""
        rings = self.num_key_heads * self.num_slots * self.slot_floats
        return self.num_value_heads * self.matrix_floats + rings


class Parts(NamedTuple):
    """Where each part of a layer's input is in a row: its first column, and a key head's stride."""

    queries: tuple[int, int]
    keys: tuple[int, int]
    values: tuple[int, int]
    betas: tuple[int, int]  # before their sigmoid
    steps: tuple[int, int]  # a decay is exp(-rate * softplus(step + bias))
    gates: tuple[int, int]


@dataclass(frozen=True)
class DeltaLayer:
    """The settings of one recurrent layer. Its tensors are float32, on the device."""

    index: int  # among the recurrent layers
    parts: Parts
    taps: Tensor  # [key heads, taps, a key head's queries, keys and values], the oldest token first
    rates: Tensor  # [value heads]
    biases: Tensor  # [value heads]
    norm: Tensor  # [value size]
    norm_epsilon: float


class StateChunk(NamedTuple):
    """One sequence's tokens in a batch. A table is an index into `Batch.block_tables`."""

    first_token: int
    start: int  # the position of that token
    end: int
    table: int  # of its state
    # The tokens that its matrices have taken; with none, the matrices are zeros. Tokens from here
    # up to `start` are replayed. It may be `start + 1`, if a token is sampled a second time.
    position: int
    first_save: int
    end_save: int


class Save(NamedTuple):
    """Stores a chunk's matrices, once they have taken `position` tokens.

    A chunk's saves are sorted by position. One is to the chunk's own table. Each other makes a
    whole state, from which a chunk can start at that position.
    """

    position: int
    table: int


class Recurrence(Protocol):
    """The gated delta rule over one batch, for any layer."""

    def __call__(self, layer: DeltaLayer, inputs: Tensor, /) -> Tensor:
        """Updates the batch's states, and returns [tokens, value heads * value size]."""


def _whole_granules(count: int) -> int:
    return cdiv(count, GRANULE) * GRANULE
