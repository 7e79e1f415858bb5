import random

import pytest
import torch

from octavo_kernels.interface import AttentionLayer, AttentionShape
from tests.support import backends

LENGTHS = [1, 17, 70, 33]
ENDS = [[1, 16, 41, 32], LENGTHS]  # so the second step mixes decodes with a chunk of prefill


def attend(
    backend, shape, block_size, ends, *, rotate=True, window=0, norms=False, num_blocks=None
):
    """Runs the same sequences in the given chunks, over shuffled blocks that start as NaN."""
    generator, lengths = torch.Generator().manual_seed(0), ends[-1]
    width = (shape.num_heads + 2 * shape.num_kv_heads) * shape.head_size
    qkv = [torch.randn(length, width, generator=generator) for length in lengths]
    angles = torch.rand(max(lengths), shape.head_size // 2, generator=generator) * 6
    rotary = torch.cat([angles.cos(), angles.sin()], dim=1).to(backend.device) if rotate else None
    weights = torch.randn(2, shape.head_size, generator=generator).to(backend.device)
    layer = AttentionLayer(
        shape.num_layers - 1, 0.2, rotary, window, weights if norms else None, 1e-6
    )

    each = -(-max(lengths) // block_size)
    cache = backend.kv_cache(shape, num_blocks or each * len(lengths), block_size)
    if not num_blocks:
        cache.blocks.fill_(torch.nan)
    blocks = list(range(num_blocks or each * len(lengths))[-each * len(lengths) :])
    random.Random(block_size).shuffle(blocks)

    done, outputs = [0] * len(lengths), [[] for _ in lengths]
    for step in ends:
        active = [s for s, end in enumerate(step) if end > done[s]]
        chunks = [(blocks[s * each :], done[s], step[s]) for s in active]
        rows = torch.cat([qkv[s][done[s] : step[s]] for s in active])
        attention = cache.attention(backends.batch(backend, block_size, chunks))
        result = attention(layer, rows.to(backend.device, backend.dtype)).cpu()
        for s, part in zip(active, result.split([b - a for _, a, b in chunks]), strict=True):
            outputs[s].append(part)
        done = step
    return torch.cat([part for parts in outputs for part in parts])


@pytest.mark.parametrize("name", backends.FAST)
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_size", "block_size", "kv_dtype", "rotate"),
    [
        (9, 3, 64, 16, torch.float16, True),
        (2, 2, 64, 16, torch.float32, False),
        (8, 1, 128, 32, torch.float16, True),
        (4, 2, 80, 5, torch.float32, True),
        (7, 1, 6, 1, torch.float16, True),
        (1, 1, 21, 24, torch.float32, False),
    ],
)
def test_equals_the_reference(name, heads, kv_heads, head_size, block_size, kv_dtype, rotate):
    shape = AttentionShape(2, heads, kv_heads, head_size)
    actual, expected = (
        attend(backends.make(n, kv_dtype=kv_dtype), shape, block_size, ENDS, rotate=rotate)
        for n in (name, "reference")
    )
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize("name", backends.FAST)
@pytest.mark.parametrize("window", [0, 1, 20, 150])
@pytest.mark.slow
def test_windows_head_norms_and_long_decodes(name, window):
    shape, ends = AttentionShape(1, 4, 2, 32), [[3, 190], [4, 299], [5, 300]]
    actual, expected = (
        attend(backends.make(n), shape, 16, ends, window=window, norms=True)
        for n in (name, "reference")
    )
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize("dtype", backends.TRITON_HALVES)
@pytest.mark.parametrize("head_size", [64, 80, 96, 128])
def test_triton_in_16_bits(dtype, head_size):
    shape, ends = AttentionShape(1, 4, 1, head_size), [[9, 69], [10, 70]]
    actual, expected = (
        attend(backends.make(name, dtype=dtype, kv_dtype=dtype), shape, 16, ends)
        for name in ("triton", "reference")
    )
    # Queries and weights are rounded to 16 bits for the tensor cores; outputs reach 4.
    torch.testing.assert_close(actual, expected, atol=8 * torch.finfo(dtype).eps, rtol=0)


@pytest.mark.parametrize("window", [0, 100])
@pytest.mark.usefixtures("ordered_dot")
def test_deterministic_triton_splits_prefill_and_decode_alike(window):
    backend, shape = backends.make("triton", deterministic=True), AttentionShape(1, 2, 1, 16)
    whole = attend(backend, shape, 16, [[2, 140]], window=window)
    chunks = [[1, 50], [2, 138], [2, 139], [2, 140]]
    assert torch.equal(attend(backend, shape, 5, chunks, window=window), whole)
    expected = attend(backends.make("reference"), shape, 16, [[2, 140]], window=window)
    torch.testing.assert_close(whole, expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize("name", backends.CPU)
@pytest.mark.parametrize("window", [0, 21])
@pytest.mark.parametrize("kv_dtype", [torch.float16, torch.float32])
def test_bits_do_not_depend_on_chunks_threads_or_blocks(name, kv_dtype, window):
    shape = AttentionShape(1, 8, 2, 48)
    alone = backends.make(name, threads=1, kv_dtype=kv_dtype)
    whole = attend(alone, shape, 16, [LENGTHS], window=window)
    backend = backends.make(name, threads=3, kv_dtype=kv_dtype)
    for chunk, block_size in [(1, 16), (7, 3), (32, 64)]:
        ends = [[min(end, n) for n in LENGTHS] for end in range(chunk, 70 + chunk, chunk)]
        assert torch.equal(attend(backend, shape, block_size, ends, window=window), whole)


@pytest.mark.parametrize("name", backends.FAST)
def test_a_block_whose_offset_passes_2_to_the_31(name):
    """Only the pages that are touched take memory."""
    shape, backend = AttentionShape(1, 1, 1, 128), backends.make(name, kv_dtype=torch.float16)
    far = attend(backend, shape, 16, ENDS, num_blocks=2**31 // (16 * 128) + 32)
    assert torch.equal(far, attend(backend, shape, 16, ENDS))


@pytest.mark.parametrize("name", backends.CPU)
def test_values_are_rounded_to_float16_as_torch_does(name):
    backend = backends.make(name, kv_dtype=torch.float16)
    halves = torch.arange(0x7C00).short().view(torch.float16).float()
    ties = (halves[:-1] + halves[1:]) / 2
    values = torch.cat(
        [halves, -ties, ties.nextafter(halves[1:]), torch.tensor([65519.0, 65520.0])]
    )
    cache = backend.kv_cache(AttentionShape(1, 1, 1, len(values)), 1, 1)
    qkv = torch.cat([torch.zeros(2 * len(values)), values])[None]
    output = cache.attention(backends.batch(backend, 1, [([0], 0, 1)]))(AttentionLayer(0, 1.0), qkv)
    assert torch.equal(output[0], values.half().float())


def test_a_block_outside_the_cache_is_refused():
    backend = backends.make("portable")
    cache = backend.kv_cache(AttentionShape(1, 1, 1, 8), 4, 16)
    with pytest.raises(ValueError, match="outside the cache"):
        cache.attention(backends.batch(backend, 16, [([4, 0], 16, 17)]))


@pytest.mark.parametrize("name", backends.ALL)
def test_a_copied_block_attends_as_its_source(name):
    backend, shape = backends.make(name), AttentionShape(2, 4, 2, 16)
    cache, qkv = backend.kv_cache(shape, 4, 8), torch.randn(6, 128).to(backend.device)
    cache.blocks.fill_(torch.nan)

    def run(block, start, end):
        attention = cache.attention(backends.batch(backend, 8, [([block], start, end)]))
        layers = [AttentionLayer(index, 0.2) for index in (0, 1)]
        return torch.cat([attention(layer, qkv[start:end].clone()) for layer in layers])

    run(2, 0, 5)
    cache.copy_blocks(*torch.tensor([[2, 2], [0, 3]], dtype=torch.int32, device=backend.device))
    assert torch.equal(run(0, 5, 6), run(2, 5, 6)) and torch.equal(run(3, 5, 6), run(2, 5, 6))
    assert cache.blocks[1].isnan().all()
