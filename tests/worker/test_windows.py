"""A real model whose windowed layers free their blocks gives the bits of one that keeps them."""

import pytest
import torch

from octavo_common.errors import FatalError
from octavo_worker.startup import capacity
from tests.support import families, in_process
from tests.support.in_process import params
from tests.support.servers import random_prompt

PREFIX = random_prompt(70)
REQUESTS = [
    (PREFIX + random_prompt(60, 1), params(40, n=2, temperature=1, seed=1)),
    (PREFIX + random_prompt(9, 2), params(100, logprobs=False)),
    ([5, 6, 7] * 4, params(120)),
    *((PREFIX[:50], params(60, temperature=1, seed=seed)) for seed in (2, 3)),
    *(([seed], params(50)) for seed in (8, 9)),
]


def answers(worker):
    """The two choices' tokens come in turn or not, so they are sorted."""
    first, *others = worker.run(REQUESTS, budget=24)
    return [sorted(zip(*first, strict=True)), *others]


@pytest.mark.parametrize("name", ["mistral", "gemma3", "phi3"])
def test_through_the_prefix_cache_forks_swaps_preemption_and_drafts(folder_of, name, monkeypatch):
    folder = folder_of(name)
    with monkeypatch.context() as patch:
        patch.setattr(capacity, "arranged", lambda shape, *_, **__: shape)
        keeping = in_process.Worker(
            folder, scheduler={"enable_prefix_caching": False, "speculation": "off"}
        )
    expected = answers(keeping)
    draft = {"draft_model": str(folder), "num_speculative_tokens": 3}
    for settings in ({"preemption_mode": "swap"}, {"num_speculative_tokens": 2}, draft):
        sizes = {"max_num_batched_tokens": 24, "block_size": 4}
        num_blocks = {"mistral": 90 if settings is draft else 26, "gemma3": 44, "phi3": 80}[name]
        worker = in_process.Worker(folder, num_blocks=num_blocks, scheduler=settings | sizes)
        worker.rank.runner.cache.blocks.fill_(torch.nan)
        assert answers(worker) == expected
        assert worker.counts["swaps" if "preemption_mode" in settings else "preemptions"]
        assert any(worker.cached_tokens)


@pytest.mark.parametrize(("name", "num_blocks"), [("mistral", 9), ("gemma3", 15)])
def test_a_sequence_can_be_far_longer_than_the_cache(folder_of, name, num_blocks):
    settings = {"max_model_len": 420, "max_num_batched_tokens": 100, "speculation": "off"}
    families.assert_equals_transformers(
        folder_of(name), 400, num_blocks=num_blocks, scheduler=settings
    )
    with pytest.raises(FatalError, match="one sequence needs 420"):
        in_process.Worker(folder_of(name), num_blocks=num_blocks - 1, scheduler=settings)
