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
    """Adds `update` to one row of `residual` in place, and writes the row's norm to `output`.

    It is a layer norm if there is a bias, and otherwise an RMS norm.
    """
    column = tl.arange(0, TILE)
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + column
    mask = column < WIDTH
    x = tl.load(residual + offsets, mask, other=0.0)
    if update is not None:
        added = tl.load(update + offsets, mask, other=0.0)
        x = (x.to(tl.float32) + added.to(tl.float32)).to(x.dtype)
        tl.debug_barrier()  # several warps may read one column of a narrow row
        tl.store(residual + offsets, x, mask)
    x = x.to(tl.float32)
    if bias is not None:
        x = tl.where(mask, x - tl.sum(x) / WIDTH, 0.0)
    y = x * tl.rsqrt(tl.sum(x * x) / WIDTH + epsilon) * tl.load(weight + column, mask)
    if bias is not None:
        y += tl.load(bias + column, mask)
    tl.store(output + offsets, y, mask)


@triton.jit
def activate(
    output: tl.tensor,
    inputs: tl.tensor,  # if GATED, a row is the gate and then the up projection
    WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Applies the activation to a tile of one row. If GATED, multiplies by the up projection."""
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * TILE + tl.arange(0, TILE)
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
    """Computes one tile of `x @ weight.T + bias`.

    It is batch-invariant, because the tile shape is fixed and there is no split-K.
    """
    row = (tl.program_id(0) * TILE + tl.arange(0, TILE)).to(tl.int64)[:, None]
    column = (tl.program_id(1) * TILE + tl.arange(0, TILE)).to(tl.int64)[None, :]
    acc = tl.zeros([TILE, TILE], tl.float32)
    for start in range(0, INPUTS, TILE):
        k = start + tl.arange(0, TILE)
        k_row = k[None, :]
        k_column = k[:, None]
        x_tile = tl.load(x + row * INPUTS + k_row, (row < num_rows) & (k_row < INPUTS), other=0.0)
        weight_tile = tl.load(
            weight + column * INPUTS + k_column, (column < OUTPUTS) & (k_column < INPUTS), other=0.0
        )
        acc = tl.dot(x_tile, weight_tile, acc, input_precision="ieee")
    if bias is not None:
        acc += tl.load(bias + column, column < OUTPUTS).to(tl.float32)
    tl.store(output + row * OUTPUTS + column, acc, (row < num_rows) & (column < OUTPUTS))
