"""The cpu and triton kernels on quantised weights, against the reference, which dequantises."""

from dataclasses import replace

import pytest
import torch

from octavo_common.integers import cdiv
from octavo_kernels.interface.layers import Projection
from octavo_kernels.quantized import QuantizedRows, WeightType
from octavo_worker.loading.formats.stored_weight import StoredWeight, consecutive_groups
from tests.support import backends, quantized
from tests.support.quantized import KINDS, random_weight

REFERENCE = backends.make("reference")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def width(kind, units):
    """Only a K-quant needs whole groups."""
    return 256 * cdiv(units, 8) if kind.endswith("_k") else 32 * units - 7 * ("_" not in kind)


def exact_inputs(weight, rows):
    """Inputs that the cpu kernels quantise without loss, so only float32's rounding is left.

    The scales are powers of two, so the inputs stay exact where several units share a scale.
    """
    x = torch.randn(rows, weight.shape[1]) * torch.rand(weight.shape[1]) * 2
    return quantized.rounded_inputs(
        weight, x, 32, 127, round_scale=lambda s: s.log2().floor().exp2()
    )


def run(backend, layer, x):
    return layer(backends.activations(backend, x)).cpu()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("outputs", "units"), [(1, 1), (37, 8), (150, 41)])
@pytest.mark.parametrize("name", backends.CPU)
def test_a_product_equals_the_reference_and_is_batch_invariant(name, kind, outputs, units):
    weight = random_weight(kind, outputs, width(kind, units))
    projection = Projection(weight, torch.randn(outputs) if outputs % 2 else None)
    x = exact_inputs(weight, 300)
    whole = backends.make(name, threads=3).linear(projection)(x)
    torch.testing.assert_close(whole, REFERENCE.linear(projection)(x), atol=3e-5, rtol=0)
    layer = backends.make(name, threads=1).linear(projection)
    for rows in range(1, 19):
        assert torch.equal(layer(x[5 : 5 + rows]), whole[5 : 5 + rows])


@pytest.mark.parametrize(("kind", "bound"), [("q4_0", 6e-3), ("q8_0", 3e-5), ("fp8 rows", 1e-6)])
@pytest.mark.parametrize("name", backends.CPU)
def test_inputs_keep_8_bits_or_16_for_8_bit_weights_or_all_for_fp8(name, kind, bound):
    projection, x = Projection(random_weight(kind, 64, 512)), torch.randn(32, 512)
    exact = REFERENCE.linear(projection)(x)
    assert (backends.make(name).linear(projection)(x) - exact).norm() < bound * exact.norm()


@pytest.mark.parametrize("outlier", [1e2, 1e3, 1e4, 1e5])
@pytest.mark.parametrize("name", backends.CPU)
def test_beside_an_outlier_8_bit_weights_lose_less_than_bfloat16_inputs_would(name, outlier):
    projection, x = Projection(random_weight("q8_0", 64, 512)), torch.randn(32, 512)
    x[:, 77] *= outlier
    exact = REFERENCE.linear(projection)(x)
    rounded = REFERENCE.linear(projection)(x.bfloat16().float())
    assert (backends.make(name).linear(projection)(x) - exact).norm() < (rounded - exact).norm() / 8


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", backends.CPU)
def test_bfloat16_inputs_give_the_bits_of_the_same_floats(name, kind):
    weight = random_weight(kind, 40, width(kind, 11))
    layer, x = backends.make(name).linear(Projection(weight)), torch.randn(13, weight.shape[1])
    assert torch.equal(layer(x.bfloat16()).clone(), layer(x.bfloat16().float()))


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
@pytest.mark.parametrize("name", backends.CPU)
def test_the_largest_codes_and_inputs_overflow_no_sum(name, bits):
    codes = torch.tensor([[0], [2**bits - 1]], dtype=torch.uint8).expand(2, 64)
    rows = QuantizedRows(codes, torch.ones(2, 1))
    stored = StoredWeight(
        WeightType(bits), 2, consecutive_groups(64, 64), lambda r: rows.map(lambda f: f[r])
    )
    projection, x = Projection(quantized.whole(stored)), torch.tensor([[1.0], [-1.0]]).repeat(9, 64)
    for some in (x, x[:10], x[:2]):
        actual = backends.make(name).linear(projection)(some)
        torch.testing.assert_close(actual, REFERENCE.linear(projection)(some))


