"""The cpu back end's bfloat16 arithmetic, in instructions and in its portable definition."""

import pytest
import torch

from octavo_kernels.cpu import _native, numerics
from octavo_kernels.interface.backend import BackendUnavailableError
from octavo_kernels.interface.layers import Projection
from tests.support import backends

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32

every_instruction_set = pytest.mark.parametrize("name", backends.INSTRUCTION_SETS)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def make(name, threads=2):
    return backends.make_for_cache(name, BF16, threads)


@every_instruction_set
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (37, 19), (128, 64), (300, 4097)])
def test_only_the_factors_are_rounded_and_a_row_is_the_same_in_any_batch(name, outputs, inputs):
    weight, x = torch.randn(outputs, inputs) / inputs**0.5, torch.randn(300, inputs)
    bias = torch.randn(outputs) if outputs % 2 else None
    whole = make(name, threads=3).linear(Projection(weight, bias))(x)
    rounded = Projection(weight.to(BF16), bias)
    expected = backends.make("reference").linear(rounded)(x.to(BF16).float())
    torch.testing.assert_close(whole, expected, atol=3e-5, rtol=0)
    layer = make(name, threads=1).linear(rounded)
    for rows in range(1, 70):
        assert torch.equal(layer(x[5 : 5 + rows]), whole[5 : 5 + rows])


@every_instruction_set
@pytest.mark.parametrize("rows", [1, 16, 17, 75])
def test_a_gated_layer(name, rows):
    up, gate = (Projection(torch.randn(45, 40).to(BF16) / 6, torch.randn(45)) for _ in range(2))
    x = torch.randn(rows, 40).to(BF16).float()
    expected = backends.make("reference").linear(up, "silu", gate)(x)
    torch.testing.assert_close(make(name).linear(up, "silu", gate)(x), expected)


@pytest.mark.parametrize("name", [name for name in backends.INSTRUCTION_SETS if name != "amx"])
def test_the_dot_product_adds_each_pair_s_second_term_and_then_its_first(name):
    weight, x = torch.randn(50, 70).to(BF16), torch.randn(9, 70)
    terms = x.to(BF16).float()[:, None] * weight.float()  # exact
    expected = torch.zeros(9, 50)
    for k in range(70):
        expected += terms[..., k ^ 1]
    assert torch.equal(make(name).linear(Projection(weight))(x), expected)


@every_instruction_set
def test_a_row_that_is_not_finite_spoils_no_other(name):
    layer, x = make(name).linear(Projection(torch.randn(40, 33))), torch.randn(20, 33)
    clean = layer(x)
    x[3, 0], x[7, 32] = torch.inf, torch.nan
    spoiled = ~layer(x).isfinite().all(dim=1)
    assert spoiled.nonzero().flatten().tolist() == [3, 7]
    assert torch.equal(layer(x)[~spoiled], clean[~spoiled])


@every_instruction_set
@pytest.mark.parametrize("width", [64, 70])
def test_a_result_that_feeds_a_linear_layer_gives_the_same_bits_rounded_early(name, width):
    backend, x = make(name), torch.randn(40, width)
    first, second = (Projection(torch.randn(width, width)) for _ in range(2))
    norm, last = (torch.randn(width), torch.randn(width), 1e-5), backend.linear(second)
    early, late = (backend.norm(*norm, feeds_linear=each)(x, None) for each in (True, False))
    assert (early.dtype, late.dtype) == (F32 if width % 32 else BF16, F32)
    assert torch.equal(last(early), last(late))
    activated = backend.linear(first, "relu")(x)
    assert activated.dtype == early.dtype
    assert torch.equal(last(activated), last(backend.linear(first)(x).relu()))


@every_instruction_set
def test_a_table_gives_back_its_rows(name):
    weight = torch.randn(100, 45).to(BF16)
    ids = torch.randperm(100).int()
    assert torch.equal(make(name).table(weight).lookup(ids), weight[ids].float())


@pytest.mark.parametrize(
    ("stored", "options", "where_fast"),
    [
        (BF16, {}, (BF16, BF16)),
        (F32, {"dtype": BF16}, (BF16, BF16)),
        (BF16, {"kv_dtype": F16}, (BF16, F16)),
        (BF16, {"kv_dtype": F32}, (F32, F32)),
        (BF16, {"dtype": F32}, (F32, F16)),
        (BF16, {"compute_dtype": F32}, (F32, F16)),
        (F16, {}, (F32, F16)),
        (F32, {}, (F32, F16)),
    ],
)
@pytest.mark.parametrize("is_fast", [False, True])
def test_auto_takes_bfloat16_only_for_such_weights_where_it_is_fast(
    monkeypatch, is_fast, stored, options, where_fast
):
    monkeypatch.setattr(_native, "has_fast_bfloat16", lambda _: is_fast)
    chosen = numerics.choose(stored, **options)
    elsewhere = F32, options.get("kv_dtype", F16)
    assert (chosen.compute_dtype, chosen.kv_dtype) == (where_fast if is_fast else elsewhere)


@pytest.mark.parametrize("name", backends.CPU)
def test_the_portable_definition_is_never_taken_for_fast(name):
    assert numerics.choose(BF16, instruction_set=name).compute_dtype == F32


def test_float32_has_one_name_on_every_avx512_processor():
    assert numerics.choose(BF16, compute_dtype=F32).instruction_set == backends.CPU[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"compute_dtype": BF16, "dtype": F16}, "needs bfloat16 weights"),
        ({"compute_dtype": F32, "kv_dtype": BF16}, "needs --compute-dtype bfloat16"),
    ],
)
def test_options_that_contradict_each_other_are_refused(options, message):
    with pytest.raises(BackendUnavailableError, match=message):
        numerics.choose(BF16, **options)


@pytest.mark.parametrize("name", ["triton", "reference"])
def test_other_back_ends_ignore_the_option_so_that_a_whole_fleet_can_set_it(name):
    assert backends.make(name, compute_dtype=BF16).numerics == backends.make(name).numerics
