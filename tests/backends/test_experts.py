"""The mixture-of-experts operation, on each back end."""

import pytest
import torch
from torch.nn import functional

from octavo_kernels.interface.layers import Expert, Routing
from octavo_worker.loading.formats.stored_weight import StoredWeight
from octavo_worker.loading.quantize import quantize
from tests.support import backends

WIDTH, INNER, COUNT = 96, 72, 6

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # from Triton's interpreter


def random_layer(top_k=2, normalize=True):
    torch.manual_seed(0)
    shapes = (INNER, WIDTH), (INNER, WIDTH), (WIDTH, INNER)
    experts = [Expert(*(torch.randn(shape) / 8 for shape in shapes)) for _ in range(COUNT)]
    return Routing(torch.randn(COUNT, WIDTH) / 8, top_k, normalize), experts


def expected_output(routing, experts, x):
    """Every expert on every row, with a weight of 0 for those not chosen."""
    plain = [[w if isinstance(w, torch.Tensor) else w.dequantize() for w in e] for e in experts]
    outputs = [(functional.silu(x @ gate.T) * (x @ up.T)) @ down.T for gate, up, down in plain]
    chances = (x @ routing.router.T).softmax(dim=1)
    chances *= chances >= chances.topk(routing.top_k).values[:, -1:]
    if routing.normalize:
        chances /= chances.sum(dim=1, keepdim=True)
    return torch.einsum("re,erw->rw", chances, torch.stack(outputs))


def build(name, routing, experts, **settings):
    backend = backends.make(name, **settings)
    layer = backend.experts(routing, experts, "silu")
    return lambda x: layer(backends.activations(backend, x)).cpu()


def quantized(weight, kind, is_shuffled=False):
    stored = quantize(kind, weight.__getitem__, *weight.shape)
    if is_shuffled:  # as with act-order
        groups = stored.groups[torch.randperm(len(stored.groups))]
        stored = StoredWeight(stored.type, stored.outputs, groups, stored.read)
    return stored.part(*map(range, weight.shape))


@pytest.mark.parametrize("name", backends.ALL)
@pytest.mark.parametrize(
    ("top_k", "normalize", "rows"), [(2, True, 70), (1, False, 3), (6, False, 1)]
)
def test_it_is_the_weighted_sum_of_the_chosen_experts(name, top_k, normalize, rows):
    routing, experts = random_layer(top_k, normalize)
    x = torch.randn(rows, WIDTH)
    torch.testing.assert_close(
        build(name, routing, experts)(x), expected_output(routing, experts, x), atol=1e-5, rtol=1e-4
    )


@pytest.mark.parametrize("name", backends.ALL)
def test_experts_and_their_matrices_may_each_be_quantised_in_their_own_way(name):
    routing, experts = random_layer(top_k=3)
    kinds = [("int8",) * 3, ("int8",) * 3, ("int4", "fp8", "int4"), ("int4",) * 3, ("int4",) * 3]
    for index, own in enumerate(kinds):
        matrices = zip(experts[index], own, strict=True)
        experts[index] = Expert(*(quantized(*each, is_shuffled=index > 2) for each in matrices))
    x = torch.randn(9, WIDTH)
    expected = expected_output(routing, experts, x)
    tolerance = 0.02 if name in backends.CPU else 1e-5  # there, 4-bit weights take 8-bit inputs
    assert (build(name, routing, experts)(x) - expected).norm() < tolerance * expected.norm()


@pytest.mark.usefixtures("emulated_gpu")
@pytest.mark.parametrize(
    ("name", "kind", "settings"),
    [
        *((name, kind, {}) for name in backends.CPU for kind in (None, "int4")),
        *((name, None, {"compute_dtype": torch.bfloat16}) for name in backends.INSTRUCTION_SETS),
        ("triton", None, {"deterministic": True}),
    ],
)
def test_a_row_has_the_same_bits_in_any_batch_and_on_any_threads(name, kind, settings):
    routing, experts = random_layer(top_k=3)
    if kind:
        experts = [Expert(*(quantized(weight, kind) for weight in each)) for each in experts]
    x = torch.randn(150, WIDTH)
    whole = build(name, routing, experts, threads=3, **settings)(x)
    layer = build(name, routing, experts, threads=1, **settings)
    assert torch.equal(layer(x[149:]), whole[149:]) and torch.equal(layer(x[5:12]), whole[5:12])


@pytest.mark.parametrize("name", backends.ALL)
def test_an_unused_expert_is_not_read_and_a_row_that_is_not_finite_spoils_only_itself(name):
    routing, experts = random_layer()
    x = torch.randn(5, WIDTH).abs()
    routing.router[COUNT - 1] = -1
    expected = expected_output(routing, experts, x)
    experts[COUNT - 1] = Expert(*(each * torch.nan for each in experts[0]))
    x[1, 3], x[2, 4] = torch.nan, torch.inf
    actual = build(name, routing, experts)(x)
    assert actual[1:3].isnan().all()
    torch.testing.assert_close(actual[[0, 3, 4]], expected[[0, 3, 4]], atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("name", backends.ALL)
def test_ties_go_to_the_lowest_ids(name):
    routing, experts = random_layer()
    x = torch.randn(2, WIDTH)
    tied = routing._replace(router=torch.zeros(COUNT, WIDTH))
    expected = expected_output(tied._replace(router=tied.router[:2]), experts[:2], x)
    torch.testing.assert_close(build(name, tied, experts)(x), expected, atol=1e-5, rtol=1e-4)
