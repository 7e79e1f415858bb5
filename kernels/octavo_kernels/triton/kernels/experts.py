"""A mixture of experts. No size here depends on the routing, so a CUDA graph can hold it all.

A token has a place for each expert that it chooses: `token * TOP_K` and those after it.
"""

import triton
import triton.language as tl

from octavo_kernels.triton.kernels.quantized import Fields, dequantize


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
    group = tl.program_id(0)
    count = 0
    for start in range(0, num_ids, TILE):
        index = start + tl.arange(0, TILE)
        is_member = tl.load(ids + index, index < num_ids, other=-1) == group
        before = count + tl.cumsum(is_member.to(tl.int32), axis=0) - 1
        tl.store(members + group.to(tl.int64) * capacity + before, index, is_member)
        count += tl.sum(is_member.to(tl.int32))
    tl.store(counts + group, count)


@triton.jit(do_not_specialize=["capacity"])
def multiply_experts(
    output: tl.tensor,
    x: tl.tensor,
    plain: tl.tensor,  # [experts, outputs, inputs]; None if they are quantised
    quantized: Fields,  # of all the experts' rows, end to end
    order: tl.tensor,  # [experts, stored inputs], or None: each one's `QuantizedWeight.order`
    experts: tl.tensor,  # their ids
    members: tl.tensor,
    counts: tl.tensor,
    capacity: int,
    SIZES: tl.constexpr,
    INPUT_STRIDE: tl.constexpr,
    OUTPUT_STRIDE: tl.constexpr,
    PLACES_PER_INPUT: tl.constexpr,
    ROW_TILE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Computes a tile of one expert's outputs, for all its places. An unused one reads nothing."""
    outputs: tl.constexpr = SIZES.outputs
    inputs: tl.constexpr = SIZES.inputs
    index = tl.program_id(1).to(tl.int64)
    expert = tl.load(experts + index).to(tl.int64)
    count = tl.load(counts + expert)
    column = tl.program_id(0) * TILE + tl.arange(0, TILE)
    weight_rows = index * outputs + tl.minimum(column, outputs - 1)
    for first in range(0, count, ROW_TILE):
        member = first + tl.arange(0, ROW_TILE)
        place = tl.load(members + expert * capacity + tl.minimum(member, count - 1)).to(tl.int64)
        x_rows = x + (place // PLACES_PER_INPUT * INPUT_STRIDE)[:, None]
        acc = tl.zeros([ROW_TILE, TILE], tl.float32)
        for start in range(0, inputs, TILE):
            k = start + tl.arange(0, TILE)[None, :]
            if order is None:
                x_tile = tl.load(x_rows + k, k < inputs, other=0.0)
            else:
                source = tl.load(order + index * inputs + k, k < inputs, other=-1)
                x_tile = tl.load(x_rows + source, source >= 0, other=0.0)
            if plain is None:
                tile = dequantize(quantized, weight_rows, start, SIZES, TILE).to(x_tile.dtype)
            else:
                tile = tl.load(plain + weight_rows[:, None] * inputs + k, k < inputs, other=0.0)
            acc = tl.dot(x_tile, tl.trans(tile), acc, input_precision="ieee")
        is_output = (member < count)[:, None] & (column < outputs)[None, :]
        tl.store(output + place[:, None] * OUTPUT_STRIDE + column[None, :], acc, is_output)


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
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * TILE + tl.arange(0, TILE)
    acc = tl.zeros([TILE], tl.float32)
    for k in range(TOP_K):
        place = token * TOP_K + k
        own = tl.load(by_place + place * WIDTH + column, column < WIDTH, other=0.0)
        acc += own.to(tl.float32) * tl.load(weights + place)
    tl.store(output + token * WIDTH + column, acc, column < WIDTH)
