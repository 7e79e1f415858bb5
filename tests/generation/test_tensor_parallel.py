import os
import signal
from contextlib import suppress

import psutil
import pytest
from torch import distributed

from octavo_common import processes
from tests.support import checkpoints, in_process, oracle
from tests.support.servers import (
    has_exited,
    random_prompt,
    request,
    run,
    scheduler,
    serve,
    wait_until,
)

OPTIONS = {"kv_cache_dtype": "float32", "num_blocks": 64}


@pytest.mark.slow
def test_two_ranks_of_gpt2_whose_vocabulary_is_odd():
    prompt = oracle.tokenizer(checkpoints.GPT2).encode("The capital of France is")
    with serve(checkpoints.GPT2, tensor_parallel_size=2, **OPTIONS) as server:
        tokens = server.choice(prompt, max_tokens=16).token_ids
    assert tokens == oracle.greedy(checkpoints.GPT2, prompt, 16)


@pytest.mark.parametrize(
    ("ranks", "kv_heads", "killed"),
    [(2, 2, "the first"), pytest.param(3, 3, "another", marks=pytest.mark.slow)],
)
def test_ranks_of_a_grouped_query_llama_live_and_die_as_one(tmp_path, ranks, kv_heads, killed):
    (temporary := tmp_path / "temporary").mkdir()
    options = OPTIONS | {"env": os.environ | {"TMPDIR": str(temporary)}}
    settings = {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": kv_heads}
    model = checkpoints.write_llama(tmp_path, intermediate_size=101, **settings)
    prompts = [random_prompt(length, length) for length in (1, 17, 90)]
    requests = [request(prompt, logprobs=True, n=2) for prompt in prompts]
    with scheduler(model) as server, server.worker(tensor_parallel_size=ranks, **options) as worker:
        together = [reply.choices[1] for reply in server.together(requests)]
        assert [c.token_ids for c in together] == [oracle.greedy(model, p, 8) for p in prompts]
        assert [server.choice(p, logprobs=True).logprobs for p in prompts] == [
            choice.logprobs for choice in together
        ]
        children = worker.popen.children()
        other = next(c for c in children if "rank_group" in " ".join(psutil.Process.cmdline(c)))
        (other if killed == "another" else worker.popen).kill()
        assert worker.popen.wait(30) != 0
        wait_until(lambda: all(map(has_exited, children)) and not server.stats().workers)
    assert not list(temporary.iterdir())


@pytest.mark.slow
def test_two_ranks_in_bfloat16_give_the_same_bits_in_any_batch(tmp_path):
    model = checkpoints.write_llama(tmp_path, hidden_size=96, intermediate_size=128, head_dim=32)
    prompts = [random_prompt(length, length) for length in (1, 17, 90)]
    options = {"compute_dtype": "bfloat16", "num_blocks": 64, "enable_prefix_caching": False}
    with serve(model, tensor_parallel_size=2, **options) as server:
        replies = server.together(request(prompt, logprobs=True) for prompt in prompts)
        for prompt, reply in zip(prompts, replies, strict=True):
            (choice,) = reply.choices
            assert server.choice(prompt, logprobs=True) == choice
            rows = oracle.logprobs(model, prompt, choice.token_ids)
            expected = rows[range(len(rows)), list(choice.token_ids)].tolist()
            assert [entry.logprob for entry in choice.logprobs] == pytest.approx(expected, abs=0.2)


@pytest.mark.parametrize(("is_interrupted", "exit_code"), [(False, 0), (True, -signal.SIGKILL)])
@pytest.mark.slow
def test_ranks_leave_in_order_unless_one_stops_within_a_step(tiny_llama, is_interrupted, exit_code):
    with suppress(KeyboardInterrupt), in_process.two_ranks() as ranks:
        (other,) = ranks.others
        worker = in_process.Worker(tiny_llama, ranks=ranks)
        worker.generate([5], 2)
        if is_interrupted:
            worker.rank.runner.forward = lambda _: processes.interrupt()
            worker.generate([5], 2)
    assert other.wait(60) == exit_code
    assert (worker.rank.runner is not None) == distributed.is_initialized() == is_interrupted
    if is_interrupted:
        distributed.destroy_process_group()


@pytest.mark.slow
def test_a_size_that_does_not_divide_the_heads(bare):
    with run("worker", scheduler=bare.worker_address, tensor_parallel_size=3) as worker:
        assert "--tensor-parallel-size 3 does not divide the model's 2 KV heads" in worker.failure()
