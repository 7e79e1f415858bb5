"""A hybrid gives the same bits however its recurrent state is chunked, copied, moved or undone."""

import pytest
import torch

from tests.support import in_process
from tests.support.in_process import params
from tests.support.servers import random_prompt

PREFIX = random_prompt(70)
_REPEATS = {"temperature": 1, "logit_bias": {5: 6, 6: 6}}  # so that n-grams draft, often wrongly
REQUESTS = [
    (PREFIX + random_prompt(60, 1), params(40, n=2, temperature=1, seed=1)),
    (PREFIX + random_prompt(9, 2), params(100, logprobs=False)),
    ([5, 6, 6, 5] * 4, params(120, seed=4, **_REPEATS)),
    *((PREFIX[:50], params(60, seed=seed, **_REPEATS)) for seed in (2, 3)),
    *(([seed], params(50)) for seed in (8, 9)),
    (PREFIX[:50], params(10)),
]


def in_any_order(answers):
    """The first request's two choices give their tokens in turn or not."""
    first, *others = answers
    return [sorted(zip(*first, strict=True)), *others]


@pytest.fixture(
    scope="module", params=["qwen3_5", pytest.param("qwen3_next", marks=pytest.mark.slow)]
)
def hybrid(folder_of, request):
    """The folder, and each request's answer when it is alone, whole, and without any cache."""
    folder, settings = folder_of(request.param), {"enable_prefix_caching": False}
    worker = in_process.Worker(folder, num_blocks=256, scheduler=settings | {"speculation": "off"})
    return folder, in_any_order([worker.run([each], budget=256)[0] for each in REQUESTS])


@pytest.mark.parametrize(
    ("settings", "is_tight", "budget", "seen"),
    [
        ({"speculation": "off"}, False, 100, []),
        ({"speculation": "off"}, False, 7, ["hits"]),
        ({"speculation": "off"}, True, 24, ["preemptions"]),
        ({"speculation": "off", "preemption_mode": "swap"}, True, 24, ["swaps"]),
        ({"num_speculative_tokens": 3}, False, 24, ["rejections", "hits"]),
        ({"num_speculative_tokens": 7}, True, 24, ["rejections", "preemptions"]),
        (
            {"num_speculative_tokens": 3, "preemption_mode": "swap"},
            True,
            24,
            ["rejections", "swaps"],
        ),
        ({"draft_model": "qwen3", "num_speculative_tokens": 2}, False, 24, ["rejections"]),
    ],
)
def test_the_same_bits_as_alone(hybrid, folder_of, settings, is_tight, budget, seen):
    folder, expected = hybrid
    if "draft_model" in settings:
        settings = settings | {"draft_model": str(folder_of(settings["draft_model"]))}
    scheduler = settings | {"block_size": 4}
    ample = in_process.Worker(folder, num_blocks=2048, scheduler=scheduler)
    tight = {"num_blocks": 3 * ample.ready.state_blocks + 130, "scheduler": scheduler}
    worker = in_process.Worker(folder, **tight) if is_tight else ample
    worker.rank.runner.cache.blocks.fill_(torch.nan)
    assert in_any_order(worker.run(REQUESTS, budget=budget)) == expected
    counts = worker.counts
    counts["rejections"] = counts["draft_tokens"] - counts["accepted_tokens"]
    counts["hits"] = sum(worker.cached_tokens)
    assert [kind for kind in seen if counts[kind]] == seen
