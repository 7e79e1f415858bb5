"""Times each kind of product, and the experts, beside torch's own and beside their floors.

Our kernels are tuned and checked first, as in a worker. A floor is the longer of two times: reading
the weights once, and doing the arithmetic at the card's 16-bit rate.
"""

import gc
from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.gpu.bench import Bench
from benchmarks.gpu.random_models import BLOCK_SIZE
from octavo_kernels.interface.graphs import Workload
from octavo_kernels.interface.layers import Expert, Projection, Routing, Weight
from octavo_kernels.quantized import QuantizedRows, QuantizedWeight, WeightType
from octavo_kernels.triton.backend import TritonBackend

Layer = Callable[[Tensor], Tensor]

ROWS = [1, 16, 64, 256, 2048, 8192]
# A code's type and its group's size, or 0 for a whole row.
FORMATS = {
    "int4, groups of 128": (WeightType(4), 128),
    "int4, groups of 32": (WeightType(4), 32),
    "MXFP4": (WeightType(4, is_float4=True), 32),
    "int8 weights, groups of 32": (WeightType(8), 32),
    "W8A8 int8": (WeightType(8, quantizes_inputs=True), 0),
    "FP8": (WeightType(8, is_float8=True, quantizes_inputs=True), 0),
}
# All the experts, the experts chosen, the model's width, and an expert's width.
MIXTURES = {"Qwen3-30B-A3B": (128, 8, 2048, 768), "Mixtral": (8, 2, 4096, 14336)}
_TOY_MIXTURE = (4, 2, 32, 32)


class Table:
    """Prints microseconds for each number of rows."""

    def __init__(self, bench: Bench, title: str) -> None:
        self._bench = bench
        self.rows = ROWS[:1] if bench.is_toy else ROWS
        print(f"{title:44}" + "".join(f"{rows:>9}" for rows in self.rows))

    def add(self, name: str, seconds: Callable[[int], float]) -> None:
        cells = "".join(f"{1e6 * seconds(rows):9.0f}" for rows in self.rows)
        print(f"{name:44}{cells}", flush=True)

    def time(self, name: str, layers: Sequence[tuple[Layer, int]], copies: int = 1) -> None:
        """Each layer comes with its number of inputs. Together the layers overflow the L2 cache."""

        def seconds(rows: int) -> float:
            calls = [partial(each, torch.randn(rows, n, **self._bench.like)) for each, n in layers]
            return self._bench.replayed_seconds(lambda: [call() for call in calls][-1]) / copies

        self.add(name, seconds)

    def time_torch(
        self, name: str, make: Callable[[], Sequence[tuple[Layer, int]]], copies: int = 1
    ) -> None:
        try:
            self.time(name, make(), copies)
        except (RuntimeError, ValueError) as error:  # it has no kernel for this card or this type
            print(f"{name:44}not available: {str(error).splitlines()[0][:80]}")

    def add_floor(self, name: str, size: Callable[[int], float], weights_used: int) -> None:
        """`size` gives the bytes that some rows read, and each row multiplies `weights_used`."""
        bench = self._bench
        flop = 2 * weights_used
        self.add(name, lambda rows: max(size(rows) / bench.bandwidth, flop * rows / bench.flops))


def ready(
    bench: Bench, build: Callable[[TritonBackend], list], deterministic: bool = False
) -> list:
    """Returns what `build` makes on a new back end, after tuning and checking that back end."""
    gc.collect()  # frees the last back end's weights
    backend = bench.new_backend(deterministic=deterministic)
    layers = build(backend)
    workload = Workload([], 0, BLOCK_SIZE, 1 if bench.is_toy else ROWS[-1], 1, has_adapters=False)
    backend.tune(workload)
    backend.check(workload)
    return layers