@pytest.mark.parametrize("kind", KINDS)
def test_instruction_sets_with_fused_multiplication_give_the_same_bits(kind):
    projection = Projection(random_weight(kind, 70, width(kind, 20)))
    x = torch.randn(23, projection.weight.shape[1])
    names = [name for name in backends.CPU if name != "portable"]
    results = [backends.make(name).linear(projection)(x) for name in names]
    assert all(torch.equal(result, results[0]) for result in results)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # from numpy, in Triton's interpreter
@pytest.mark.parametrize("value", [torch.inf, torch.nan, 0.0, 1e-42])
@pytest.mark.parametrize("kind", ["q4_0", "q8_0", "fp8 rows"])
@pytest.mark.parametrize("name", backends.FAST)
def test_an_extreme_input_affects_only_its_row(name, kind, value):
    backend = backends.make(name)
    layer = backend.linear(Projection(random_weight(kind, 20, 64)))
    x = torch.randn(14, 64)
    before = run(backend, layer, x)
    x[2, :32] = 0
    x[2, 3] = value
    after = run(backend, layer, x)
    assert torch.equal(after[2].isfinite(), torch.tensor(value).isfinite().expand(20))
    others = torch.arange(len(x)) != 2
    assert torch.equal(after[others], before[others])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", backends.FAST)
def test_a_lookup_gives_the_dequantised_rows(name, kind):
    weight, backend = random_weight(kind, 70, width(kind, 35)), backends.make(name)
    ids = torch.tensor([69, 0, 33, 12], dtype=torch.int32)
    found = backend.table(weight).lookup(ids.to(backend.device)).cpu()
    torch.testing.assert_close(found, weight.dequantize()[ids], atol=1e-7, rtol=1e-6)


def projections(kinds, sizes):
    return [
        Projection(
            random_weight(kind, size, 256, seed) if kind else torch.randn(size, 256) / 16,
            torch.randn(size) if seed != 1 else None,
        )
        for seed, (kind, size) in enumerate(zip(kinds, sizes, strict=True))
    ]


@pytest.mark.parametrize(
    "kinds",
    [["q4_k"] * 3, ["q4_k", "q4_k", "q6_k"], ["q8_0", None, "fp8 rows"], [None, "q4_0", None]],
)
@pytest.mark.parametrize("name", backends.FAST)
def test_the_sections_of_a_fused_layer_may_differ_in_type(name, kinds):
    backend, sections = backends.make(name), projections(kinds, [70, 19, 64])
    x = exact_inputs(random_weight("q4_0", 1, 256), 7)
    expected = torch.cat([REFERENCE.linear(section)(x) for section in sections], dim=1)
    torch.testing.assert_close(
        run(backend, backend.fused_linear(sections), x), expected, atol=3e-5, rtol=0
    )


@pytest.mark.parametrize(
    "kinds", [["q4_k"] * 2, ["fp8 blocks"] * 2, ["q4_0", "q8_0"], [None, "q6_k"]]
)
@pytest.mark.parametrize("name", backends.FAST)
def test_a_gate_may_differ_in_type_from_its_projection(name, kinds):
    backend, (gate, up) = backends.make(name), projections(kinds, [45, 45])
    x = exact_inputs(random_weight("q4_0", 1, 256), 7)
    expected = torch.nn.functional.silu(REFERENCE.linear(gate)(x)) * REFERENCE.linear(up)(x)
    actual = run(backend, backend.linear(up, "silu", gate), x)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", backends.INSTRUCTION_SETS)
def test_inputs_may_come_in_bfloat16(name):
    backend = backends.make(name, compute_dtype=torch.bfloat16)
    layer, x = (
        backend.linear(Projection(random_weight("q4_0", 20, 64))),
        torch.randn(5, 64).bfloat16(),
    )
    assert torch.equal(layer(x), layer(x.float()))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [torch.float32, *backends.TRITON_HALVES])
