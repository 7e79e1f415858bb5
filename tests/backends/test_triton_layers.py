import pytest
import torch

from octavo_kernels.interface.layers import Projection
from octavo_kernels.reference.backend import ACTIVATIONS
from tests.support import backends

DEVICE = backends.TRITON_DEVICE


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations(activation, gated):
    gate = Projection(torch.randn(1100, 8) / 3) if gated else None
    arguments = Projection(torch.randn(1100, 8) / 3, torch.randn(1100)), activation, gate
    x = torch.randn(3, 8) * torch.tensor([[0.01], [1], [10]])
    actual = backends.make("triton").linear(*arguments)(x.to(DEVICE)).cpu()
    expected = backends.make("reference").linear(*arguments)(x)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, *backends.TRITON_HALVES])
@pytest.mark.usefixtures("emulated_gpu")
def test_the_deterministic_product_is_right_and_batch_invariant(dtype):
    weights = Projection((torch.randn(70, 130) / 12).to(dtype), torch.randn(70).to(dtype))
    x = torch.randn(67, 130).to(DEVICE, dtype)
    layer = backends.make("triton", dtype=dtype, deterministic=True).linear(weights)
    whole, expected = layer(x), backends.make("reference").linear(weights)(x.cpu().float())
    torch.testing.assert_close(whole.cpu(), expected.to(dtype))
    for rows in (slice(0, 1), slice(5, 9), slice(60, 67)):
        assert torch.equal(layer(x[rows].clone()), whole[rows])


@pytest.mark.parametrize("width", [5, 100])
@pytest.mark.parametrize("has_bias", [False, True])
def test_norms_add_the_update_in_place(width, has_bias):
    arguments = torch.randn(width), torch.randn(width) if has_bias else None, 1e-5
    x, update = torch.randn(3, width) + 3, torch.randn(3, width)
    norm, residual = backends.make("triton").norm(*arguments), x.to(DEVICE, copy=True)
    actual = norm(residual, update.to(DEVICE))
    expected = backends.make("reference").norm(*arguments)(x.clone(), update)
    torch.testing.assert_close(actual.cpu(), expected)
    assert torch.equal(residual.cpu(), x + update)
    assert torch.equal(norm(residual, None), actual)
