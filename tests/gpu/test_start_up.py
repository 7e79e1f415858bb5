"""Dry runs of how a GPU worker starts: its limits, warm-up and memory profile."""

import pytest
import torch

from octavo_common.protos.worker_pb2 import Assignment
from octavo_worker.execution.rank import Rank
from octavo_worker.loading import capacity
from tests.support import adapters, dry_run, families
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
    assert {"copy_blocks", "edit_logits", "logprobs", "lora_shrink"} <= dict(dry.launches).keys()
    assert dry.variants == at_ready


def test_the_cache_gets_what_is_free_after_the_graphs_and_the_largest_step(monkeypatch, tiny_llama):
    dry = dry_run.DryRun(monkeypatch)
    ranks, seen = [], []
    prepare = Rank.prepare
    monkeypatch.setattr(
        Rank, "prepare", lambda rank, each: ranks.append(rank) or prepare(rank, each)
    )

    def memory(_device):
        largest = max((grid[0] for name, grid in dry.launches if name == "add_and_norm"), default=0)
        seen.append((largest, bool(ranks[0].runner.forward_graphs)))
        return 600_000, 1_000_000

    monkeypatch.setattr(torch.cuda, "mem_get_info", memory)
    scheduler = {"max_num_batched_tokens": 4000, "speculation": "off"}  # more than any graph holds
    worker = dry.worker(tiny_llama, scheduler, num_blocks=None, gpu_memory_utilization=0.75)
    assert seen == [(4000, True)]
    assert worker.ready.num_blocks == 350_000 // worker.rank.runner.cache.blocks[0].nbytes
