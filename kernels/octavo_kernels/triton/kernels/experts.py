"""Routing for a mixture of experts. No size depends on the routing, so a CUDA graph can hold it.

A place is one (token, chosen expert) pair. A token's places start at `token * TOP_K`.
"""

import triton
import triton.language as tl

from octavo_kernels.triton.kernels.ordering import await_previous_kernel


@triton.jit
def route(
    ids: tl.tensor,
    weights: tl.tensor,
    logits: tl.tensor,
    scales: tl.tensor,
    NUM_EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    NORMALIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Chooses one token's experts, and lists them by rising id. Ties go to the lowest id.

    If any logit is not finite the ids are still valid, and the weights are NaN.
    """
    await_previous_kernel()
    token = tl.program_id(0).to(tl.int64)
    expert = tl.arange(0, TILE)
    is_expert = expert < NUM_EXPERTS
    scores = tl.load(logits + token * NUM_EXPERTS + expert, is_expert, other=0.0).to(tl.float32)
    left = tl.where(is_expert, tl.where(scores > -1e38, scores, -1e38), float("-inf"))
    chances = tl.where(is_expert, tl.exp(scores - tl.max(left)), 0.0)
    for _ in range(TOP_K):
        left = tl.where(expert == tl.argmax(left, axis=0), float("-inf"), left)
    is_chosen = is_expert & (left == float("-inf"))
    counted = tl.where(is_chosen, chances, 0.0) if NORMALIZE else chances
    place = token * TOP_K + tl.cumsum(is_chosen.to(tl.int32), axis=0) - 1
    tl.store(ids + place, expert, is_chosen)
    chances /= tl.sum(counted + scores * 0.0)
    if scales is not None:
        chances *= tl.load(scales + expert, is_chosen)
    tl.store(weights + place, chances, is_chosen)


@triton.jit(do_not_specialize=["num_ids", "capacity"])
def list_by_id(
    members: tl.tensor,  # [ids, capacity]
    counts: tl.tensor,
    ids: tl.tensor,
    num_ids: int,
    capacity: int,
    TILE: tl.constexpr,
) -> None:
    """Lists, in order, the indices at which `ids` has this program's number."""
    await_previous_kernel()
    own_id = tl.program_id(0)
    count = 0
    for start in range(0, num_ids, TILE):
        index = start + tl.arange(0, TILE)
        is_member = tl.load(ids + index, index < num_ids, other=-1) == own_id
        before = count + tl.cumsum(is_member.to(tl.int32), axis=0) - 1
        tl.store(members + own_id.to(tl.int64) * capacity + before, index, is_member)
        count += tl.sum(is_member.to(tl.int32))
    tl.store(counts + own_id, count)


@triton.jit
def add_experts(
    output: tl.tensor,
    by_place: tl.tensor,
    weights: tl.tensor,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Adds up a tile of one token's weighted expert outputs, in the order of the experts' ids."""
    await_previous_kernel()
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * TILE + tl.arange(0, TILE)
    acc = tl.zeros([TILE], tl.float32)
    for k in range(TOP_K):
        place = token * TOP_K + k
        own = tl.load(by_place + place * WIDTH + column, column < WIDTH, other=0.0)
        acc += own.to(tl.float32) * tl.load(weights + place)
    tl.store(output + token * WIDTH + column, acc, column < WIDTH)
