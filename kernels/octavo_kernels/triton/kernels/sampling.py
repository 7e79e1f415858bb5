"""Sampling and logprobs. Each row is one program.

A token's gap is the row's maximum minus its logit, and its weight is exp(-gap / temperature). Top-k
and top-p keep the tokens whose gap is within a cutoff. The cutoff is found with no sort, by trying
several pivots in each pass over the row.
"""

import triton
import triton.language as tl

from octavo_common import wire

# The size of a `wire.Sample`, and where its fields are, in int32 words.
_SAMPLE_WORDS = tl.constexpr(wire.SAMPLE_WORDS)
_TEMPERATURE = tl.constexpr(wire.Sample._fields.index("temperature"))
_TOP_K = tl.constexpr(wire.Sample._fields.index("top_k"))
_TOP_P = tl.constexpr(wire.Sample._fields.index("top_p"))
_MIN_P = tl.constexpr(wire.Sample._fields.index("min_p"))
_DRAW = tl.constexpr(wire.Sample._fields.index("draw"))

_INFINITY_BITS = tl.constexpr(0x7F800000)
_STAGES = tl.constexpr(3)  # pipeline stages, so that a pass does not wait for every load
_WIDER = tl.constexpr(4)  # a pass that needs few registers takes this many tiles at a time


@triton.jit
def sample(
    tokens: tl.tensor,
    logits: tl.tensor,
    samples: tl.tensor,
    WIDTH: tl.constexpr,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
    PIVOTS: tl.constexpr,
) -> None:
    """Samples one row's token by inverse CDF, or writes -1 if its largest logit is not finite."""
    row = tl.program_id(0)
    values = logits + row.to(tl.int64) * WIDTH
    record = samples + row * _SAMPLE_WORDS
    temperature = _load_float(record + _TEMPERATURE)
    row_max, token = _next_best(values, float("inf"), -1, VOCAB, _WIDER * TILE)
    if tl.abs(row_max) == float("inf"):
        token = token * 0 - 1
    elif temperature > 0:
        distribution = (values, row_max, temperature)
        # The cutoff is kept as a float's bits, because non-negative floats sort as their bits do.
        cutoff = token * 0 + _INFINITY_BITS
        top_k = tl.load(record + _TOP_K)
        top_p = _load_float(record + _TOP_P)
        if top_k > 0:
            cutoff = _find_cutoff(distribution, cutoff, top_k, True, VOCAB, TILE, PIVOTS)
        if top_p < 1:
            cutoff = _find_cutoff(distribution, cutoff, top_p, False, VOCAB, TILE, PIVOTS)
        min_p = _load_float(record + _MIN_P)
        masses, length = _run_masses(distribution, cutoff, min_p, VOCAB, TILE)
        target = _load_float(record + _DRAW) * tl.sum(masses)
        runs = tl.arange(0, masses.shape[0])
        run = _last_before(target, 0.0, masses, runs)
        cumulative = tl.sum(tl.where(runs == run, tl.cumsum(masses, 0) - masses, 0.0))
        stop = (run + 1) * length
        for start in range(run * length, stop, TILE):
            ids = start + tl.arange(0, TILE)
            weights = _weights(distribution, ids, cutoff, min_p, VOCAB)
            weights = tl.where(ids < stop, weights, 0.0)
            last = _last_before(target, cumulative, weights, ids)
            token = tl.where(last >= 0, last, token)
            cumulative += tl.sum(weights)
    tl.store(tokens + row, token)


