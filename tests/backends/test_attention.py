from itertools import product

import pytest
import torch

from octavo_common.cache_specs import FullAttention, SlidingWindow
from octavo_kernels.interface.cache import AttentionLayer
from tests.support import backends
from tests.support.attention import attend, attend_over_random_cache, cache_shape, fill_with_nans

LENGTHS = [1, 17, 70, 33]
ENDS = [[1, 16, 41, 32], LENGTHS]  # so the second step mixes decodes with a chunk of prefill
LONG = 600  # the cpu back end reads this many positions in three spans

every_cache_type = pytest.mark.parametrize(("name", "kv_dtype"), backends.CPU_CACHES)
make = backends.make_for_cache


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
        (9, 3, 64, 16, torch.int8, True),
        (2, 1, 21, 5, torch.int8, False),
    ],
)
def test_equals_the_reference(name, heads, kv_heads, head_size, block_size, kv_dtype, rotate):
    shape = cache_shape(2, heads, kv_heads, head_size)
    actual, expected = (
        attend(backends.make(n, kv_dtype=kv_dtype), shape, block_size, ENDS, rotate=rotate)
        for n in (name, "reference")
    )
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize("name", backends.FAST)
@pytest.mark.parametrize("window", [0, 1, 20, 150])
@pytest.mark.slow
def test_windows_head_norms_and_long_decodes(name, window):
    shape, ends = cache_shape(1, 4, 2, 32), [[3, 190], [4, 299], [5, 300]]
    actual, expected = (
        attend(backends.make(n), shape, 16, ends, window=window, norms=True)
        for n in (name, "reference")
    )
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize("dtype", backends.TRITON_HALVES)
@pytest.mark.parametrize("head_size", [64, 80, 96, 128])
@pytest.mark.parametrize("kv_dtype", [None, torch.int8])
def test_triton_in_16_bits(dtype, head_size, kv_dtype):
    shape, ends = cache_shape(1, 4, 1, head_size), [[9, 69], [10, 70]]
    actual, expected = (
        attend(backends.make(name, dtype=dtype, kv_dtype=kv_dtype or dtype), shape, 16, ends)
        for name in ("triton", "reference")
    )
    # Queries and weights are rounded to 16 bits for the tensor cores; outputs reach 4.
    torch.testing.assert_close(actual, expected, atol=8 * torch.finfo(dtype).eps, rtol=0)


@pytest.mark.parametrize("dtype", backends.TRITON_HALVES)
@pytest.mark.parametrize(
    ("window", "kv_dtype", "deterministic"),
    [(0, None, False), (700, None, False), (0, torch.int8, False), (0, None, True)],
)
@pytest.mark.slow
def test_triton_in_16_bits_on_long_contexts(dtype, window, kv_dtype, deterministic):
    """Both launches in one step, with unmasked key tiles, and with split contexts."""
    heads, length = ((32, 8), 9000) if torch.cuda.is_available() else ((4, 1), 2100)
    chunks = [(length - 1, length), (0, 1), (length - 70, length), (length - 3, length), (20, 99)]
    shape = cache_shape(1, *heads, 128, (SlidingWindow(window) if window else FullAttention(),))
    actual, expected = (
        attend_over_random_cache(
            backends.make(name, dtype=dtype, kv_dtype=kv_dtype or dtype, **settings), shape, chunks
        )
        for name, settings in (("triton", {"deterministic": deterministic}), ("reference", {}))
    )
    torch.testing.assert_close(actual, expected, atol=8 * torch.finfo(dtype).eps, rtol=0)


