"""Attention's work lists cover every context exactly, fit their fixed sizes, and are balanced."""

from collections import defaultdict
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from octavo_common.integers import cdiv
from octavo_kernels.triton import card, work_lists
from octavo_kernels.triton.backend import TritonBackend
from octavo_kernels.triton.work_lists import (
    Chunks,
    EqualShares,
    EqualSharesOfSegments,
    LongestFirst,
    LongestSegmentsFirst,
)
from tests.support import backends, dry_run
from tests.support.attention import cache_shape

SEGMENT_STARTS = [128 * i * i for i in range(32)]


def records(array, fields):
    rows = np.asarray(array).reshape(-1, len(fields)).tolist()
    return [dict(zip(fields, row, strict=True)) for row in rows]


def by_program(work):
    items = records(work.items, work_lists.ITEM_FIELDS)
    return [items[start:end] for start, end in pairwise(work.item_starts.tolist())]


@settings(max_examples=150)
@given(
    kind=st.sampled_from([EqualShares, EqualSharesOfSegments, LongestFirst, LongestSegmentsFirst]),
    lengths=st.lists(
        st.tuples(st.integers(1, 70), st.integers(0, 200_000)), min_size=1, max_size=12
    ),
    heads_per_kv=st.sampled_from([1, 3, 4, 20]),
    concurrency=st.integers(2, 60),
    window=st.sampled_from([0, 1, 100, 4096]),
)
def test_every_row_reads_its_whole_context_once(kind, lengths, heads_per_kv, concurrency, window):
    divider = kind(128 if issubclass(kind, LongestFirst) else 16, 64, heads_per_kv, concurrency)
    query_lens, cached = np.array(lengths).T
    first_rows = (query_lens.cumsum() - query_lens) * heads_per_kv
    chunks = Chunks(first_rows, query_lens * heads_per_kv, cached, np.arange(len(lengths)))
    sizes = divider.sizes(query_lens.sum())
    work = divider.plan(chunks, window, query_lens.sum())
    assert tuple(map(len, work)) == sizes.lengths()

    tiles = defaultdict(list)
    for item in (item for items in by_program(work) for item in items):
        tiles[item["first_row"], item["num_rows"]].append(item)
    rows = [row for first, count in sorted(tiles) for row in range(first, first + count)]
    assert rows == list(range(query_lens.sum() * heads_per_kv))
    used = []
    for (first, count), items in tiles.items():
        items.sort(key=lambda item: item["start"])
        chunk = items[0]["table"]
        low, high = (
            cached[chunk] + (r - first_rows[chunk]) // heads_per_kv
            for r in (first, first + count - 1)
        )
        assert {item["position"] for item in items} == {low}
        assert items[0]["start"] == (max(low + 1 - window, 0) if window else 0) // 64 * 64
        assert items[-1]["stop"] == high + 1
        assert all(a["start"] < a["stop"] == b["start"] for a, b in pairwise(items))
        assert all(item["start"] % 64 == 0 for item in items)
        partials = [item["partial"] for item in items]
        if len(items) > 1:
            (first_partial,) = {item["first_partial"] for item in items}
            assert {item["num_partials"] for item in items} == {len(items)}
            assert partials == [first_partial + i for i in range(len(items))]
            used += partials
            if kind in (EqualSharesOfSegments, LongestSegmentsFirst):
                inside = [each for each in SEGMENT_STARTS if items[0]["start"] < each <= high]
                assert [item["start"] for item in items[1:]] == inside
        else:
            assert partials == [work_lists.NO_PARTIAL]
    assert len(set(used)) == len(used) and max(used, default=0) < sizes.partials


@pytest.fixture
def plan_for_8b(monkeypatch):
    """Gives the items of each program of each launch, on an H100, for (query length, context)."""
    monkeypatch.setattr(card, "open_card", lambda _: dry_run.H100)
    backend = TritonBackend(torch.device("cpu"), torch.bfloat16, torch.bfloat16, False)
    cache = backend.kv_cache(cache_shape(1, 32, 8, 128), 1, 16)

    def plan(lengths):
        batch = backends.batch(cache, [([0] * 2048, end - n, end) for n, end in lengths])
        return [by_program(launch.work) for launch in cache.launches(batch)[0]]

    return plan


def loads(programs):
    """The positions that each program reads."""
    return np.array([sum(item["stop"] - item["start"] for item in items) for items in programs])


@pytest.mark.parametrize("others", [1, 7, 33, 63, 255])
@pytest.mark.parametrize("short", [100, 1000])
@pytest.mark.parametrize("chunk", [[], [(200, 200)]], ids=["decodes", "mixed"])
def test_a_32k_decode_beside_short_ones_is_balanced_within_20_percent(
    plan_for_8b, others, short, chunk
):
    decodes = loads(plan_for_8b([*[(1, short)] * others, *chunk, (1, 32768)])[0])
    assert len(decodes) * 8 == 132 * 2 // 8 * 8  # a program for each place on the card
    assert decodes.sum() == 32768 + others * short
    assert decodes.max() <= 1.2 * decodes.mean()


@pytest.mark.parametrize("drafted", [3, 7, 32])
def test_a_verified_draft_has_its_context_split(plan_for_8b, drafted):
    own = loads(plan_for_8b([(1 + drafted, 32768)])[-1])
    assert np.count_nonzero(own) * 8 >= 132 and own.max() <= 32768 / 16


def test_a_prompts_longest_tiles_start_first(plan_for_8b):
    _, prefill = plan_for_8b([(300, 300), (4096, 4096), (1, 50)])
    lengths = loads(prefill)
    assert max(map(len, prefill)) == 1 and lengths[0] > 4096 - 64
    assert (np.diff(cdiv(lengths, 64)) <= 0).all()
