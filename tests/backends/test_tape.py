"""The cpu back end's recording and replay of forward passes."""

from functools import partial

import pytest
import torch

from octavo_kernels.cpu.tape import Tape
from octavo_kernels.interface.backend import Backend
from octavo_kernels.interface.cache import AttentionLayer
from octavo_kernels.interface.layers import Projection
from tests.support import backends
from tests.support.attention import cache_shape

WIDTH = 32
VOCAB_SIZE = 100
BLOCK_SIZE = 16
BLOCKS_PER_SEQUENCE = 8


class Model:
    """Two layers whose activations mostly have one width, so that they compete for buffers."""

    def __init__(self, *, replay):
        torch.manual_seed(0)
        self.backend = backend = backends.make(backends.CPU[0])
        self.tokens = backend.table(torch.randn(VOCAB_SIZE, WIDTH))
        self.positions = backend.table(torch.randn(BLOCKS_PER_SEQUENCE * BLOCK_SIZE, WIDTH))
        self.norm = backend.norm(torch.randn(WIDTH), None, 1e-5)
        self.qkv = backend.linear(Projection(torch.randn(2 * WIDTH, WIDTH) / 6))
        self.out = backend.linear(Projection(torch.randn(WIDTH, WIDTH) / 6))
        self.cache = backend.kv_cache(cache_shape(2, 4, 2, 8), 4 * BLOCKS_PER_SEQUENCE, 16)
        self.compiled = backend.compile(self.forward, self.cache) if replay else self.eager
        self.num_forwards = 0
        self.fails = False
        self.action = None

    def forward(self, inputs, context):
        self.num_forwards += 1
        token_ids, positions = inputs
        residual = self.tokens.lookup(token_ids)  # held for the whole pass
        update = self.positions.lookup(positions)
        for index in range(2):
            qkv = self.qkv(self.norm(residual, update))
            update = self.out(context.attention(AttentionLayer(index, 0.3), qkv))
            if self.action:
                update = self.backend.op(lambda x, y: self.action(x, y))(update, residual)
            if self.fails:
                raise RuntimeError("the forward pass failed")
        return self.norm(residual, update)

    def eager(self, token_ids, batch):
        return Backend.compile(self.backend, self.forward, self.cache)(token_ids, batch)

    def step(self, chunks, seed):
        """Runs random tokens at (sequence, start, end) for each chunk."""
        tables = torch.arange(4 * BLOCKS_PER_SEQUENCE).view(4, -1).tolist()
        batch = backends.batch(self.cache, [(tables[s], a, b) for s, a, b in chunks])
        generator = torch.Generator().manual_seed(seed)
        token_ids = torch.randint(VOCAB_SIZE, batch.positions.shape, generator=generator)
        return self.compiled(token_ids.int(), batch)


@pytest.fixture
def model():
    return Model(replay=True)


@pytest.fixture
def eager():
    return Model(replay=False)


def assert_same_steps(model, eager, steps):
    for seed, chunks in enumerate(steps):
        assert torch.equal(model.step(chunks, seed), eager.step(chunks, seed)), chunks


def test_a_replay_equals_an_eager_run_on_new_tokens_and_batches(model, eager):
    steps = [
        [(0, 0, 3)],
        [(1, 0, 2), (2, 0, 1)],
        [(2, 1, 2), (0, 3, 4), (1, 2, 3)],
        [(0, 4, 8)],
    ]
    assert_same_steps(model, eager, steps)
    assert model.num_forwards == 1


def test_a_recording_serves_all_steps_up_to_its_power_of_two(model, eager):
    sizes = [5, 1, 20, 8, 17, 1, 32, 6]
    steps = [[(0, sum(sizes[:i]), sum(sizes[: i + 1]))] for i in range(len(sizes))]
    assert_same_steps(
        model, eager, [*steps, [(1, 0, 100), (2, 0, 99)], [(3, 0, 128), (1, 100, 101)]]
    )
    assert model.num_forwards == 4


def test_what_a_larger_step_left_in_the_spare_rows_is_never_used(model, eager):
    model.action = lambda update, _: update.fill_(torch.nan)
    assert model.step([(1, 0, 8)], seed=0).isnan().all()
    sizes = []
    model.action = lambda update, _: sizes.append(len(update)) or update
    assert_same_steps(model, eager, [[(0, 0, 5)], [(0, 5, 11)]])
    assert sizes == [5, 5, 6, 6]


def test_a_buffer_is_reused_only_once_the_model_lets_go_of_it():
    tape = Tape()

    def output(rows):
        return tape.output(rows, WIDTH)

    def forward():
        held = output(2)
        address = held.data_ptr()
        assert output(2).data_ptr() != address
        view = held.view(-1)
        del held
        assert output(2).data_ptr() != address
        del view
        assert output(2).data_ptr() == address
        return output(2)

    first = tape.record(forward, 2).result
    assert tape.record(lambda: output(2), 2).result.ctypes.data == first.ctypes.data


OPS = {
    "in place": lambda update, _: update.tanh_(),
    "new": lambda update, residual: update * residual.sigmoid(),
    "wider type": lambda update, _: update.double() / 3,
    "strided": lambda update, residual: torch.cat([update, residual], dim=1)[:, ::2],
}


@pytest.mark.parametrize("op", OPS.values(), ids=OPS)
def test_ops_are_replayed_in_their_place(model, eager, op):
    calls = []
    model.action = lambda *inputs: calls.append(1) or op(*inputs)
    eager.action = op
    eager.backend.op = partial(Backend.op, eager.backend)  # as on the other back ends
    assert_same_steps(model, eager, [[(0, start, start + 2)] for start in (0, 2, 4)])
    assert model.num_forwards == 1
    assert len(calls) == 6


@pytest.mark.parametrize(
    "plain",
    [
        lambda x: x * 2,
        lambda x: x.tanh_(),
        lambda x: x[:, range(WIDTH)],
        lambda x: x.tolist() and x,
    ],
)
def test_recording_refuses_plain_torch_code_which_a_replay_would_skip(model, plain):
    lookup = model.tokens.lookup
    model.tokens.lookup = lambda ids: plain(lookup(ids))
    with pytest.raises(RuntimeError, match=r"a replay would skip: use a layer, or Backend\.op"):
        model.step([(0, 0, 2)], seed=0)


def test_calls_after_a_recording_are_not_added_to_it(model):
    calls = []
    model.step([(0, 0, 2)], seed=0)
    model.backend.op(lambda x: calls.append("action") or x)(torch.zeros(2, 2))
    model.step([(0, 2, 4)], seed=1)
    assert calls == ["action"]


def test_a_failed_recording_is_dropped_and_leaves_the_tape_usable(model, eager):
    assert_same_steps(model, eager, [[(0, 0, 2)]])
    model.fails = True
    with pytest.raises(RuntimeError, match="forward pass failed"):
        model.step([(1, 0, 3)], seed=0)
    model.fails = False
    steps = [[(2, 0, 65)], [(0, 2, 4)], [(1, 0, 3)], [(1, 3, 6)]]
    assert_same_steps(model, eager, steps)
    assert model.num_forwards == 4  # size 2, the failure, the large step, and size 3
