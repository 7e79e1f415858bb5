import pytest
import torch

from octavo_kernels.interface.layers import Projection
from octavo_kernels.reference.backend import ACTIVATIONS
from tests.support import backends

pytestmark = pytest.mark.parametrize("name", backends.CPU)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def projection(outputs, inputs, dtype=torch.float32, bias=True):
    weight = torch.randn(outputs, inputs) / inputs**0.5
    return Projection(weight.to(dtype), torch.randn(outputs).to(dtype) if bias else None)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (37, 19), (128, 64), (2100, 2049)])
def test_linear_equals_the_reference_and_is_batch_invariant(name, dtype, outputs, inputs):
    weights, x = projection(outputs, inputs, dtype, bias=outputs % 2), torch.randn(70, inputs)
    whole = backends.make(name, threads=3).linear(weights)(x)
    torch.testing.assert_close(
        whole, backends.make("reference").linear(weights)(x), atol=3e-5, rtol=0
    )
    layer = backends.make(name, threads=1).linear(weights)
    for rows in range(1, 18):
        assert torch.equal(layer(x[5 : 5 + rows]), whole[5 : 5 + rows])


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations(name, activation, gated):
    arguments = projection(45, 8), activation, projection(45, 8, bias=False) if gated else None
    x = torch.randn(9, 8) * torch.logspace(-2, 2.5, 9)[:, None]  # out to where exp overflows
    actual, expected = (backends.make(n).linear(*arguments)(x) for n in (name, "reference"))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_table_gives_back_every_finite_16_bit_value(name, dtype):
    values = torch.arange(-(2**15), 2**15).short().view(dtype).nan_to_num(0, 0, 0).view(-1, 128)
    ids = torch.randperm(len(values)).int()
    assert torch.equal(backends.make(name).table(values).lookup(ids), values[ids].float())


def test_a_table_refuses_an_id_outside_it(name):
    table = backends.make(name).table(torch.ones(3, 4))
    for token in (-1, 3):
        with pytest.raises(ValueError, match="outside the table"):
            table.lookup(torch.tensor([token], dtype=torch.int32))


@pytest.mark.parametrize("width", [5, 64, 100])
@pytest.mark.parametrize("has_bias", [False, True])
def test_norms_add_the_update_in_place(name, width, has_bias):
    arguments = torch.randn(width), torch.randn(width) if has_bias else None, 1e-5
    x, update = torch.randn(21, width) + 3, torch.randn(21, width)
    norm, residual = backends.make(name).norm(*arguments), x.clone()
    actual = norm(residual, update)
    torch.testing.assert_close(
        actual, backends.make("reference").norm(*arguments)(x.clone(), update)
    )
    assert torch.equal(residual, x + update)
    assert torch.equal(norm(residual[7:8], None), actual[7:8])
