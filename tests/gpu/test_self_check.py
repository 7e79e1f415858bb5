"""A worker whose kernels or graphs are wrong must stop before it reports ready."""

import importlib
import importlib.util
import re
from pathlib import Path

import pytest
import torch
import triton
from structlog.testing import capture_logs
from triton.runtime import interpreter

from octavo_common.errors import FatalError
from octavo_kernels.interface.graphs import Workload
from octavo_kernels.interface.layers import Projection
from octavo_kernels.triton.backend import TritonBackend
from octavo_kernels.triton.checks.comparison import Comparison
from octavo_kernels.triton.checks.layers import NUM_ROWS
from octavo_kernels.triton.products import Product
from octavo_worker.startup import self_check
from tests.support import backends, checkpoints, emulation, families, in_process

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::RuntimeWarning")]

# Each kernel's module, and a slip in its source.
FAULTS = [
    ("add_and_norm", "layers", "tl.sum(x * x) / WIDTH", "tl.sum(x * x) / TILE"),
    ("pointwise", "layers", "row * STRIDES[2] + column", "column"),
    ("multiply", "product", "k < num_inputs - start", "k < 63 - start"),
    ("multiply", "product", "row // places_per_input", "row * 0"),
    ("lookup", "unpacking", "tl.load(ids + token + ", "tl.load(ids + "),
    ("quantize_inputs", "inputs", "tl.arange(0, 1), scale)", "tl.arange(0, 1), scale * 1.1)"),
    ("quantize_inputs", "inputs", "(1.5 * 2**20)", "(1.5 * 2**21)"),
    ("quantize_inputs", "inputs", "greatest, tl.abs(values),", "greatest, values,"),
    ("reorder_inputs", "inputs", "source >= 0", "source > 0"),
    ("route", "experts", "if NORMALIZE else", "if not NORMALIZE else"),
    ("list_by_id", "experts", "before = count + ", "before = "),
    ("add_experts", "experts", "acc += own", "acc = own"),
    ("lora_shrink", "lora", "x + row * INPUTS + k, k < INPUTS", "x + row * INPUTS + k, k < 64"),
    ("lora_expand", "lora", "acc * scale", "acc"),
    ("rope_and_write", "kv_write", "high * cos + low * sin", "high * cos - low * sin"),
    ("paged_attention", "attention", "(distance >= 0)", "(distance >= -1)"),
    ("paged_attention", "attention", "exists = index < num_partials", "exists = index < 1"),
    ("copy_blocks", "kv_write", "offsets < PIECE", "offsets < PIECE - 1"),
    ("edit_logits", "logit_edits", "packed >> 1", "packed"),
    ("mask_logits", "logit_edits", "ids % 32", "ids % 16"),
    ("sample", "sampling", "if top_p < 1:", "if top_p < 0:"),
    ("logprobs", "sampling", "value - row_max - log_sum", "value - row_max"),
]


@pytest.fixture(scope="module")
def worker(tmp_path_factory):
    """It launches every kernel: it has a dense layer and experts, and FP8 with padded inputs."""
    folder = families.write(tmp_path_factory.mktemp("model"), "qwen3_moe", num_attention_heads=2)
    return in_process.Worker(folder, quantization="fp8", **backends.options("triton"))


def planted(folder, module, old, new):
    """A copy of the kernels' module, with the slip in it."""
    source = Path(module.__file__).read_text()
    assert source.count(old) == 1
    file = folder / "planted.py"
    file.write_text(source.replace(old, new))
    spec = importlib.util.spec_from_file_location("planted", file)
    copy = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(copy)
    return copy


@pytest.mark.parametrize(("kernel", "module", "old", "new"), FAULTS, ids=[f[0] for f in FAULTS])
def test_a_planted_fault_stops_the_worker_and_is_named(
    worker, monkeypatch, tmp_path, kernel, module, old, new
):
    module = importlib.import_module(f"octavo_kernels.triton.kernels.{module}")
    monkeypatch.setattr(module, kernel, getattr(planted(tmp_path, module, old, new), kernel))
    with pytest.raises(FatalError, match=f"^the kernel {kernel} differs from the reference"):
        worker.rank.prepare(worker.assignment)


@pytest.mark.parametrize(
    ("family", "module", "named", "slips"),
    [
        ("olmo2", "layers", "norm_section", {"norm_section": ("/ size + ", "/ TILE / 2 + ")}),
        (
            "qwen3_5",
            "recurrence",
            "recur",
            {
                "convolve": ("tap + 1 - S.num_taps", "tap - S.num_taps"),
                "recur": ("if position > 0:", "if position < 0:"),
                "finish": ("* gate * tl.sigmoid(gate)", "* gate"),
            },
        ),
    ],
)
def test_a_fault_in_a_kernel_of_one_family_is_named_too(
    tmp_path, monkeypatch, family, module, named, slips
):
    folder = families.write(tmp_path / "model", family)
    worker = in_process.Worker(folder, checked=True, **backends.options("triton"))
    module = importlib.import_module(f"octavo_kernels.triton.kernels.{module}")
    for kernel, slip in slips.items():
        (own := tmp_path / kernel).mkdir()
        with monkeypatch.context() as patch:
            patch.setattr(module, kernel, getattr(planted(own, module, *slip), kernel))
            with pytest.raises(FatalError, match=f"^the kernel {named} differs from the reference"):
                worker.rank.prepare(worker.assignment)


