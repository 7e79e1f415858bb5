"""Norms, activations and the batch-invariant matrix product. All compute in float32."""

import triton
import triton.language as tl


@triton.jit
def add_and_norm(
    output: tl.tensor,
    residual: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    epsilon: float,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    column = tl.arange(0, TILE)
    at, inside = tl.program_id(0).to(tl.int64) * WIDTH + column, column < WIDTH
    x = tl.load(residual + at, inside, other=0.0)
    if update is not None:
        x = (x.to(tl.float32) + tl.load(update + at, inside, other=0.0).to(tl.float32)).to(x.dtype)
        tl.debug_barrier()  # several warps may read one column of a narrow row
        tl.store(residual + at, x, inside)
    x = x.to(tl.float32)
    if bias is not None:
        x = tl.where(inside, x - tl.sum(x) / WIDTH, 0.0)
    y = x * tl.rsqrt(tl.sum(x * x) / WIDTH + epsilon) * tl.load(weight + column, inside)
    if bias is not None:
        y += tl.load(bias + column, inside)
    tl.store(output + at, y, inside)


@triton.jit
def activate(
    output: tl.tensor,
    inputs: tl.tensor,  # if GATED, a row is the gate and then what it multiplies
    WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    source = inputs + row * WIDTH * (1 + GATED) + column
    x = tl.load(source, column < WIDTH, other=0.0).to(tl.float32)
    if ACTIVATION == "relu":
        x = tl.maximum(x, 0.0)
    elif ACTIVATION == "silu":
        x *= tl.sigmoid(x)
    elif ACTIVATION == "gelu":
        x *= 0.5 + 0.5 * tl.erf(x * 0.70710678)
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh u) / 2 is the sigmoid of 2u
        x *= tl.sigmoid(1.59576912 * (x + 0.044715 * x * x * x))
    if GATED:
        x *= tl.load(source + WIDTH, column < WIDTH, other=0.0).to(tl.float32)
    tl.store(output + row * WIDTH + column, x, column < WIDTH)


@triton.jit(do_not_specialize=["num_rows"])
def multiply(
    output: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    num_rows: int,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """One tile shape for every batch, and no split of the inputs, so a row's bits never vary."""
    row = (tl.program_id(0) * TILE + tl.arange(0, TILE)).to(tl.int64)[:, None]
    column = (tl.program_id(1) * TILE + tl.arange(0, TILE)).to(tl.int64)[None, :]
    sums = tl.zeros([TILE, TILE], tl.float32)
    for start in range(0, INPUTS, TILE):
        k = start + tl.arange(0, TILE)
        across, down = k[None, :], k[:, None]
        left = tl.load(x + row * INPUTS + across, (row < num_rows) & (across < INPUTS), other=0.0)
        right = tl.load(
            weight + column * INPUTS + down, (column < OUTPUTS) & (down < INPUTS), other=0.0
        )
        sums = tl.dot(left, right, sums, input_precision="ieee")
    if bias is not None:
        sums += tl.load(bias + column, column < OUTPUTS).to(tl.float32)
    tl.store(output + row * OUTPUTS + column, sums, (row < num_rows) & (column < OUTPUTS))
