"""CUDA graphs. Without a GPU, a recording of the launches stands in for each."""

import gc
import weakref
from dataclasses import replace

import pytest
import torch

from benchmarks.gpu import random_models
from benchmarks.steps import Steps, joined
from octavo_common import wire
from octavo_kernels.triton.backend import TritonBackend
from octavo_worker.execution.graphs import bucket_sizes
from octavo_worker.startup.warm_up import warm_up_steps
from tests.support import backends, dry_run, in_process
from tests.support.in_process import params
from tests.support.servers import random_prompt

pytestmark = pytest.mark.usefixtures("emulated_gpu")

TRITON = backends.options("triton")
REQUESTS = [
    (random_prompt(3), params(3)),
    (random_prompt(15), params(5, temperature=1, seed=1, presence_penalty=2)),
    ([7, 7, 8], params(6, repetition_penalty=0.2, frequency_penalty=0.5, logit_bias={7: 5})),
]


def test_buckets_cover_every_size_and_pad_by_an_eighth_at_most():
    assert [bucket_sizes(n)[-1] for n in (1, 3, 8, 9, 257, 10**6)] == [1, 4, 8, 16, 288, 2048]
    sizes = torch.tensor(bucket_sizes(2048))
    assert (sizes.diff() <= (sizes[:-1] // 8).clamp(min=8)).all()


def test_without_graphs_a_plain_decode_gives_the_references_tokens(tiny_llama):
    requests = [(random_prompt(3), params(3))]
    ((tokens, logprobs),) = in_process.Worker(tiny_llama, enforce_eager=True, **TRITON).run(
        requests
    )
    (right,) = in_process.Worker(tiny_llama, backend="reference").run(requests)
    assert (tokens, logprobs) == (right[0], pytest.approx(right[1], abs=1e-4))


def test_graphs_replay_over_fixed_buffers_and_their_padding_writes_nowhere(tiny_llama):
    worker = in_process.Worker(tiny_llama, **TRITON)
    runner = worker.rank.runner
    before = runner.forward_graphs.replayed.copy()
    blocks = runner.cache.blocks.fill_(torch.nan)
    expected = in_process.Worker(tiny_llama, backend="reference").run(REQUESTS, steps_in_flight=1)
    for (tokens, logprobs), right in zip(worker.run(REQUESTS), expected, strict=True):
        assert (tokens, logprobs) == (right[0], pytest.approx(right[1], abs=1e-4))
    assert runner.forward_graphs.replayed - before == {24: 1, 4: 2, 2: 2, 1: 1}
    padding = runner.forward_graphs.hidden[21:24]  # of the first step
    assert padding.isfinite().all() and (padding == padding[0]).all()
    tokens_written = sum(len(prompt) + each.max_tokens - 1 for prompt, each in REQUESTS)
    assert blocks.isfinite().sum() == tokens_written * blocks[0].numel() // 16


def test_mixed_steps_sample_from_a_graph_whose_tokens_outlast_its_next_replay(tiny_llama):
    """A draft model replays one graph several times before its tokens are read."""
    requests = [
        ([9], params(7, logprobs=False)),
        (random_prompt(30), params(4, logprobs=False, temperature=1, seed=1, top_p=0.8)),
    ]
    scheduler = {"draft_model": str(tiny_llama), "num_speculative_tokens": 2}
    worker = in_process.Worker(tiny_llama, scheduler=scheduler, **TRITON)
    runner = worker.rank.runner
    steps, graphs = runner.num_steps, runner.sampling_graphs.replayed.total()
    reference = in_process.Worker(tiny_llama, scheduler=scheduler, backend="reference")
    assert worker.run(requests, budget=20) == reference.run(requests, budget=20)
    assert worker.counts["accepted_tokens"] == reference.counts["accepted_tokens"] > 2
    assert runner.sampling_graphs.replayed.total() - graphs == runner.num_steps - steps


def test_penalties_bans_and_logprobs_stay_in_the_graph_even_under_a_draft(tiny_llama):
    edits = {"frequency_penalty": 1, "repetition_penalty": 1.5, "logit_bias": {7: 6, 8: 5.5}}
    requests = [([9], params(7, **edits)), ([5, 6], params(3, logprobs=False))]
    requests += [
        ([4], replace(params(4, logit_bias={2: 99}), min_tokens=2, stop_ids=frozenset([2])))
    ]
    scheduler = {"draft_model": str(tiny_llama), "num_speculative_tokens": 2}
    worker = in_process.Worker(tiny_llama, scheduler=scheduler, **TRITON)
    runner = worker.rank.runner
    steps, graphs = runner.num_steps, runner.sampling_graphs.replayed.total()
    expected = in_process.Worker(tiny_llama, backend="reference").run(requests)  # with no draft
    for (tokens, logprobs), right in zip(worker.run(requests), expected, strict=True):
        assert (tokens, logprobs) == (right[0], pytest.approx(right[1], abs=1e-4))
    assert expected[2][0].index(2) == 2 and worker.counts["accepted_tokens"] > 1
    assert runner.sampling_graphs.replayed.total() - graphs == runner.num_steps - steps


def test_graphs_outlive_a_resize_of_the_cache(tiny_llama):
    worker = in_process.Worker(tiny_llama, **TRITON)
    runner = worker.rank.runner
    old = runner.cache.blocks.fill_(torch.nan)
    runner.resize(100, 0)
    steps, graphs = runner.num_steps, runner.forward_graphs.replayed.total()
    expected = in_process.Worker(tiny_llama, backend="reference").run(REQUESTS[:1])
    assert worker.run(REQUESTS[:1])[0][0] == expected[0][0]
    assert old.isnan().all()
    assert runner.forward_graphs.replayed.total() - graphs == runner.num_steps - steps


@pytest.mark.parametrize(
    ("parts", "bucket"),
    [
        ([(64, 1, 1024)], 64),
        ([(63, 1, 1024), (1, 500, 4000)], 576),
        ([(1, 1, 32768), (1, 20, 20)], 24),
        ([(60, 4, 1024), (3, 6, 9000)], 288),  # drafts
    ],
)
def test_a_step_of_8b_shapes_launches_no_triton_kernel_outside_its_graphs(
    monkeypatch, parts, bucket
):
    dry = dry_run.DryRun(monkeypatch)
    backend = TritonBackend(dry_run.DEVICE, torch.bfloat16, torch.bfloat16, deterministic=False)
    shape = random_models.LLAMA_8B._replace(num_hidden_layers=1)  # the others are the same
    runner = random_models.runner(backend, shape, max_len=32768, num_blocks=8192, max_num_seqs=64)
    step = joined(
        [Steps(count, context, 16).chunks(count, n, 0.8, 0.9) for count, n, context in parts]
    )
    step.masked_samples = bytes(8)
    step.masks = b"\xff" * 4 * wire.mask_words(shape.vocab_size)
    dry.launches.clear()
    runner.start(step)
    assert dry.launches == []
    assert runner.forward_graphs.replayed == {bucket: 1}
    assert runner.sampling_graphs.replayed.total() == 1


def test_releasing_a_rank_frees_its_graphs_and_cache_without_the_garbage_collector(tiny_llama):
    rank = in_process.Worker(tiny_llama, **TRITON).rank
    runner = rank.runner
    held = [*map(weakref.ref, (runner.forward_graphs, runner.sampling_graphs, runner.cache))]
    del runner
    gc.disable()
    try:
        rank.release()
        assert [each() for each in held] == [None] * 3
    finally:
        gc.enable()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_starting_a_step_never_waits_for_the_gpu(tiny_llama):
    worker = in_process.Worker(tiny_llama, **TRITON)
    steps = [Steps(8, 16, 16).prefill(8), *warm_up_steps(worker.rank.assignment, 1024, 1)]
    torch.cuda.set_sync_debug_mode("error")
    try:
        started = [worker.rank.start(step) for step in steps]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert [len(wire.ints(each.result().token_ids)) for each in started] == [8, 8, 8, 1, 1, 0]
