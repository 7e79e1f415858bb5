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
def norm_section(
    x: tl.tensor,
    weights: tl.tensor,
    starts: tl.tensor,  # int32 [sections + 1]
    epsilon: float,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Replaces one section of one row with its RMS norm."""
    await_previous_kernel()
    start = tl.load(starts + tl.program_id(1))
    size = tl.load(starts + tl.program_id(1) + 1) - start
    mask = tl.arange(0, TILE) < size
    column = start + tl.arange(0, TILE)
    section = x + tl.program_id(0).to(tl.int64) * WIDTH + column
    values = tl.load(section, mask, other=0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(values * values) / size + epsilon)
    tl.store(section, values * scale * tl.load(weights + column, mask), mask)


@triton.jit
def pointwise(
    output: tl.tensor,
    x: tl.tensor,
    factors: tl.tensor,
    scale: float,
    WIDTH: tl.constexpr,
    STRIDES: tl.constexpr,  # of the rows of `x`, of its columns, and of the rows of `factors`
    ACTIVATION: tl.constexpr,
    ADDS: tl.constexpr,  # whether `output` holds an addend
    TILE: tl.constexpr,
) -> None:
    """Computes a tile of one row of a `Pointwise` layer."""
    await_previous_kernel()
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * TILE + tl.arange(0, TILE)
    mask = column < WIDTH
    values = tl.load(x + row * STRIDES[0] + column * STRIDES[1], mask, other=0.0)
    up = None if factors is None else tl.load(factors + row * STRIDES[2] + column, mask, other=0.0)
    results = activated(values, up, ACTIVATION).to(tl.float32)
    if ADDS:
        results += tl.load(output + row * WIDTH + column, mask, other=0.0).to(tl.float32)
    tl.store(output + row * WIDTH + column, scale * results, mask)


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
    elif ACTIVATION == "sigmoid":
        x = tl.sigmoid(x)
    elif ACTIVATION == "tanh":
        x = 2 * tl.sigmoid(2 * x) - 1
    elif ACTIVATION == "clamped_silu":
        x = tl.where(x > 7.0, 7.0, x)
        x *= tl.sigmoid(1.702 * x)
    if up is not None:
        factor = up.to(tl.float32)
        if ACTIVATION == "clamped_silu":
            factor = 1 + tl.where(factor > 7.0, 7.0, tl.where(factor < -7.0, -7.0, factor))
        x *= factor
    return x.to(values.dtype)