def test_triton_dequantises_within_its_product(kind, dtype):
    backend = backends.make("triton", dtype=dtype)
    projection = Projection(random_weight(kind, 70, width(kind, 7)), torch.randn(70).to(dtype))
    exact, unpacked = (
        projection.weight.dequantize(),
        quantized.as_a_gpu_unpacks(projection.weight, dtype),
    )
    # Rounding the scales too may at most double the error of rounding only the weights.
    assert (unpacked - exact).norm() < 2 * torch.finfo(dtype).eps / 4 * exact.norm()
    rounded = Projection(unpacked, projection.bias)
    for rows in (3, 70):
        x = torch.randn(rows, projection.weight.shape[1]).to(dtype)
        expected = REFERENCE.linear(rounded)(x.float()).to(dtype)
        torch.testing.assert_close(run(backend, backend.linear(projection), x), expected)


@pytest.mark.parametrize("dtype", [torch.float32, *backends.TRITON_HALVES])
def test_triton_keeps_4_bit_floats_exact_with_large_small_and_zero_scales(dtype):
    codes = torch.arange(16, dtype=torch.uint8).repeat(3, 4)
    rows = QuantizedRows(codes, torch.tensor([[2.0**12, 2.0**-3], [2.0**-20, 1], [0, 0]]))
    kind, groups = WeightType(4, is_float4=True), consecutive_groups(64, 32)
    weight = quantized.whole(StoredWeight(kind, 3, groups, lambda r: rows.map(lambda f: f[r])))
    backend = backends.make("triton", dtype=dtype)
    actual = run(backend, backend.linear(Projection(weight)), torch.eye(64))
    assert torch.equal(actual.T, weight.dequantize().to(dtype))


@pytest.mark.parametrize("is_float8", [False, True])
@pytest.mark.parametrize(("group_size", "inputs"), [(10_000, 160), (128, 300), (256, 512)])
def test_triton_takes_8_bit_inputs_where_the_format_does(is_float8, group_size, inputs):
    if is_float8 and torch.cuda.is_available() and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this card has no FP8")
    kind = WeightType(8, is_float8, quantizes_inputs=True), group_size, torch.float32, ""
    weight, backend = random_weight(kind, 70, inputs), backends.make("triton")
    projection = Projection(weight, torch.randn(70))
    limit = (448, torch.float8_e4m3fn) if is_float8 else (127,)
    # FP8 tensor cores keep only about 14 bits of a sum.
    near = {"atol": 5e-3, "rtol": 0} if is_float8 and torch.cuda.is_available() else {}
    for rows in (3, 70):
        x = torch.randn(rows, inputs)
        expected = REFERENCE.linear(projection)(quantized.rounded_inputs(weight, x, 10_000, *limit))
        torch.testing.assert_close(run(backend, backend.linear(projection), x), expected, **near)


@pytest.mark.parametrize("kind", ["q4_k", "fp8 rows"])
def test_triton_is_batch_invariant_when_deterministic(kind, emulated_gpu):
    backend, weight = backends.make("triton", deterministic=True), random_weight(kind, 40, 256)
    layer = backend.linear(
        Projection(replace(weight, type=replace(weight.type, quantizes_inputs=True)))
    )
    x = torch.randn(70, 256)
    assert torch.equal(run(backend, layer, x[65:67]), run(backend, layer, x)[65:67])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("inputs", [range(256), range(100, 300), range(511, 512)])
def test_any_part_keeps_each_weights_value_even_if_it_cuts_groups(kind, inputs):
    stored = quantized.stored(kind, 10, 512)
    expected = quantized.whole(stored).dequantize()[:, inputs]
    expected = torch.nn.functional.pad(expected, (0, 0, 0, 6))
    for rows in (range(2, 7), range(8, 13), range(12, 16)):
        assert torch.equal(stored.part(rows, inputs).dequantize(), expected[rows])
