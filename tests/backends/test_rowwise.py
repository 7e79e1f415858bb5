"""Pointwise layers and the norms of a row's sections, on each back end."""

import pytest
import torch
from torch.nn import functional

from tests.support import backends


@pytest.mark.parametrize("name", backends.ALL)
def test_pointwise_layers(name):
    backend = backends.make(name)
    torch.manual_seed(0)
    x, addend, factors = torch.randn(3, 1031), torch.randn(3, 1031), torch.randn(3, 1100)
    x[0] *= torch.logspace(-6, 2, 1031)

    def run(settings, *inputs):
        inputs = [each if each is None else backends.activations(backend, each) for each in inputs]
        return backend.pointwise(*settings)(*inputs).cpu()

    torch.testing.assert_close(run(("tanh", 30), x), 30 * x.tanh())
    torch.testing.assert_close(run(("none", 0.5), x, None, addend), (x + addend) / 2)
    gated = functional.gelu(x, approximate="tanh") * factors[:, 40:1071]
    torch.testing.assert_close(run(("gelu_tanh", 1, 40), x, factors), gated)
    column = factors[:, :1].contiguous()
    torch.testing.assert_close(run(("sigmoid",), column, x, addend), column.sigmoid() * x + addend)


@pytest.mark.parametrize("name", backends.ALL)
def test_sections_are_normalised_apart_and_the_rest_of_the_row_is_kept(name):
    backend = backends.make(name)
    torch.manual_seed(0)
    x, weights = torch.randn(3, 400), [torch.randn(300), torch.randn(37)]
    *sections, rest = x.split([300, 37, 63], dim=1)
    normed = [
        functional.rms_norm(s, w.shape, w, 0.1) for s, w in zip(sections, weights, strict=True)
    ]
    actual = backend.section_norm(weights, 0.1)(backends.activations(backend, x))
    torch.testing.assert_close(actual.cpu(), torch.cat([*normed, rest], dim=1))
