"""A key or value that is not finite must spoil the rows that attend to it, and no others."""

import pytest
import torch

from octavo_kernels.interface.cache import AttentionLayer
from tests.support import backends
from tests.support.attention import cache_shape

HEADS = 4
KV_HEADS = 2
HEAD_SIZE = 40
BLOCK_SIZE = 16
LENGTH = 26
BAD_TOKEN = 16  # the first after a full block
KEY = HEADS + 1  # of the second KV head, among a token's heads
VALUE = KEY + KV_HEADS

every_back_end = pytest.mark.parametrize(
    ("name", "deterministic"), [*((name, False) for name in backends.ALL), ("triton", True)]
)
# Triton's interpreter computes with numpy, which warns.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def random_qkv():
    shape = (LENGTH, HEADS + 2 * KV_HEADS, HEAD_SIZE)
    qkv = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    qkv[:, :HEADS].abs_()  # so that an infinite key scores +inf: a score of -inf is harmless
    return qkv


def attend(backend, qkv, ends, window):
    """Runs one sequence in chunks that end at `ends`. Gives [tokens, heads, head size]."""
    cache = backend.kv_cache(cache_shape(1, HEADS, KV_HEADS, HEAD_SIZE), 3, BLOCK_SIZE)
    outputs = []
    for start, end in zip([0, *ends], ends, strict=False):
        attention = cache.attention(backends.batch(cache, [([2, 0, 1], start, end)]))
        rows = backends.activations(backend, qkv[start:end].flatten(1))
        outputs.append(attention(AttentionLayer(0, 0.2, window=window), rows).cpu().float())
    return torch.cat(outputs).view(-1, HEADS, HEAD_SIZE)


def check(backend, head, column, number, ends, window=0):
    qkv = random_qkv()
    clean = attend(backend, qkv, ends, window)
    qkv[BAD_TOKEN, head, column] = number
    actual = attend(backend, qkv, ends, window)

    sees_it = torch.zeros(LENGTH, HEADS, dtype=torch.bool)
    sees_it[BAD_TOKEN : BAD_TOKEN + (window or LENGTH), HEADS // KV_HEADS :] = True
    assert torch.equal(~actual.isfinite().all(dim=2), sees_it)
    assert torch.equal(actual[~sees_it].view(torch.int32), clean[~sees_it].view(torch.int32))


@every_back_end
@pytest.mark.parametrize(
    ("head", "column", "number", "kv_dtype"),
    [
        (VALUE, 3, 65520.0, torch.float16),  # the least that overflows
        (VALUE, HEAD_SIZE - 1, -torch.inf, torch.float32),
        (VALUE, 25, torch.nan, torch.float16),
        (KEY, 3, 65520.0, torch.float16),
        (KEY, 25, torch.nan, torch.float32),
        *((head, 25, x, torch.int8) for head in (KEY, VALUE) for x in (torch.inf, torch.nan)),
    ],
)
def test_earlier_rows_of_the_chunk_keep_their_bits(
    name, deterministic, head, column, number, kv_dtype
):
    backend = backends.make(name, kv_dtype=kv_dtype, deterministic=deterministic)
    # From token 3 on, every back end has a tile with both the bad token and the one before it.
    check(backend, head, column, number, [3, LENGTH])


@pytest.mark.parametrize("name", backends.INSTRUCTION_SETS)
@pytest.mark.parametrize("head", [KEY, VALUE])
@pytest.mark.parametrize("number", [3.4e38, torch.nan])  # the first overflows
@pytest.mark.parametrize("window", [0, 5])
@pytest.mark.parametrize("ends", [[3, LENGTH], [20, 21, 22, LENGTH]], ids=["prefill", "decode"])
def test_in_bfloat16(name, head, number, window, ends):
    check(backends.make_for_cache(name, torch.bfloat16), head, 3, number, ends, window)


def test_triton_in_float16_with_its_larger_tiles():
    backend = backends.make("triton", dtype=torch.float16, kv_dtype=torch.float16)
    check(backend, VALUE, 3, torch.inf, [LENGTH])


@every_back_end
@pytest.mark.parametrize("head", [KEY, VALUE])
@pytest.mark.parametrize(
    "ends",
    [[LENGTH], [20, 21, 22, LENGTH]],  # Triton splits the context of a lone decode
    ids=["prefill", "decode"],
)
def test_rows_whose_window_has_passed_keep_their_bits(name, deterministic, head, ends):
    backend = backends.make(name, kv_dtype=torch.float16, deterministic=deterministic)
    check(backend, head, 3, 1e6, ends, window=5)


@every_back_end
def test_the_largest_float16_spoils_nothing(name, deterministic):
    backend = backends.make(name, kv_dtype=torch.float16, deterministic=deterministic)
    qkv = random_qkv()
    qkv[BAD_TOKEN, VALUE] = 65519.0  # rounds down
    output = attend(backend, qkv, [LENGTH], window=1)
    assert output.isfinite().all()
    assert (output[BAD_TOKEN, HEADS // KV_HEADS :] == 65504).all()
