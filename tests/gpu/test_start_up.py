"""Dry runs of how a GPU worker starts: its limits, warm-up and memory profile."""

import hashlib
from collections import Counter

import psutil
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.steps import Steps
from octavo_common import weights
from octavo_common.protos.worker_pb2 import Assignment
from octavo_worker.loading import quantize
from octavo_worker.startup import capacity
from octavo_worker.startup import weights as loading
from tests.support import adapters, checkpoints, dry_run, families
from tests.support.in_process import params
from tests.support.servers import random_prompt


@pytest.mark.parametrize(
    ("gib", "asked", "expected"),
    [
        (0, (0, 0), (256, 256)),
        (24, (0, 0), (256, 2048)),
        (79, (0, 0), (1024, 8192)),
        (79, (7, 0), (7, 8192)),
        (79, (0, 99), (1024, 99)),
    ],
)
def test_default_limits_follow_the_cards_memory(gib, asked, expected):
    assignment = Assignment(max_num_seqs=asked[0], max_num_batched_tokens=asked[1], block_size=16)
    filled = capacity.with_defaults(assignment, gib << 30)
    assert (filled.max_num_seqs, filled.max_num_batched_tokens, filled.block_size) == (
        *expected,
        16,
    )


@pytest.mark.parametrize(
    ("family", "quantization", "budget", "options"),
    [
        ("llama", None, 40, {}),
        ("llama", None, 6, {"enforce_eager": True}),  # fewer tokens than sequence slots
        ("mixtral", "int4", 100, {"enforce_eager": True}),
        ("ministral", "fp8", 100, {"enforce_eager": True, "deterministic": True}),
    ],
)
def test_no_kernel_compiles_after_the_warm_up(
    monkeypatch, tmp_path, family, quantization, budget, options
):
    folder = families.write(tmp_path / "base", family, hidden_size=384, intermediate_size=128)
    lora = adapters.write(tmp_path / "lora", folder)
    dry = dry_run.DryRun(monkeypatch)
    scheduler = {"max_num_batched_tokens": budget, "preemption_mode": "swap"}
    scheduler |= {"draft_model": str(folder), "num_speculative_tokens": 3}
    worker = dry.worker(folder, scheduler, quantization, **options)
    at_ready = dry.variants.copy()
    dry.launches.clear()
    requests = [
        (random_prompt(90), params(9, n=3, temperature=1, top_k=3)),
        (random_prompt(17, 1), params(9, logprobs=False, presence_penalty=1)),
        (random_prompt(5, 2), params(9, logprobs=False, adapter=worker.adapter(lora))),
        *(([seed], params(3, logprobs=False)) for seed in range(5)),
    ]
    worker.run(requests, budget=budget)
    worker.run(requests[-1:], budget=budget)
    launched = dict(dry.launches).keys()
    assert {"copy_blocks", "lora_shrink"} <= launched
    # With graphs, penalties and logprobs launch nothing of their own.
    assert len({"edit_logits", "logprobs"} & launched) == (2 if options else 0)
    assert dry.variants == at_ready


def test_the_cache_gets_what_is_free_after_the_graphs_and_the_largest_step(monkeypatch, tiny_llama):
    dry = dry_run.DryRun(monkeypatch)
    seen = []

    def memory(_device):
        largest = max((grid[0] for name, grid in dry.launches if name == "add_and_norm"), default=0)
        seen.append((largest, dry.captures))
        return 600_000, 1_000_000

    monkeypatch.setattr(torch.cuda, "mem_get_info", memory)
    scheduler = {"max_num_batched_tokens": 4000, "speculation": "off"}  # more than any graph holds
    worker = dry.worker(tiny_llama, scheduler, num_blocks=None, gpu_memory_utilization=0.75)
    assert seen == [(4000, dry.captures)] and dry.captures
    assert worker.ready.num_blocks == 350_000 // worker.rank.runner.cache.blocks[0].nbytes


def test_a_start_that_profiles_its_memory_captures_each_graph_once(monkeypatch, tiny_llama):
    dry = dry_run.DryRun(monkeypatch)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (600_000, 1_000_000))
    runner = dry.worker(tiny_llama, num_blocks=None).rank.runner
    graphs = runner.forward_graphs, runner.sampling_graphs
    assert dry.captures == sum(len(each._replays) for each in graphs) > 20
    assert len(runner.cache.blocks) > 1


@pytest.mark.parametrize("quantization", [None, "int4"])
def test_a_start_reads_each_weight_once_and_quantises_on_the_device(
    monkeypatch, tmp_path, quantization
):
    sizes = {"hidden_size": 1536, "intermediate_size": 2048, "num_hidden_layers": 3}
    folder = checkpoints.write_llama(tmp_path, max_shard_size="30MB", **sizes)
    files = sorted(folder.glob("*.safetensors"))
    dry = dry_run.DryRun(monkeypatch)
    read, devices = [], set()
    load, round_groups = loading.load, quantize._int4

    def counted(*arguments):
        before = psutil.Process().io_counters().read_chars
        loaded = load(*arguments)
        read.append(psutil.Process().io_counters().read_chars - before)
        return loaded

    monkeypatch.setattr(loading, "load", counted)
    monkeypatch.setattr(quantize, "_int4", lambda x: devices.add(x.device) or round_groups(x))
    for _ in range(2):  # the first also reads the modules that it imports
        ready = dry.worker(folder, quantization=quantization, enforce_eager=True).ready
    hashes = [hashlib.sha256(file.read_bytes()).hexdigest() for file in files]
    assert len(files) > 2 and ready.weights_digest == weights.digest(hashes)
    assert 1 <= read[1] / sum(file.stat().st_size for file in files) < 1.01
    assert devices == ({dry_run.DEVICE} if quantization else set())


@pytest.mark.parametrize("tokens", [1, 8, 200])
@pytest.mark.parametrize(
    ("quantization", "deterministic", "most"),
    [(None, False, 8), (None, True, 8), ("int4", True, 8), ("int8", False, 8), ("fp8", False, 12)],
)
def test_a_dense_layers_decode_takes_8_launches_and_4_more_for_8_bit_inputs(
    monkeypatch, tmp_path, tokens, quantization, deterministic, most
):
    """torch's operators count too. A layer is the difference between a model of two and of one."""
    dry = dry_run.DryRun(monkeypatch)
    counts = []
    for layers in (1, 2):
        sizes = {"hidden_size": 1536, "intermediate_size": 128, "num_hidden_layers": layers}
        folder = checkpoints.write_llama(tmp_path / str(layers), **sizes)
        options = {"enforce_eager": True, "deterministic": deterministic, "num_blocks": 1024}
        runner = dry.worker(folder, quantization=quantization, **options).rank.runner
        dry.launches.clear()
        with _Operators() as operators:
            runner.start(Steps(tokens, 80, 16).decode(tokens))
        counts.append(Counter(name for name, _ in dry.launches) + operators.counts)
    assert (counts[1] - counts[0]).total() == most, counts[1] - counts[0]


class _Operators(TorchDispatchMode):
    """Counts those of torch's operators that would launch a kernel."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operator, _types, arguments=(), settings=None):
        name = operator.overloadpacket.__name__
        self.counts[name] += not (operator.is_view or "empty" in name)
        return operator(*arguments, **settings or {})
