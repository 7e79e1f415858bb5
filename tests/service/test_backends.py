import pytest

from tests.support import oracle
from tests.support.servers import random_prompt, request, serve


@pytest.mark.parametrize("backend", ["cpu", "triton", "reference"])
def test_a_small_model_through_the_whole_service(tiny_llama, backend):
    prompts = [random_prompt(length, seed=length) for length in (1, 19, 45)]
    options = {"kv_cache_dtype": "float32", "num_blocks": 16, "max_num_batched_tokens": 32}
    with serve(tiny_llama, backend=backend, **options) as server:
        assert server.process.await_event("back end chosen")["backend"] == backend
        replies = server.together(map(request, prompts))
    for prompt, reply in zip(prompts, replies, strict=True):
        assert reply.choices[0].token_ids == oracle.greedy(tiny_llama, prompt, 8)


def test_auto_takes_a_fast_back_end(tiny):
    assert tiny.stats().workers[0].backend in ("cpu", "triton")


def test_the_scheduler_loads_no_torch(bare):
    assert not [region for region in bare.process.popen.memory_maps() if "libtorch" in region.path]
