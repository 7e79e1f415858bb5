"""What a worker does around its kernels."""

from array import array

import numpy as np
import pytest
import safetensors.torch
import torch

from octavo_common import wire
from octavo_common.cache_specs import FullAttention, SlidingWindow
from octavo_common.integers import cdiv
from octavo_common.protos.worker_pb2 import Step
from octavo_kernels.interface.cache import NO_SLOT
from octavo_worker.execution.batching import batch_arrays
from octavo_worker.execution.block_tables import BlockTables
from octavo_worker.startup.warm_up import warm_up_steps
from tests.support import backends, checkpoints, in_process
from tests.support.attention import cache_shape
from tests.support.in_process import params
from tests.support.servers import random_prompt

TRITON = backends.options("triton")
REQUESTS = [
    (random_prompt(3), params(3)),
    (random_prompt(15), params(5, temperature=1, seed=1, presence_penalty=2)),
    ([7, 7, 8], params(6, repetition_penalty=0.2, frequency_penalty=0.5, logit_bias={7: 5})),
]


@pytest.mark.parametrize("windows", [(0,), (0, 20, 20)])
@pytest.mark.parametrize("block_size", [1, 5, 16])
def test_a_batch_addresses_each_token_through_its_sequences_table(block_size, windows):
    spans = [(0, 1), (15, 16), (3, 17), (4, 5), (47, 80)]
    shape = (len(spans), 80, len(windows))
    tables = np.random.default_rng(0).integers(1000, size=shape, dtype=np.int32)
    step = Step(sequence_ids=np.arange(len(spans), dtype=np.int32).tobytes())
    for index, (start, end) in enumerate(spans):
        first = start // block_size
        settings = {"adapter_slot": index % 3, "position_offset": 40 * (index > 2)}
        step.new_tables.add(sequence_id=index, blocks=tables[index, :first].tobytes(), **settings)
        step.written_blocks += tables[index, first : cdiv(end, block_size)].tobytes()
        step.query_lens += np.int32(end - start).tobytes()
        step.context_lens += np.int32(end).tobytes()
    specs = tuple(SlidingWindow(window) if window else FullAttention() for window in windows)
    cache = backends.make("reference").kv_cache(cache_shape(1, 1, 1, 8, specs), 1, block_size)
    chunks = BlockTables(block_size, len(windows)).update(step)
    batch = {n: list(a) for n, a in batch_arrays(cache, array("i"), chunks, padding=1).items()}

    tokens = [(index, position) for index, span in enumerate(spans) for position in range(*span)]
    assert batch["positions"] == [position for _, position in tokens] + [0]
    assert batch["rope_rows"] == [position + 40 * (index > 2) for index, position in tokens] + [0]
    assert batch["adapter_slots"] == [index % 3 for index, _ in tokens] + [0]
    assert batch["query_starts"] == [0, 1, 2, 16, 17, 50]
    slots = np.reshape(batch["slot_mapping"], (len(windows), -1))
    starts = np.reshape(batch["table_starts"], (len(windows), -1))
    for group, spec in enumerate(specs):
        expected = [
            tables[i, p // block_size, group] * block_size + p % block_size for i, p in tokens
        ]
        assert slots[group].tolist() == [*expected, NO_SLOT]
        for index, (start, end) in enumerate(spans):
            read = np.arange(spec.first_block(start, block_size), cdiv(end, block_size))
            found = np.take(batch["block_tables"], starts[group, index] + read)
            assert found.tolist() == tables[index, read, group].tolist()


@pytest.mark.parametrize("steps_in_flight", [1, 2])
@pytest.mark.parametrize("compute_dtype", ["float32", "bfloat16"])
def test_refilled_buffers_give_each_request_its_bits_alone(
    tmp_path, compute_dtype, steps_in_flight
):
    folder = checkpoints.write_llama(tmp_path, dtype=torch.bfloat16)
    worker = in_process.Worker(folder, compute_dtype=compute_dtype)
    requests = [
        (random_prompt(3), params(8, logprobs=True)),
        (random_prompt(20), params(12, logprobs=False, frequency_penalty=1)),
        ([7], params(70, logprobs=False)),
        (random_prompt(15), params(60, logprobs=False, temperature=1.5, seed=1, top_k=5)),
        (random_prompt(33), params(50, logprobs=False, temperature=2, seed=2, top_p=0.7)),
        (random_prompt(16), params(40, logprobs=False, temperature=0.9, seed=3, min_p=0.2)),
        ([40], params(5, logit_bias={7: 5})),
        ([41], params(9, logprobs=False, temperature=1, seed=4, repetition_penalty=2)),
    ]
    alone = [worker.run([each])[0] for each in requests]
    assert worker.run(requests, steps_in_flight=steps_in_flight) == alone


@pytest.mark.usefixtures("emulated_gpu")
@pytest.mark.slow
def test_deterministic_triton_gives_the_same_bits_alone_and_in_a_batch(tiny_llama):
    """The context is long enough to be split, at places that would follow the batch."""
    scheduler = {"speculation": "off", "enable_prefix_caching": False}
    worker = in_process.Worker(tiny_llama, scheduler=scheduler, deterministic=True, **TRITON)
    request = (random_prompt(140), params(3))
    assert worker.run([request])[0] == worker.run([([5], params(6)), request], budget=45)[1]


def test_a_pending_token_counts_towards_penalties_as_a_known_one_does(tiny_llama):
    worker = in_process.Worker(tiny_llama)
    assert worker.run(REQUESTS, steps_in_flight=2) == worker.run(REQUESTS, steps_in_flight=1)


def test_penalties_follow_a_sequence_through_preemption_and_leave_nothing_behind(tiny_llama):
    roomy, cramped = (in_process.Worker(tiny_llama, num_blocks=n) for n in (64, 5))
    requests = [
        (random_prompt(9, seed), params(50, frequency_penalty=1, logit_bias={seed: 2}))
        for seed in range(3)
    ]
    assert cramped.run(requests) == roomy.run(requests)
    assert cramped.counts["preemptions"]
    assert not cramped.rank.runner.block_tables and not cramped.rank.runner.logit_editor.has_edits()


@pytest.mark.parametrize("name", backends.ALL)
def test_a_value_that_overflows_the_cache_fails_no_other_request_with_its_prefix(tmp_path, name):
    file, poison = checkpoints.write_llama(tmp_path) / "model.safetensors", 299
    weights = safetensors.torch.load_file(file)
    weights["model.embed_tokens.weight"][:, 0] = torch.arange(300) == poison
    weights["model.layers.0.self_attn.v_proj.weight"][:, 0] = 1e6
    safetensors.torch.save_file(weights, file)
    worker = in_process.Worker(tmp_path, kv_cache_dtype="float16", **backends.options(name))
    prefix = random_prompt(16, vocab_size=poison)
    innocent = ([*prefix, 5], params(2))
    # With one sequence slot, the second starts after the first has failed, from its cached block.
    failed, after = worker.run([([*prefix, poison, 5], params(2)), innocent], max_num_seqs=1)
    assert failed == ([wire.NO_TOKEN], []) and worker.cached_tokens == [0, 16]
    assert after[0] == worker.run([innocent])[0][0]


def test_the_profiling_steps_are_full_and_run_in_one_block(tiny_llama):
    worker = in_process.Worker(tiny_llama, num_blocks=1)
    steps = warm_up_steps(worker.rank.assignment, max_len=200, num_groups=1)
    assert [len(wire.ints(step.token_ids)) for step in steps] == [256, 8, 200, 1, 0]
    results = [worker.rank.start(step).result() for step in steps]
    assert [len(wire.ints(result.token_ids)) for result in results] == [8, 8, 1, 1, 0]
    assert not worker.rank.runner.block_tables and not worker.rank.runner.logit_editor.has_edits()
