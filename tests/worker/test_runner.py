"""What a worker does around its kernels."""

import numpy as np
import pytest
import safetensors.torch
import torch

from octavo_common import wire
from octavo_common.protos.worker_pb2 import Step
from octavo_worker.execution.batching import batch_arrays
from octavo_worker.execution.block_tables import BlockTables
from octavo_worker.execution.decode_fast_path import DecodeInputs
from octavo_worker.execution.profiling import warm_up_steps
from tests.support import backends, checkpoints, in_process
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
def test_a_few_decodes_get_the_arrays_that_any_step_would(block_size, windows):
    lengths = np.int32([1, 16, 17, 5, 80])
    ones = np.ones_like(lengths).tobytes()
    samples = np.zeros(len(lengths), wire.SAMPLE).tobytes()
    step = Step(token_ids=ones, query_lens=ones, context_lens=lengths.tobytes(), samples=samples)
    step.sequence_ids = np.arange(len(lengths), dtype=np.int32).tobytes()
    step.written_blocks = np.int32(random_prompt(len(lengths) * len(windows))).tobytes()
    for index, count in enumerate((lengths - 1) // block_size * len(windows)):
        blocks = np.int32(random_prompt(count, index)).tobytes()
        step.new_tables.add(
            sequence_id=index, blocks=blocks, adapter_slot=index % 3, uses_long_rope=index > 2
        )
    tables = BlockTables(block_size, windows).update(step)
    inputs = DecodeInputs(len(lengths), tables)
    inputs.fill(step, tables, block_size, 40, last_tokens=torch.zeros(1, dtype=torch.int32))
    quick = {"token_ids": inputs.token_ids, **vars(inputs.batch)}
    arrays = batch_arrays(step, tables, block_size, num_groups=len(windows), long_rope_start=40)
    assert arrays.rope_rows.tolist() == [0, 15, 16, 44, 119]
    for name, expected in arrays._asdict().items():
        np.testing.assert_array_equal(quick[name].numpy(), expected, strict=True)


@pytest.mark.parametrize("steps_in_flight", [1, 2])
@pytest.mark.parametrize("compute_dtype", ["float32", "bfloat16"])
def test_the_fast_path_gives_the_bits_of_the_general_one(tmp_path, compute_dtype, steps_in_flight):
    folder = checkpoints.write_llama(tmp_path, dtype=torch.bfloat16)
    fast, general = (in_process.Worker(folder, compute_dtype=compute_dtype) for _ in range(2))
    general.rank.runner.fast_path = None
    path, taken = fast.rank.runner.fast_path, []
    inputs = path.inputs
    path.inputs = lambda step, *rest: taken.append(step) or inputs(step, *rest)
    requests = [
        (random_prompt(3), params(8, logprobs=True)),
        (random_prompt(20), params(12, logprobs=False, frequency_penalty=1)),
        ([7], params(70, logprobs=False)),
        (random_prompt(15), params(60, logprobs=False, temperature=1.5, seed=1, top_k=5)),
        (random_prompt(33), params(50, logprobs=False, temperature=2, seed=2, top_p=0.7)),
        (random_prompt(16), params(40, logprobs=False, temperature=0.9, seed=3, min_p=0.2)),
    ]
    one_token_prompts = [
        ([40], params(5, logit_bias={7: 5})),
        ([41], params(9, logprobs=False, temperature=1, seed=4, repetition_penalty=2)),
    ]
    answers, caches = [], []
    for worker in (fast, general):
        caches.append(worker.rank.runner.cache.blocks.zero_())
        loads = requests, one_token_prompts
        answers.append([worker.run(load, steps_in_flight=steps_in_flight) for load in loads])
    assert answers[0] == answers[1] and torch.equal(*caches)
    assert {len(wire.ints(step.query_lens)) for step in taken} == {1, 2, 3, 4, 5, 6}
    assert any(step.new_tables and step.new_logit_edits for step in taken)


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