@triton.jit(do_not_specialize=["most"])
def logprobs(
    ids: tl.tensor,
    results: tl.tensor,
    logits: tl.tensor,
    tokens: tl.tensor,
    tops: tl.tensor,  # -1 for padding
    most: int,
    WIDTH: tl.constexpr,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Writes one row's ids and logprobs: its own token, and then its most likely ones."""
    row = tl.program_id(0)
    top = tl.load(tops + row)
    if top < 0:
        return
    values = logits + row.to(tl.int64) * WIDTH
    first = row * (1 + most)
    row_max, _ = _next_best(values, float("inf"), -1, WIDTH, TILE)
    masses, _length = _run_masses((values, row_max, 1.0), _INFINITY_BITS, 0.0, WIDTH, TILE)
    log_sum = tl.log(tl.sum(masses))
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
def _load_float(word: tl.tensor) -> tl.tensor:
    return tl.load(word).to(tl.float32, bitcast=True)


@triton.jit
def _next_best(
    values: tl.tensor, value: tl.tensor, token: tl.tensor, COUNT: tl.constexpr, TILE: tl.constexpr
) -> tl.tuple:
    """The (logit, id) that follows (value, token), by falling logit and then rising id.

    NaN counts as infinity.
    """
    best = tl.full([TILE], float("-inf"), tl.float32)
    best_ids = tl.zeros([TILE], tl.int32)
    for start in tl.range(0, COUNT, TILE, num_stages=_STAGES):
        ids = start + tl.arange(0, TILE)
        x = tl.load(values + ids, ids < COUNT, other=float("-inf"))
        x = tl.where(x == x, x, float("inf"))
        is_better = (x > best) & ((x < value) | ((x == value) & (ids > token)))
        best = tl.where(is_better, x, best)
        best_ids = tl.where(is_better, ids, best_ids)
    row_max = tl.max(best)
    return row_max, tl.min(tl.where(best == row_max, best_ids, COUNT))


@triton.jit
def _read(distribution: tl.tuple, ids: tl.tensor, VOCAB: tl.constexpr) -> tl.tuple:
    """The gaps of tokens `ids`, as int32 bits, and those tokens' weights."""
    values, row_max, temperature = distribution
    gaps = row_max - tl.load(values + ids, ids < VOCAB, other=float("-inf"))
    return gaps.to(tl.int32, bitcast=True), tl.exp(-gaps / temperature)


@triton.jit
def _weights(
    distribution: tl.tuple,
    ids: tl.tensor,
    cutoff: tl.tensor,
    min_weight: tl.tensor,
    VOCAB: tl.constexpr,
) -> tl.tensor:
    """The weights of tokens `ids`, or 0 for those beyond `cutoff` or under `min_weight`."""
    bits, weights = _read(distribution, ids, VOCAB)
    return tl.where((bits <= cutoff) & (weights >= min_weight), weights, 0.0)


@triton.jit
def _run_masses(
    distribution: tl.tuple,
    cutoff: tl.tensor,
    min_weight: tl.tensor,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    """Cuts the vocabulary into equal runs. Returns each run's sum of `_weights`, and its length.

    A draw then needs a slow cumulative sum within only one run.
    """
    step: tl.constexpr = min(128, TILE)
    runs: tl.constexpr = _WIDER * TILE // step
    length: tl.constexpr = (VOCAB + runs * step - 1) // (runs * step) * step
    firsts = length * tl.arange(0, runs)[:, None] + tl.arange(0, step)[None, :]
    sums = tl.zeros([runs, step], tl.float32)
    for start in tl.range(0, length, step, num_stages=_STAGES):
        sums += _weights(distribution, firsts + start, cutoff, min_weight, VOCAB)
    return tl.sum(sums, axis=1), length


@triton.jit
def _last_before(
    target: tl.tensor, cumulative: tl.tensor, weights: tl.tensor, ids: tl.tensor
) -> tl.tensor:
    """The last id with any weight whose CDF interval starts at or before the target, or -1.

    The first id with any weight starts at exactly `cumulative`, however the sums round.
    """
    starts = cumulative + (tl.cumsum(weights, 0) - weights)
    return tl.max(tl.where((weights > 0) & (starts <= target), ids, -1))


@triton.jit
def _find_cutoff(
    distribution: tl.tuple,
    max_cutoff: tl.tensor,
    amount: tl.tensor,
    IS_COUNT: tl.constexpr,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
    PIVOTS: tl.constexpr,
) -> tl.tensor:
    """The smallest cutoff that keeps `amount`: a count, or a fraction of `max_cutoff`'s mass.

    Each pass weighs evenly spaced pivots, and narrows the range to the two pivots around the
    target. It also shrinks the range to the gaps that lie in it, so the search ends when only one
    gap is left.
    """
    low = max_cutoff * 0
    high = max_cutoff
    target = amount.to(tl.float32) if IS_COUNT else amount * 0
    while low < high:
        step = (high - low) // PIVOTS + 1
        pivots = tl.minimum(low + step * (1 + tl.arange(0, PIVOTS)) - 1, high)
        sums = tl.zeros([PIVOTS, TILE], tl.float32)
        least = tl.full([1, TILE], _INFINITY_BITS, tl.int32)
        greatest = tl.zeros([1, TILE], tl.int32)
        for start in tl.range(0, VOCAB, TILE, num_stages=_STAGES):
            bits, weights = _read(distribution, start + tl.arange(0, TILE)[None, :], VOCAB)
            sums = tl.where(bits <= pivots[:, None], sums + (1.0 if IS_COUNT else weights), sums)
            least = tl.where(bits >= low, tl.minimum(least, bits), least)
            greatest = tl.where(bits <= high, tl.maximum(greatest, bits), greatest)
        masses = tl.sum(sums, axis=1)
        if not IS_COUNT:  # the first pass's last pivot is `max_cutoff`, which has the whole mass
            target = tl.maximum(target, amount * tl.max(masses))
        low = tl.maximum(tl.max(tl.where(masses < target, pivots + 1, low)), tl.min(least))
        high = tl.minimum(tl.min(tl.where(masses < target, high, pivots)), tl.max(greatest))
    return high
