"""Each family under tensor parallelism. One pair of ranks loads them all in turn."""

import pytest
import torch

from tests.support import backends, families, in_process
from tests.support.adapters import assert_equals_peft
from tests.support.in_process import params
from tests.support.servers import random_prompt

pytestmark = pytest.mark.slow


# The interpreter is slow, and the ranks split these in each way that there is.
ON_TRITON = ["gemma3", "mixtral", "phi3"]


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
    for name in ["phi3"] if "triton" in request.node.name else ["llama", "phi3", "gpt2"]:
        assert_equals_peft(folder_of(name), tmp_path / name, ranks=ranks)


def test_quantised_experts_whose_groups_the_ranks_cut(ranks, folder_of):
    folder, request = folder_of("mixtral"), (random_prompt(12), params(3))
    ((tokens, logprobs),) = in_process.Worker(folder, quantization="int8", ranks=ranks).run(
        [request]
    )
    whole = in_process.Worker(folder, quantization="int8", backend="reference").run([request])
    assert whole == [(tokens, pytest.approx(logprobs, abs=0.01))]
