"""The gated delta rule on each back end, against the rule written out in float64."""

import random
import weakref
from array import array

import pytest
import torch
from torch.nn import functional

from octavo_common.protos.worker_pb2 import Snapshot, StateChange
from octavo_kernels.interface.cache import Batch, CacheShape, Heads
from octavo_kernels.interface.recurrence import DeltaLayer, Parts, StateShape
from octavo_worker.device.staging import Staging
from octavo_worker.execution.batching import batch_arrays, batch_of
from octavo_worker.execution.block_tables import BlockTable
from octavo_worker.execution.states import State
from tests.support import backends

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # from Triton's interpreter

SMALL = StateShape(2, 2, 4, 12, 10, 4, max_lag=3)
SHAPES = [SMALL, StateShape(1, 1, 3, 40, 33, 2, 3)]
PUBLISHED = StateShape(2, 2, 4, 128, 128, 4, 3)


class Layer:
    """The last layer of a cache that starts as NaNs, with room for four states."""

    def __init__(self, name, shape, **settings):
        self.backend, self.shape = backends.make(name, **settings), shape
        whole = CacheShape((Heads(2, 2, 24),), state=shape)
        count = self.backend.block_layout(whole, 16).state_blocks
        self.cache = self.backend.kv_cache(whole, 4 * count, 16)
        self.cache.blocks.fill_(torch.nan)
        blocks = random.Random(0).sample(range(4 * count), 4 * count)
        self.blocks = [array("i", blocks[i::4]) for i in range(4)]
        torch.manual_seed(0)
        self.sizes = [shape.num_key_heads * size for size in shape.part_sizes]
        places = [(sum(self.sizes[:i]), size) for i, size in enumerate(shape.part_sizes)]
        self.weights = (
            torch.randn(shape.num_key_heads, shape.num_taps, sum(shape.part_sizes[:3])) / 2,
            torch.logspace(-2, 0.5, shape.num_value_heads),
            torch.randn(shape.num_value_heads),
            1 + torch.randn(shape.value_size) / 4,
        )
        weights = [each.to(self.backend.device) for each in self.weights]
        self.layer = DeltaLayer(shape.num_layers - 1, Parts(*places), *weights, 1e-6)

    def inputs(self, count, seed=0):
        return torch.randn(count, sum(self.sizes), generator=torch.Generator().manual_seed(seed))

    def run(self, *chunks):
        """Each chunk is its state's number, its start, its inputs, and any StateChange's fields."""
        tables = []
        for state, start, rows, *change in chunks:
            own = State(self.blocks[state], StateChange(**change[0]) if change else None)
            tables.append(
                (BlockTable(array("i", [0] * 99), 1, 0, 0, own), start, start + len(rows))
            )
        arrays = batch_arrays(self.cache, array("i"), tables)
        batch = batch_of(Staging(self.backend.device, 0).upload(arrays))
        rows = backends.activations(self.backend, torch.cat([chunk[2] for chunk in chunks]))
        result = self.cache.recurrence(batch)(self.layer, rows).cpu().clone()
        return result.split([len(chunk[2]) for chunk in chunks])

    def expected(self, inputs):
        shape = self.shape
        taps, rates, biases, norm = (each.double() for each in self.weights)
        parts = inputs.double().split(self.sizes, dim=1)
        *mixed, betas, steps, gates = (p.view(len(inputs), shape.num_key_heads, -1) for p in parts)
        padded = functional.pad(torch.cat(mixed, dim=2), (0, 0, 0, 0, shape.num_taps - 1, 0))
        matrices = torch.zeros(shape.num_value_heads, shape.key_size, shape.value_size).double()
        outputs = torch.zeros(len(inputs), shape.num_value_heads, shape.value_size).double()
        for t in range(len(inputs)):
            x = functional.silu((padded[t : t + shape.num_taps] * taps.transpose(0, 1)).sum(0))
            q, k, v = x.split(shape.part_sizes[:3], dim=1)
            q, k = (each / (each.square().sum(1, keepdim=True) + 1e-6).sqrt() for each in (q, k))
            decays = (-rates * functional.softplus(steps[t].flatten() + biases)).exp()
            for head, matrix in enumerate(matrices):
                key, value = k[head // shape.heads_per_key], v.reshape(len(matrices), -1)[head]
                matrix *= decays[head]
                matrix += torch.outer(
                    key, betas[t].flatten()[head].sigmoid() * (value - key @ matrix)
                )
                outputs[t, head] = q[head // shape.heads_per_key] @ matrix / shape.key_size**0.5
        normed = functional.rms_norm(outputs, [shape.value_size], norm, 1e-6)
        return (normed.flatten(1) * functional.silu(gates.flatten(1))).float()


@pytest.mark.parametrize("name", backends.ALL)
@pytest.mark.parametrize("shape", [*SHAPES, PUBLISHED])
def test_it_is_the_gated_delta_rule(name, shape):
    is_interpreted = name == "triton" and not torch.cuda.is_available()
    if is_interpreted and shape == PUBLISHED:
        shape = shape._replace(num_key_heads=1, num_value_heads=1)
    layer = Layer(name, shape)
    long, short = layer.inputs(5 if is_interpreted else 150), layer.inputs(2, seed=1)
    first, other = layer.run((0, 0, long[:-1]), (1, 0, short))
    (last,) = layer.run((0, len(long) - 1, long[-1:]))
    expected = torch.cat([layer.expected(long), layer.expected(short)])
    torch.testing.assert_close(torch.cat([first, last, other]), expected, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("name", backends.FAST)
def test_bits_are_the_same_in_any_chunks_after_rejected_tokens_and_from_a_snapshot(name):
    layer = Layer(name, SMALL, threads=3)
    x, wrong = layer.inputs(14), layer.inputs(3, seed=1) * torch.nan
    (whole,) = layer.run((3, 0, x))

    def check(state, start, end, extra=wrong[:0], **change):
        chunk = state, start, torch.cat([x[start:end], extra]), change
        result, _ = layer.run(chunk, (3, 0, wrong[:1]))
        assert result[: end - start].equal(whole[start:end])

    def snapshot(position, state):
        return [Snapshot(position=position, blocks=layer.blocks[state].tobytes())]

    check(0, 0, 1, wrong, position=0, commit=1)  # a whole draft is rejected
    check(0, 1, 4, wrong[:1], position=1, commit=2)  # two of three are accepted
    check(0, 4, 12, position=2, commit=12, snapshots=snapshot(3, 1) + snapshot(12, 2))
    check(0, 11, 12, position=12, commit=12)  # a token is sampled again
    check(0, 11, 14, position=12, commit=14)
    check(1, 3, 5, position=3, commit=5)
    check(2, 12, 13, position=12, commit=13)


def test_tritons_recurrence_keeps_the_cache_whose_addresses_it_holds():
    cache = Layer("triton", SMALL).cache
    batch = Batch._make([torch.zeros(1, dtype=torch.int32)] * len(Batch._fields))
    held = cache.recurrence(batch), weakref.ref(cache)
    del cache
    assert held[1]() is not None
