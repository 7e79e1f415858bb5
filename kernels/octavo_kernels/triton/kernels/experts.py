"""Routing for a mixture of experts. No size depends on its result, so a CUDA graph can hold it.

A token has a place for each expert that it chooses: `token * TOP_K` and those after it.
"""

import triton
import triton.language as tl

from octavo_kernels.triton.kernels.ordering import await_previous_kernel


@triton.jit
def route(
    ids: tl.tensor,
    weights: tl.tensor,
    logits: tl.tensor,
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
    tl.store(weights + place, chances / tl.sum(counted + scores * 0.0), is_chosen)


@triton.jit(do_not_specialize=["num_ids", "capacity"])
def group_by_id(
    members: tl.tensor,  # [groups, capacity]
    counts: tl.tensor,
    ids: tl.tensor,
    num_ids: int,
    capacity: int,
    TILE: tl.constexpr,
) -> None:
    """Lists, in order, the indices at which `ids` has this program's number."""
    await_previous_kernel()
    group = tl.program_id(0)
    count = 0
    for start in range(0, num_ids, TILE):
        index = start + tl.arange(0, TILE)
        is_member = tl.load(ids + index, index < num_ids, other=-1) == group
        before = count + tl.cumsum(is_member.to(tl.int32), axis=0) - 1
        tl.store(members + group.to(tl.int64) * capacity + before, index, is_member)
        count += tl.sum(is_member.to(tl.int32))
    tl.store(counts + group, count)


@triton.jit
def add_experts(
    output: tl.tensor,
    by_place: tl.tensor,
    weights: tl.tensor,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Adds up a tile of one token's weighted expert outputs, in the order of their ids."""
    await_previous_kernel()
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * TILE + tl.arange(0, TILE)
    acc = tl.zeros([TILE], tl.float32)
    for k in range(TOP_K):
        place = token * TOP_K + k
        own = tl.load(by_place + place * WIDTH + column, column < WIDTH, other=0.0)
        acc += own.to(tl.float32) * tl.load(weights + place)
    tl.store(output + token * WIDTH + column, acc, column < WIDTH)