@pytest.mark.parametrize("window", [0, 100])
@pytest.mark.usefixtures("emulated_gpu")
def test_deterministic_triton_splits_prefill_and_decode_alike(window):
    backend, shape = backends.make("triton", deterministic=True), cache_shape(1, 2, 1, 16)
    whole = attend(backend, shape, 16, [[2, 140]], window=window)
    chunks = [[1, 50], [2, 138], [2, 139], [2, 140]]
    assert torch.equal(attend(backend, shape, 5, chunks, window=window), whole)
    expected = attend(backends.make("reference"), shape, 16, [[2, 140]], window=window)
    torch.testing.assert_close(whole, expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize("dtype", backends.TRITON_HALVES)
@pytest.mark.parametrize(("window", "length"), [(0, 1200), (200, 600)])
@pytest.mark.usefixtures("emulated_gpu")
def test_deterministic_triton_gives_a_prompts_tile_the_bits_of_a_decodes(dtype, window, length):
    """With no window, the chunk is split into its segments. No rounding hides a difference."""
    backend = backends.make("triton", dtype=dtype, kv_dtype=dtype, deterministic=True)
    shape = cache_shape(1, 2, 1, 32, (SlidingWindow(window) if window else FullAttention(),))
    chunks = [(length - 20, length)]
    large, small = (
        attend_over_random_cache(backend, shape, chunks, in_float32=True, one_tile=one_tile)
        for one_tile in (False, True)
    )
    (kernel,) = backend.kv_cache(shape, 1, 16).kernels.values()
    assert kernel.tiles.prefill.rows == 128 and torch.equal(large, small)
    reference = backends.make("reference", dtype=dtype, kv_dtype=dtype)
    expected = attend_over_random_cache(reference, shape, chunks).float()
    torch.testing.assert_close(large, expected, atol=8 * torch.finfo(dtype).eps, rtol=0)


@every_cache_type
@pytest.mark.parametrize("window", [0, 21, 300])
@pytest.mark.parametrize(("heads", "kv_heads", "head_size"), [(8, 2, 48), (7, 1, 22), (1, 1, 64)])
def test_bits_do_not_depend_on_chunks_threads_or_blocks(
    name, kv_dtype, window, heads, kv_heads, head_size
):
    shape, lengths = cache_shape(1, heads, kv_heads, head_size), [*LENGTHS, LONG]
    whole = attend(make(name, kv_dtype, threads=1), shape, 16, [lengths], window=window)
    backend = make(name, kv_dtype, threads=3)
    for chunk, block_size in [(1, 16), (7, 3), (32, 64), (100, 300), (45, 1)]:
        ends = [[min(end, n) for n in lengths] for end in range(chunk, LONG + chunk, chunk)]
        assert torch.equal(attend(backend, shape, block_size, ends, window=window), whole)


@every_cache_type
@pytest.mark.parametrize("window", [0, 1, 300])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_size", "block_size"),
    [(9, 3, 64, 16), (2, 2, 128, 32), (4, 2, 80, 5), (7, 1, 21, 1), (40, 1, 6, 24)],
)
def test_long_prompts_and_their_decodes_equal_the_reference(
    name, kv_dtype, window, heads, kv_heads, head_size, block_size
):
    shape, ends = (
        cache_shape(1, heads, kv_heads, head_size),
        [[3, 250], [4, LONG], [5, LONG + 1]],
    )
    actual, expected = (
        attend(backend, shape, block_size, ends, window=window, rotate=head_size % 2 == 0)
        for backend in (make(name, kv_dtype), backends.make("reference", kv_dtype=kv_dtype))
    )
    # In bfloat16, queries, weights and outputs are rounded too. Outputs reach 4.
    tolerance = 4 * torch.finfo(kv_dtype).eps if kv_dtype == torch.bfloat16 else 2e-5
    torch.testing.assert_close(actual.float(), expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("name", backends.FAST)
def test_a_block_whose_offset_passes_2_to_the_31(name):
    """Only the pages that are touched take memory."""
    shape, backend = cache_shape(1, 1, 1, 128), backends.make(name, kv_dtype=torch.float16)
    far = attend(backend, shape, 16, ENDS, num_blocks=2**31 // (16 * 128) + 32)
    assert torch.equal(far, attend(backend, shape, 16, ENDS))


@pytest.mark.parametrize(
    ("name", "kv_dtype"), [case for case in backends.CPU_CACHES if case[1].itemsize == 2]
)
def test_values_are_rounded_to_16_bits_as_torch_does(name, kv_dtype):
    backend = make(name, kv_dtype)
    exact = torch.arange(2**15).short().view(kv_dtype).float()
    exact = exact[exact.isfinite()]
    if kv_dtype == torch.bfloat16:  # which flushes subnormal numbers
        exact = exact[exact >= torch.finfo(kv_dtype).smallest_normal]
    ties = exact + exact.diff(append=exact[-1:]) / 2
    ties[-1] += (exact[-1] - exact[-2]) / 2  # the least that overflows
    values = torch.cat([exact, -ties, ties.nextafter(exact * 2), ties.nextafter(exact)])
    cache = backend.kv_cache(cache_shape(1, 1, 1, len(values)), 1, 1)
    qkv = torch.cat([torch.zeros(2 * len(values)), values])[None]
    output = cache.attention(backends.batch(cache, [([0], 0, 1)]))(AttentionLayer(0, 1.0), qkv)
    assert torch.equal(output[0].float(), values.to(kv_dtype).float())


@pytest.mark.parametrize("name", backends.ALL)
def test_an_int8_cache_is_about_half_the_size_and_near_the_exact_result(name):
    shape, backend = cache_shape(2, 4, 2, 128), backends.make(name, kv_dtype=torch.int8)
    size = backend.kv_cache(shape, 3, 16).blocks[0].nbytes
    assert size == backend.block_layout(shape, 16).block_bytes
    assert (
        backends.make(name, kv_dtype=torch.float16).block_layout(shape, 16).block_bytes / size
        == 256 / 132
    )
    actual, exact = (
        attend(each, shape, 16, ENDS) for each in (backend, backends.make("reference"))
    )
    assert (actual - exact).norm() < 0.015 * exact.norm()


def test_a_block_outside_the_cache_is_refused():
    backend = backends.make("portable")
    cache = backend.kv_cache(cache_shape(1, 1, 1, 8), 4, 16)
    with pytest.raises(ValueError, match="outside the cache"):
        cache.attention(backends.batch(cache, [([4, 0], 16, 17)]))


@pytest.mark.parametrize(
    ("name", "kv_dtype"),
    [*product(backends.ALL, [torch.float32, torch.int8]), ("portable", torch.bfloat16)],
)
def test_a_copied_block_attends_as_its_source(name, kv_dtype):
    backend, shape = make(name, kv_dtype), cache_shape(2, 4, 2, 16)
    cache, qkv = backend.kv_cache(shape, 4, 8), torch.randn(6, 128).to(backend.device)
    fill_with_nans(cache)

    def run(block, start, end):
        attention = cache.attention(backends.batch(cache, [([block], start, end)]))
        layers = [AttentionLayer(index, 0.2) for index in (0, 1)]
        return torch.cat([attention(layer, qkv[start:end].clone()) for layer in layers])

    run(2, 0, 5)
    cache.copy_blocks(*torch.tensor([[2, 2], [0, 3]], dtype=torch.int32, device=backend.device))
    assert torch.equal(run(0, 5, 6), run(2, 5, 6)) and torch.equal(run(3, 5, 6), run(2, 5, 6))
    untouched = cache.blocks[1]
    assert (untouched.isnan() if untouched.is_floating_point() else untouched == -1).all()


@pytest.mark.parametrize("name", backends.FAST)
@pytest.mark.parametrize(
    ("head_size", "settings"),
    [
        (32, {"is_gated": True}),
        (16, {"sinks": torch.tensor([-3.0, 0, 4, 200])}),
        (16, {"growth": 0.4, "growth_period": 7}),
        (512, {"projections": "qk", "normalizes_values": True}),
    ],
)
def test_gates_sinks_growth_and_shared_projections_equal_the_reference(name, head_size, settings):
    def run(name):
        backend, shape = backends.make(name), cache_shape(1, 4, 2, head_size)
        own = {k: v.to(backend.device) if k == "sinks" else v for k, v in settings.items()}
        return attend(backend, shape, 16, [[3, 70], [4, 71]], norms=True, **own)

    torch.testing.assert_close(run(name), run("reference"), atol=3e-4, rtol=1e-4)