def test_sound_kernels_pass_and_each_has_a_planted_fault(worker, monkeypatch):
    launched = set()
    for kind in (triton.JITFunction, interpreter.InterpretedFunction):

        def run(kernel, *arguments, launch=kind.run, **settings):
            launched.add(kernel.fn.__name__)
            return launch(kernel, *arguments, **settings)

        monkeypatch.setattr(kind, "run", run)
    assert worker.rank.prepare(worker.assignment).num_blocks == 64
    assert launched == {fault[0] for fault in FAULTS}


@pytest.mark.parametrize("dtype", backends.TRITON_HALVES)
def test_a_large_column_whose_value_is_near_0_in_one_row_is_no_false_alarm(dtype):
    """Real matrices have rows far larger than the rest, whose rounding errors are as large."""
    backend = backends.make("triton", dtype=dtype)
    x = Comparison(backend, dtype).random(NUM_ROWS, 256)[0].float().cpu()  # as the check's own
    gate, up = torch.randn(2, 512, 256, generator=torch.manual_seed(0)) / 16
    up[:2] = 30 * (up[:2] - (up[:2] @ x)[:, None] * x / x.dot(x))
    gate[:2] = 30 * gate[:2] * (gate[:2] @ x).sign()[:, None]
    backend.linear(Projection(up), "silu", Projection(gate))
    with capture_logs() as logs:
        backend.check(Workload([], 0, 16, max_tokens=32, max_samples=1, has_adapters=False))
    assert logs[-1]["event"] == "kernels checked"


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    sizes = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    return checkpoints.write_llama(tmp_path_factory.mktemp("small"), **sizes, **heads)


@pytest.mark.usefixtures("emulated_gpu")
def test_a_last_bit_that_follows_the_batch_stops_a_deterministic_worker(small, monkeypatch):
    multiply = Product.__call__

    def by_batch(product, inputs, *arguments, **settings):
        y = multiply(product, inputs, *arguments, **settings)
        return y if len(y) == 1 else y.nextafter(2 * y)

    monkeypatch.setattr(Product, "__call__", by_batch)
    with pytest.raises(FatalError, match="multiply gives a row other bits in a batch than alone"):
        in_process.Worker(small, checked=True, deterministic=True, **backends.options("triton"))


@pytest.mark.parametrize(
    ("stale", "message"),
    [
        ("TritonLinear", r"the kernel .* \(300 x 32.*, from a graph\)"),
        ("_forward_into", "the graph of the forward pass of 1 tokens differs"),
        ("SamplingGraphs.*'top_logprobs'", "the graph of the sampling of 1 rows differs"),
        ("SamplingGraphs(?!.*'top_logprobs')", "the graph of the sampling of 1 rows differs"),
    ],
)
def test_a_graph_that_replays_nothing_stops_the_worker(small, monkeypatch, stale, message):
    capture = TritonBackend.capture if torch.cuda.is_available() else emulation.capture

    def with_fault(backend, run):
        replay = capture(backend, run)
        inputs = [list(each) for each in getattr(run, "args", ()) if isinstance(each, dict)]
        if not re.search(stale, f"{getattr(run, 'func', None)} {inputs}", re.DOTALL):
            return replay
        result = replay()
        for each in result.values() if isinstance(result, dict) else [result]:
            each.zero_()
        return lambda: result

    monkeypatch.setattr(TritonBackend, "capture", with_fault)
    limits = {"speculation": "off", "max_num_batched_tokens": 32}
    with pytest.raises(FatalError, match=message):
        in_process.Worker(small, checked=True, scheduler=limits, **backends.options("triton"))


@pytest.mark.usefixtures("emulated_gpu")
def test_a_prompts_own_graph_is_checked_too(small, monkeypatch):
    monkeypatch.setattr(self_check, "_checked_sizes", lambda *_: [1, 24])
    limits = {"speculation": "off", "max_num_batched_tokens": 24}
    options = backends.options("triton") | {"dtype": "float16", "kv_cache_dtype": "float16"}
    worker = in_process.Worker(small, checked=True, scheduler=limits, deterministic=True, **options)
    runner = worker.rank.runner
    graphs = runner.forward_graphs
    staged = graphs.staging.upload(graphs.stand_in(24, 24, with_adapters=False))
    graphs._replays[graphs._key(staged)] = lambda: {"hidden": graphs.hidden.zero_()}
    with pytest.raises(FatalError, match="the graph of the forward pass of 24 tokens differs"):
        self_check.check_graphs(runner, worker.rank.backend, worker.assignment)
