"""Each family under tensor parallelism. One pair of ranks loads them all in turn."""

from datetime import timedelta

import pytest
import torch

from tests.support import backends, families, in_process
from tests.support.adapters import assert_equals_peft
from tests.support.in_process import params
from tests.support.servers import random_prompt

pytestmark = pytest.mark.slow


# The interpreter is slow, and the ranks split these in each way that there is.
ON_TRITON = ["gemma3", "mixtral", "phi3", "qwen3_5_moe", "gemma4", "gpt_oss"]
ADAPTED = ["llama", "phi3", "gpt2", "qwen3_5", "qwen3_next", "gemma4", "gpt_oss", "olmo2"]


@pytest.fixture(scope="module", params=[backends.CPU[0], "reference", "triton"])
def ranks(request):
    options = backends.options(request.param) | {"threads": 1}
    if options.get("device") == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("it needs two GPUs")
    with in_process.two_ranks(**options) as pair:
        yield pair


def test_each_family_equals_transformers(ranks, folder_of, request):
    for name in ON_TRITON if "triton" in request.node.name else families.FAMILIES:
        families.assert_equals_transformers(folder_of(name), 24, ranks=ranks)


def test_an_adapter_equals_pefts_merged_model(ranks, folder_of, tmp_path, request):
    for name in ["phi3"] if "triton" in request.node.name else ADAPTED:
        assert_equals_peft(folder_of(name), tmp_path / name, ranks=ranks)


def test_an_adapter_on_a_head_that_the_ranks_do_not_divide(ranks, tmp_path):
    base = families.write(tmp_path / "base", "llama", vocab_size=301, tie_word_embeddings=False)
    assert_equals_peft(base, tmp_path, {"target_modules": ["lm_head"]}, ranks=ranks)


def test_more_ranks_than_kv_heads(ranks, tmp_path):
    folder = families.write(tmp_path, "qwen3", num_key_value_heads=1)
    families.assert_equals_transformers(folder, 24, ranks=ranks)
    assert_equals_peft(folder, tmp_path / "adapted", ranks=ranks)


def test_ranks_outwait_the_hashing_of_any_folder(ranks):
    backend = torch.distributed.group.WORLD._get_backend(ranks.own._device)
    assert backend.options._timeout > timedelta(days=1)


def test_quantised_experts_whose_groups_the_ranks_cut(ranks, folder_of):
    folder, request = folder_of("mixtral"), (random_prompt(12), params(3))
    ((tokens, logprobs),) = in_process.Worker(folder, quantization="int8", ranks=ranks).run(
        [request]
    )
    whole = in_process.Worker(folder, quantization="int8", backend="reference").run([request])
    assert whole == [(tokens, pytest.approx(logprobs, abs=0.01))]
