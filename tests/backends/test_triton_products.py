"""Every tile of the product kernel, whichever the tuner may choose."""

import pytest
import torch
from torch.nn import functional

from octavo_kernels.interface.layers import Expert, Projection
from octavo_kernels.quantized import WeightType
from octavo_kernels.triton import card
from octavo_kernels.triton.products import BATCH_SIZES
from octavo_kernels.triton.tuning import trial_inputs
from tests.backends.test_experts import Router, expected_output, routed
from tests.support import backends, quantized

pytestmark = [
    pytest.mark.usefixtures("emulated_gpu"),
    pytest.mark.parametrize("dtype", backends.TRITON_HALVES),
]

W8A8 = {
    "w8a8": (WeightType(8, quantizes_inputs=True), 10_000, torch.float32, ""),
    "fp8 inputs": (WeightType(8, True, quantizes_inputs=True), 10_000, torch.float32, ""),
    "fp8 inputs by blocks": (WeightType(8, True, quantizes_inputs=True), 128, torch.float32, ""),
}


def weight_of(kind, outputs, inputs, dtype, seed=0):
    """The weight, and its values as the kernel must have them."""
    if not kind:
        weight = torch.randn(outputs, inputs, generator=torch.manual_seed(seed)) / inputs**0.5
        return weight, weight.to(dtype).float()
    weight = quantized.random_weight(W8A8.get(kind, kind), outputs, inputs, seed)
    return weight, weight.dequantize() if kind in W8A8 else quantized.as_a_gpu_unpacks(
        weight, dtype
    )


def signs(rows, inputs):
    """Which 8 bits hold exactly."""
    return torch.randn(rows, inputs, generator=torch.manual_seed(0)).sign()


@pytest.mark.parametrize("kind", [None, "awq", "q6_k", "mxfp4", *W8A8])
def test_triton_every_tile_is_right_and_gives_the_same_float32_sums(kind, dtype, monkeypatch):
    """Quantised weights have two segments here, which small tiles split and large ones do not."""
    if not torch.cuda.is_available() and kind == "q6_k":  # with the tiles of an older card
        monkeypatch.setattr(card, "open_card", lambda _: card.INTERPRETER._replace(arch=80))
    backend = backends.make("triton", dtype=dtype, deterministic=True)
    inputs = 1280 if kind in ("awq", "q6_k") else 300
    (gate, exact_gate), (up, exact_up) = (weight_of(kind, 37, inputs, dtype, s) for s in (0, 1))
    bias = torch.linspace(-1, 1, 37).to(dtype)
    layer = backend.linear(Projection(up, bias), "silu", Projection(gate))
    x = signs(19, inputs)
    expected = functional.silu(x @ exact_gate.T) * (x @ exact_up.T + bias)
    prepared = layer.prepare(backends.activations(backend, x))
    product = layer.product
    first = product.sums(prepared, product.tiles[0])
    for tile in product.tiles:
        error = (product(prepared, tile).cpu() - expected).norm() / expected.norm()
        is_fp8 = torch.cuda.is_available() and prepared.x.dtype == torch.float8_e4m3fn
        assert error < max(torch.finfo(dtype).eps, 5e-3 * is_fp8), tile  # 14 bits of a sum
        assert product.sums(prepared, tile).equal(first), tile
    assert not backend.launcher.counters.any()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="only a card can show a race")
@pytest.mark.parametrize("kind", [(WeightType(4), 128, torch.float16, ""), "awq", "q4_0"])
def test_triton_unpacked_weights_keep_their_sums_when_the_tensor_cores_are_busy(kind, dtype):
    backend = backends.make("triton", dtype=dtype, deterministic=True)
    product = backend.linear(Projection(quantized.random_weight(kind, 16384, 2048))).product
    inputs = trial_inputs(product, 256)
    first = product.sums(inputs, product.tiles[0])
    for tile in product.tiles:
        assert all(product.sums(inputs, tile).equal(first) for _ in range(10)), tile


@pytest.mark.parametrize("kind", [None, "fp8 inputs"])
def test_triton_may_hand_a_product_to_torch(kind, dtype):
    backend = backends.make("triton", dtype=dtype)
    has_fp8 = torch.__version__ >= "2.13"  # on a CPU, with a scale for each row
    if backend.device.type == "cuda":
        has_fp8 = dtype == torch.bfloat16 and backend.card.has_float8
    if kind and not has_fp8:
        pytest.skip("torch has no such FP8 product")
    weight, exact = weight_of(kind, 48, 64, dtype)
    bias = torch.linspace(-1, 1, 48).to(dtype)
    layer = backend.linear(Projection(weight, bias), "relu")
    x = signs(5, 64) * torch.arange(1, 6)[:, None]
    expected = (x @ exact.T + bias).relu()
    actual = layer.product(layer.prepare(backends.activations(backend, x)), "torch").cpu()
    assert layer.product.suits_torch
    assert (actual - expected).norm() < torch.finfo(dtype).eps * expected.norm()


@pytest.mark.slow
@pytest.mark.parametrize("kind", [None, "q4_0"])
def test_triton_gives_uneven_experts_the_same_bits_in_every_tile(kind, dtype):
    """One expert has every row, and so several tiles. Another has none."""
    backend = backends.make("triton", dtype=dtype, deterministic=True)
    sizes = (32, 64), (32, 64), (64, 32)
    pairs = [
        [weight_of(kind, *size, dtype, 3 * e + i) for i, size in enumerate(sizes)] for e in range(4)
    ]
    experts, exact = ([Expert(*(pair[side] for pair in each)) for each in pairs] for side in (0, 1))
    x = signs(70, 64)
    x[:, :2] = 1
    x[:, 2] = torch.arange(70) % 5 - 0.5
    router = torch.zeros(4, 64)
    router[:, 0] = torch.tensor([0, 4, -9, 0])
    router[:, 2] = torch.tensor([1, 0, 0, -1])
    routing = Router(router, 2, normalize=True)
    run, layer = routed(backend, routing, experts)
    results = []
    for tile in layer.products[0].tiles:
        for product in layer.products:
            backend.launcher.shapes[product.name].choices.update(dict.fromkeys(BATCH_SIZES, tile))
        results.append(run(x))
    expected = expected_output(routing, exact, x)
    assert (results[0] - expected).norm() < 2 * torch.finfo(dtype).eps * expected.norm()
    assert all(each.equal(results[0]) for each in results)