def random_weight(bench: Bench, outputs: int, inputs: int, form: str | None = None) -> Weight:
    if not form:
        return torch.randn(outputs, inputs, **bench.like) / inputs**0.5
    kind, group = FORMATS[form]
    device = bench.like["device"]
    top = min(2**kind.bits, 120)  # which leaves out FP8's NaN
    codes = torch.randint(top, (outputs, inputs), dtype=torch.uint8, device=device)
    scales = (1 + torch.rand(outputs, inputs // min(group or inputs, inputs), device=device)) / 1e3
    rows = QuantizedRows(codes, scales.half())
    return QuantizedWeight(kind, (outputs, inputs), lambda part: rows.map(itemgetter(part)))


def torch_16_bits(bench: Bench, outputs: int, inputs: int) -> Layer:
    return partial(functional.linear, weight=random_weight(bench, outputs, inputs))


def torch_fp8(bench: Bench, outputs: int, inputs: int) -> Layer:
    """torch's inputs are only cast, whereas our kernel's get a scale for each row."""
    weight = random_weight(bench, outputs, inputs).to(torch.float8_e4m3fn).T
    ones = torch.ones(max(outputs, ROWS[-1]), device=weight.device)
    return lambda x: torch._scaled_mm(
        x.to(weight.dtype),
        weight,
        ones[: len(x), None],
        ones[None, :outputs],
        out_dtype=x.dtype,
        use_fast_accum=True,
    )


def torch_int4(bench: Bench, outputs: int, inputs: int) -> Layer:
    device = bench.like["device"]
    codes = torch.randint(256, (outputs, inputs // 2), dtype=torch.uint8, device=device)
    weight = torch._convert_weight_to_int4pack(codes, 8)
    scales = torch.rand(inputs // 128, outputs, 2, **bench.like) / 100
    return lambda x: torch._weight_int4pack_mm(x, weight, 128, scales)


def torch_experts(bench: Bench, count: int, top_k: int, width: int, inner: int) -> Layer:
    """Sorts the rows by expert, for torch's grouped product."""
    router = random_weight(bench, count, width)
    widen = random_weight(bench, count * 2 * inner, width).view(count, -1, width).mT
    narrow = random_weight(bench, count * width, inner).view(count, -1, inner).mT
    experts = torch.arange(count, device=router.device)

    def mix(x: Tensor) -> Tensor:
        logits, ids = (x @ router.T).topk(top_k)
        ordered, places = ids.flatten().sort()
        ends = torch.searchsorted(ordered, experts, right=True, out_int32=True)
        gate, up = torch._grouped_mm(x[places // top_k], widen, ends).chunk(2, dim=1)
        by_place = torch._grouped_mm(functional.silu(gate) * up, narrow, ends)[places.argsort()]
        return (by_place.view(len(x), top_k, -1) * logits.softmax(dim=1)[:, :, None]).sum(dim=1)

    return mix


def report_products(bench: Bench) -> None:
    shape = bench.shapes[0]
    width, inner = shape.hidden_size, shape.intermediate_size
    queries = shape.num_attention_heads * shape.head_dim
    sizes = [
        (queries + shape.kv_values, width),
        (width, queries),
        (2 * inner, width),
        (width, inner),
    ]
    table = Table(bench, f"The products of {shape.name}'s layer, µs")

    def ours(form: str | None, backend: TritonBackend) -> list[tuple[Layer, int]]:
        weights = [random_weight(bench, *size, form) for size in sizes]
        return [(backend.linear(Projection(each)), each.shape[1]) for each in weights]

    def theirs(make: Callable[[Bench, int, int], Layer]) -> list[tuple[Layer, int]]:
        return [(make(bench, *size), size[1]) for size in sizes]

    def floor(bits: int) -> None:
        size = shape.layer_weights * bits / 8
        table.add_floor(f"  the floor in {bits} bits", lambda _: size, shape.layer_weights)

    def both_modes(form: str | None) -> None:
        table.time(form or "16 bits", ready(bench, partial(ours, form)))
        table.time("  deterministic", ready(bench, partial(ours, form), deterministic=True))

    both_modes(None)
    table.time_torch("  cuBLAS", partial(theirs, torch_16_bits))
    floor(16)
    for bits, name, make in ((8, "FP8", torch_fp8), (4, "int4", torch_int4)):
        for form in (form for form, (kind, _) in FORMATS.items() if kind.bits == bits):
            both_modes(form)
        table.time_torch(f"  torch's {name}", partial(theirs, make))
        floor(bits)


def report_experts(bench: Bench, name: str, count: int, top_k: int, width: int, inner: int) -> None:
    table = Table(bench, f"The experts of {name}'s layer, µs")
    copies = 1 if bench.is_toy else 2

    def ours(form: str | None, backend: TritonBackend) -> list[tuple[Layer, int]]:
        sizes = (inner, width), (inner, width), (width, inner)
        layers = []
        for _ in range(copies):
            router = backend.linear(Projection(random_weight(bench, count, width)))
            experts = (
                Expert(*(Projection(random_weight(bench, *s, form)) for s in sizes))
                for _ in range(count)
            )
            mix = backend.experts(Routing(top_k, normalize=True), experts, "silu")
            layers.append((lambda x, mix=mix, router=router: mix(x, router(x)), width))
        return layers

    def theirs() -> list[tuple[Layer, int]]:
        return [(torch_experts(bench, count, top_k, width, inner), width) for _ in range(copies)]

    def floor(bits: int) -> None:
        weights = 3 * width * inner

        def size(rows: int) -> float:
            return weights * bits / 8 * count * (1 - (1 - top_k / count) ** rows)

        table.add_floor(f"  the floor in {bits} bits", size, top_k * weights)

    table.time("16 bits", ready(bench, partial(ours, None)), copies)
    table.time_torch("  torch's grouped product", theirs, copies)
    floor(16)
    for form in (next(iter(FORMATS)), "MXFP4"):
        table.time(form, ready(bench, partial(ours, form)), copies)
    floor(4)


def report(bench: Bench) -> None:
    report_products(bench)
    for name, sizes in ({"a toy": _TOY_MIXTURE} if bench.is_toy else MIXTURES).items():
        report_experts(bench, name, *sizes)
