"""Sampling and logprobs, a row to a program. Filters bisect for their cut-off, and sort nothing."""

import triton
import triton.language as tl

_INFINITY_BITS = tl.constexpr(0x7F800000)


@triton.jit
def sample(
    tokens: tl.tensor,
    logits: tl.tensor,
    temperatures: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    min_ps: tl.tensor,
    draws: tl.tensor,
    WIDTH: tl.constexpr,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    values, temperature = logits + row.to(tl.int64) * WIDTH, tl.load(temperatures + row)
    peak, token = _best_after(values, float("inf"), -1, VOCAB, TILE)
    if tl.abs(peak) == float("inf"):
        token = token * 0 - 1
    elif temperature > 0:
        scores = (values, peak, temperature)
        # How far below the best a logit may lie, as a float's bits: they order as floats do.
        reach = token * 0 + _INFINITY_BITS
        top_k, top_p = tl.load(top_ks + row), tl.load(top_ps + row)
        if top_k > 0:
            reach = _least_reach(scores, reach, top_k.to(tl.float32), True, VOCAB, TILE)
        if top_p < 1:
            target = top_p * _mass(scores, reach, 0.0, False, VOCAB, TILE)
            reach = _least_reach(scores, reach, target, False, VOCAB, TILE)
        min_p = tl.load(min_ps + row)
        target = tl.load(draws + row) * _mass(scores, reach, min_p, False, VOCAB, TILE)
        below = target * 0
        for start in range(0, VOCAB, TILE):
            ids = start + tl.arange(0, TILE)
            weights = _weights(scores, ids, reach, min_p, False, VOCAB)
            # The last kept token that starts at or before the target, so rounding cannot miss.
            has_begun = (weights > 0) & (below + (tl.cumsum(weights, 0) - weights) <= target)
            last = tl.max(tl.where(has_begun, ids, -1))
            token = tl.where(last >= 0, last, token)
            below += tl.sum(weights)
    tl.store(tokens + row, token)


@triton.jit(do_not_specialize=["top"])
def logprobs(
    ids: tl.tensor,
    results: tl.tensor,
    logits: tl.tensor,
    tokens: tl.tensor,
    top: int,
    WIDTH: tl.constexpr,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    values, first = logits + row.to(tl.int64) * WIDTH, row * (1 + top)
    peak, _ = _best_after(values, float("inf"), -1, WIDTH, TILE)
    log_total = tl.log(_mass((values, peak, 1.0), _INFINITY_BITS, 0.0, False, WIDTH, TILE))
    token = tl.load(tokens + row)
    tl.store(ids + first, token)
    tl.store(results + first, tl.load(values + token) - peak - log_total)
    value, token = tl.full([], float("inf"), tl.float32), token * 0 - 1
    for place in range(top):
        value, token = _best_after(values, value, token, VOCAB, TILE)
        tl.store(ids + first + 1 + place, token)
        tl.store(results + first + 1 + place, value - peak - log_total)


@triton.jit
def _best_after(
    values: tl.tensor, value: tl.tensor, token: tl.tensor, COUNT: tl.constexpr, TILE: tl.constexpr
) -> tl.tuple:
    """The next after (value, token), by falling value and rising id. NaN counts as infinity."""
    best, best_ids = tl.full([TILE], float("-inf"), tl.float32), tl.zeros([TILE], tl.int32)
    for start in range(0, COUNT, TILE):
        ids = start + tl.arange(0, TILE)
        x = tl.load(values + ids, ids < COUNT, other=float("-inf"))
        x = tl.where(x == x, x, float("inf"))
        is_better = (x > best) & ((x < value) | ((x == value) & (ids > token)))
        best, best_ids = tl.where(is_better, x, best), tl.where(is_better, ids, best_ids)
    peak = tl.max(best)
    return peak, tl.min(tl.where(best == peak, best_ids, COUNT))


@triton.jit
def _weights(
    scores: tl.tuple,
    ids: tl.tensor,
    reach: tl.tensor,
    least: tl.tensor,
    COUNTING: tl.constexpr,
    VOCAB: tl.constexpr,
) -> tl.tensor:
    values, peak, temperature = scores
    gaps = peak - tl.load(values + ids, ids < VOCAB, other=float("-inf"))
    weights = tl.full(ids.shape, 1.0, tl.float32) if COUNTING else tl.exp(-gaps / temperature)
    return tl.where((gaps.to(tl.int32, bitcast=True) <= reach) & (weights >= least), weights, 0.0)


@triton.jit
def _mass(
    scores: tl.tuple,
    reach: tl.tensor,
    least: tl.tensor,
    COUNTING: tl.constexpr,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    sums = tl.zeros([TILE], tl.float32)
    for start in range(0, VOCAB, TILE):
        sums += _weights(scores, start + tl.arange(0, TILE), reach, least, COUNTING, VOCAB)
    return tl.sum(sums)


@triton.jit
def _least_reach(
    scores: tl.tuple,
    most: tl.tensor,
    target: tl.tensor,
    COUNTING: tl.constexpr,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    low, high = most * 0, most
    while low < high:
        middle = low + (high - low) // 2
        is_enough = _mass(scores, middle, 0.0, COUNTING, VOCAB, TILE) >= target
        low, high = tl.where(is_enough, low, middle + 1), tl.where(is_enough, middle, high)
    return high
