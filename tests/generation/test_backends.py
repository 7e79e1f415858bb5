import os

import pytest

from tests.support import oracle, warm_starts
from tests.support.servers import random_prompt, request, scheduler, serve


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.slow
def test_a_small_model_through_the_whole_service(tiny_llama, backend):
    prompts = [random_prompt(length, seed=length) for length in (1, 14, 45)]
    options = {"kv_cache_dtype": "float32", "num_blocks": 6, "max_num_batched_tokens": 32}
    options |= {"max_num_seqs": 8, "backend": backend}
    with serve(tiny_llama, **options) as server:
        assert server.process.await_event("back end chosen")["backend"] == backend
        replies = server.together(request(prompt, n=2) for prompt in prompts)
        settings = {
            "max_tokens": 9,
            "frequency_penalty": 2,
            "presence_penalty": 2,
            "logprobs": True,
        }
        constrained = server.choice([5], constraint={"regex": "([12]==){3}"}, **settings)
    assert {constrained.text[i] for i in (0, 3)} == {"1", "2"}  # the penalty changes the digit
    rows = oracle.logprobs(tiny_llama, [5], constrained.token_ids)
    expected = [row[token].item() for row, token in zip(rows, constrained.token_ids, strict=True)]
    assert [entry.logprob for entry in constrained.logprobs] == pytest.approx(expected, abs=1e-4)
    for prompt, reply in zip(prompts, replies, strict=True):
        assert [c.token_ids for c in reply.choices] == [oracle.greedy(tiny_llama, prompt, 8)] * 2


def test_auto_takes_a_fast_back_end(tiny):
    assert tiny.stats().workers[0].backend == "cpu"


def test_neither_the_scheduler_nor_its_front_end_loads_torch(tiny_llama):
    with scheduler(tiny_llama, env=os.environ | warm_starts.COLD) as server:
        for process in (server.process.popen, *server.frontends()):
            assert not [region for region in process.memory_maps() if "libtorch" in region.path]
