"""The mixture-of-experts operation, on each back end."""

from typing import NamedTuple

import pytest
import torch
from torch.nn import functional

from octavo_kernels.interface.layers import Expert, Projection, Routing
from octavo_kernels.quantized import QuantizedRows, QuantizedWeight, WeightType
from octavo_worker.loading.formats.stored_weight import StoredWeight
from octavo_worker.loading.quantize import quantize
from tests.support import backends

WIDTH, INNER, COUNT = 96, 72, 6

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # from Triton's interpreter


class Router(NamedTuple):
    router: torch.Tensor
    top_k: int
    normalize: bool


def random_layer(top_k=2, normalize=True):
    torch.manual_seed(0)
    shapes = (INNER, WIDTH), (INNER, WIDTH), (WIDTH, INNER)
    experts = [Expert(*(torch.randn(shape) / 8 for shape in shapes)) for _ in range(COUNT)]
    return Router(torch.randn(COUNT, WIDTH) / 8, top_k, normalize), experts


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
    return routed(backend, routing, experts)[0]


def routed(backend, routing, experts):
    """The layer behind its router, and the layer alone."""
    router = backend.linear(Projection(routing.router))
    projections = [Expert(*map(Projection, each)) for each in experts]
    layer = backend.experts(Routing(*routing[1:]), projections, "silu")

    def run(x):
        x = backends.activations(backend, x)
        return layer(x, router(x)).cpu()

    return run, layer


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


@pytest.mark.parametrize("name", backends.ALL)
@pytest.mark.parametrize("is_mxfp4", [False, True])
def test_biases_scales_and_the_clamped_activation(name, is_mxfp4):
    torch.manual_seed(0)
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])

    def projection(outputs, inputs):
        codes = torch.randint(16, (outputs, inputs), dtype=torch.uint8)
        scales = 2.0 ** torch.randint(-4, 0, (outputs, inputs // 32))
        exact = values[codes.int() % 8] * (1 - codes // 8 * 2.0) * scales.repeat_interleave(32, 1)
        rows = QuantizedRows(codes, scales.bfloat16())
        kind = WeightType(4, is_float4=True)
        packed = QuantizedWeight(kind, codes.shape, lambda part: rows.map(lambda f: f[part]))
        bias = torch.randn(outputs)
        return Projection(packed if is_mxfp4 else exact, bias), lambda x: x @ exact.T + bias

    pairs = [[projection(*shape) for shape in [(64, 96)] * 2 + [(96, 64)]] for _ in range(3)]
    x, logits, scales = torch.randn(7, 96), torch.randn(7, 3), torch.rand(3)
    weights = logits.where(logits > logits.amin(1, keepdim=True), -torch.inf).softmax(1) * scales
    expected = 0
    for index, ((_, gate), (_, up), (_, down)) in enumerate(pairs):
        clamped = gate(x).clamp(max=7)
        hidden = clamped * (1.702 * clamped).sigmoid() * (up(x).clamp(-7, 7) + 1)
        expected += weights[:, index, None] * down(hidden)
    backend = backends.make(name)
    experts = [Expert(*(layer for layer, _ in each)) for each in pairs]
    layer = backend.experts(Routing(2, True, scales), experts, "clamped_silu")
    actual = layer(*(backends.activations(backend, each) for each in (x, logits))).cpu()
    tolerance = 0.02 if is_mxfp4 and name in backends.CPU else 1e-5
    assert (actual - expected).norm() < tolerance * expected.norm()
