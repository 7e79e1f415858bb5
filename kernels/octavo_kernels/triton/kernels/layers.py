"""Norms and activations, which compute in float32."""

import triton
import triton.language as tl

from octavo_kernels.triton.kernels.ordering import await_previous_kernel, prefetch, starts_early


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
    if starts_early() and tl.program_id(0) == 0:
        prefetch(weight, WIDTH, TILE)
    await_previous_kernel()
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + column
    mask = column < WIDTH
    scales = tl.load(weight + column, mask)
    x = tl.load(residual + offsets, mask, other=0.0)
    if update is not None:
        added = tl.load(update + offsets, mask, other=0.0)
        x = (x.to(tl.float32) + added.to(tl.float32)).to(x.dtype)
        tl.debug_barrier()  # several warps may read one column of a narrow row
        tl.store(residual + offsets, x, mask)
    x = x.to(tl.float32)
    if bias is not None:
        x = tl.where(mask, x - tl.sum(x) / WIDTH, 0.0)
    y = x * tl.rsqrt(tl.sum(x * x) / WIDTH + epsilon) * scales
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
    """Activates a tile of one row, for a product that could not fuse its activation."""
    await_previous_kernel()
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * TILE + tl.arange(0, TILE)
    source = inputs + row * WIDTH * (1 + GATED) + column
    up = tl.load(source + WIDTH, column < WIDTH, other=0.0) if GATED else None
    results = activated(tl.load(source, column < WIDTH, other=0.0), up, ACTIVATION)
    tl.store(output + row * WIDTH + column, results, column < WIDTH)


@triton.jit
def activated(values: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """The activation of `values`, times any up projection."""
    x = values.to(tl.float32)
    if ACTIVATION == "relu":
        x = tl.maximum(x, 0.0)
    elif ACTIVATION == "silu":
        x *= tl.sigmoid(x)
    elif ACTIVATION == "gelu":
        x *= 0.5 + 0.5 * tl.erf(x * 0.70710678)
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh u) / 2 is the sigmoid of 2u
        x *= tl.sigmoid(1.59576912 * (x + 0.044715 * x * x * x))
    if up is not None:
        x *= up.to(tl.float32)
    return x.to(values.dtype)
