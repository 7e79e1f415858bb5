"""Quantised models through real servers: the same bits under load, failover and parallelism."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.quantization import samples
from tests.support import in_process, puppet
from tests.support.servers import (
    beam_request,
    chat,
    joined,
    random_prompt,
    request,
    scheduler,
    serve,
    wait_until,
)

MIXED = samples.FOLDER / "llama-mixed.gguf"
REQUESTS = [
    beam_request(random_prompt(20), 3, max_tokens=30, ignore_eos=True),
    *(
        request(
            random_prompt(5 + 7 * i, i),
            temperature=1,
            seed=i,
            max_tokens=60,
            n=1 + (i == 3),
            logprobs=True,
        )
        for i in range(12)
    ),
]


def answers(replies):
    return [list(reply.choices) for reply in replies]


def test_a_gguf_file_gives_the_same_bits_alone_in_a_batch_and_swapped():
    options = {"kv_cache_dtype": "int8", "num_blocks": 24, "preemption_mode": "swap"}
    with serve(MIXED, enable_prefix_caching=False, max_num_batched_tokens=50, **options) as server:
        alone = answers(server.api.Generate(each) for each in REQUESTS)
        assert answers(server.together(REQUESTS)) == alone
        assert server.stats().num_swaps > 0
        assert len(server.choice(None, chat=chat("one two")).token_ids) == 8


@pytest.mark.slow
def test_streams_outlive_a_worker_and_all_workers_take_the_schedulers_quantisation(
    tiny_llama, monkeypatch
):
    requests = [
        request(random_prompt(5 + i, i), temperature=1, seed=i, max_tokens=600, logprobs=True)
        for i in range(8)
    ]
    with scheduler(tiny_llama, quantization="int4") as server:
        monkeypatch.setenv("OCTAVO_QUANTIZATION", "int8")
        with server.worker(kv_cache_dtype="int8"), ThreadPoolExecutor(8) as pool:
            expected = [reply.choices[0] for reply in server.together(requests)]
            with server.worker(kv_cache_dtype="int8") as other:

                def steps():
                    return next(
                        w.num_steps for w in server.stats().workers if w.pid == other.popen.pid
                    )

                streams = pool.map(
                    lambda each: joined(list(server.api.StreamGenerate(each))), requests
                )
                wait_until(lambda: steps() > 20)
                other.popen.kill()
                assert list(streams) == expected
            assert server.stats().num_migrations > 0
        with puppet.join(server) as worker:
            assert worker.assignment.model.quantization == "int4"


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["llama-mixed.gguf", "gpt2-Q8_0.gguf", "gptq-act-order", "ct-fp8-blocks", "int4"]
)
def test_two_ranks_that_cut_groups_answer_as_one(name, tiny_llama):
    source, options = (
        (tiny_llama, {"quantization": name}) if name == "int4" else (samples.FOLDER / name, {})
    )
    options |= {"kv_cache_dtype": "float32", "num_blocks": 64}
    options |= {} if name.endswith(".gguf") else {"tokenizer": tiny_llama}
    prompts = [random_prompt(length, length) for length in (1, 17, 90)]
    with serve(source, tensor_parallel_size=2, backend="reference", **options) as server:
        exact = [server.choice(prompt, logprobs=True) for prompt in prompts]
    one = in_process.Worker(source, backend="reference", **options)
    for prompt, choice in zip(prompts, exact, strict=True):
        tokens, logprobs = one.generate(prompt, 8)
        assert list(choice.token_ids) == tokens
        assert [entry.logprob for entry in choice.logprobs] == pytest.approx(logprobs, abs=1e-3)


@pytest.mark.slow
def test_two_ranks_of_the_cpu_back_end_give_the_same_bits_in_any_batch():
    options = {"kv_cache_dtype": "int8", "num_blocks": 128, "enable_prefix_caching": False}
    with serve(MIXED, tensor_parallel_size=2, **options) as server:
        together = answers(server.together(REQUESTS))
        assert answers(server.api.Generate(each) for each in REQUESTS) == together
        choice = server.choice([5, 6, 7], logprobs=True)
    tokens, logprobs = in_process.Worker(MIXED, kv_cache_dtype="int8").generate([5, 6, 7], 8)
    assert list(choice.token_ids) == tokens
    assert [entry.logprob for entry in choice.logprobs] == pytest.approx(logprobs, abs=0.01)
