"""Sampling and logprobs. Each row is one program.

A token's gap is the row's maximum minus its logit, and its weight is exp(-gap / temperature). Top-k
and top-p keep the tokens whose gap is within a cutoff, found by bisection with no sort.
"""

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
    """Samples one row's token by inverse CDF, or writes -1 if its largest logit is not finite."""
    row = tl.program_id(0)
    values = logits + row.to(tl.int64) * WIDTH
    temperature = tl.load(temperatures + row)
    row_max, token = _next_best(values, float("inf"), -1, VOCAB, TILE)
    if tl.abs(row_max) == float("inf"):
        token = token * 0 - 1
    elif temperature > 0:
        distribution = (values, row_max, temperature)
        # The cutoff is kept as a float's bits, because non-negative floats sort as their bits do.
        cutoff = token * 0 + _INFINITY_BITS
        top_k = tl.load(top_ks + row)
        top_p = tl.load(top_ps + row)
        if top_k > 0:
            cutoff = _find_cutoff(distribution, cutoff, top_k.to(tl.float32), True, VOCAB, TILE)
        if top_p < 1:
            target = top_p * _mass(distribution, cutoff, 0.0, False, VOCAB, TILE)
            cutoff = _find_cutoff(distribution, cutoff, target, False, VOCAB, TILE)
        min_p = tl.load(min_ps + row)
        target = tl.load(draws + row) * _mass(distribution, cutoff, min_p, False, VOCAB, TILE)
        cumulative = target * 0
        for start in range(0, VOCAB, TILE):
            ids = start + tl.arange(0, TILE)
            weights = _weights(distribution, ids, cutoff, min_p, False, VOCAB)
            # Take the last kept token whose CDF interval starts at or before the target.
            # There is always one, however the sums round.
            cdf_start = cumulative + (tl.cumsum(weights, 0) - weights)
            last = tl.max(tl.where((weights > 0) & (cdf_start <= target), ids, -1))
            token = tl.where(last >= 0, last, token)
            cumulative += tl.sum(weights)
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
    """Writes one row's ids and logprobs: its own token, and then its `top` most likely ones."""
    row = tl.program_id(0)
    values = logits + row.to(tl.int64) * WIDTH
    first = row * (1 + top)
    row_max, _ = _next_best(values, float("inf"), -1, WIDTH, TILE)
    log_sum = tl.log(_mass((values, row_max, 1.0), _INFINITY_BITS, 0.0, False, WIDTH, TILE))
    token = tl.load(tokens + row)
    tl.store(ids + first, token)
    tl.store(results + first, tl.load(values + token) - row_max - log_sum)
    value = tl.full([], float("inf"), tl.float32)
    token = token * 0 - 1
    for rank in range(top):
        value, token = _next_best(values, value, token, VOCAB, TILE)
        tl.store(ids + first + 1 + rank, token)
        tl.store(results + first + 1 + rank, value - row_max - log_sum)


@triton.jit
def _next_best(
    values: tl.tensor, value: tl.tensor, token: tl.tensor, COUNT: tl.constexpr, TILE: tl.constexpr
) -> tl.tuple:
    """The (logit, id) that follows (value, token), by falling logit and then rising id.

    NaN counts as infinity.
    """
    best = tl.full([TILE], float("-inf"), tl.float32)
    best_ids = tl.zeros([TILE], tl.int32)
    for start in range(0, COUNT, TILE):
        ids = start + tl.arange(0, TILE)
        x = tl.load(values + ids, ids < COUNT, other=float("-inf"))
        x = tl.where(x == x, x, float("inf"))
        is_better = (x > best) & ((x < value) | ((x == value) & (ids > token)))
        best = tl.where(is_better, x, best)
        best_ids = tl.where(is_better, ids, best_ids)
    row_max = tl.max(best)
    return row_max, tl.min(tl.where(best == row_max, best_ids, COUNT))


@triton.jit
def _weights(
    distribution: tl.tuple,
    ids: tl.tensor,
    cutoff: tl.tensor,
    min_weight: tl.tensor,
    UNIT_WEIGHTS: tl.constexpr,
    VOCAB: tl.constexpr,
) -> tl.tensor:
    """The weights of tokens `ids`, or 0 for those beyond `cutoff` or under `min_weight`.

    With UNIT_WEIGHTS each kept token weighs 1, so that a sum counts them for top-k.
    """
    values, row_max, temperature = distribution
    gaps = row_max - tl.load(values + ids, ids < VOCAB, other=float("-inf"))
    weights = tl.full(ids.shape, 1.0, tl.float32) if UNIT_WEIGHTS else tl.exp(-gaps / temperature)
    is_kept = (gaps.to(tl.int32, bitcast=True) <= cutoff) & (weights >= min_weight)
    return tl.where(is_kept, weights, 0.0)


@triton.jit
def _mass(
    distribution: tl.tuple,
    cutoff: tl.tensor,
    min_weight: tl.tensor,
    UNIT_WEIGHTS: tl.constexpr,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """The sum of `_weights` over the vocabulary."""
    sums = tl.zeros([TILE], tl.float32)
    for start in range(0, VOCAB, TILE):
        ids = start + tl.arange(0, TILE)
        sums += _weights(distribution, ids, cutoff, min_weight, UNIT_WEIGHTS, VOCAB)
    return tl.sum(sums)


@triton.jit
def _find_cutoff(
    distribution: tl.tuple,
    max_cutoff: tl.tensor,
    target: tl.tensor,
    UNIT_WEIGHTS: tl.constexpr,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """The smallest cutoff, up to `max_cutoff`, whose mass reaches `target`."""
    low = max_cutoff * 0
    high = max_cutoff
    while low < high:
        middle = low + (high - low) // 2
        is_enough = _mass(distribution, middle, 0.0, UNIT_WEIGHTS, VOCAB, TILE) >= target
        low = tl.where(is_enough, low, middle + 1)
        high = tl.where(is_enough, middle, high)
    return high
