"""Runs a back end's attention over random sequences."""

import random

import torch

from octavo_common.integers import cdiv
from octavo_kernels.interface.cache import AttentionLayer, CacheShape, Heads, window_of
from tests.support import backends


def cache_shape(num_layers, num_heads, num_kv_heads, head_size, *kv_groups):
    return CacheShape((Heads(num_heads, num_kv_heads, head_size),) * num_layers, *kv_groups)


def fill_with_nans(cache):
    """In an int8 cache, four bytes of -1 are a scale of NaN."""
    cache.blocks.fill_(torch.nan if cache.blocks.is_floating_point() else -1)


def attend(
    backend,
    shape,
    block_size,
    ends,
    *,
    rotate=True,
    window=0,
    norms=False,
    num_blocks=None,
    **settings,
):
    """Runs the same sequences in the given chunks, over shuffled blocks that start as NaN."""
    generator, lengths = torch.Generator().manual_seed(0), ends[-1]
    heads = shape.layers[-1]
    width = AttentionLayer(0, 1, **settings).columns(heads).width
    qkv = [torch.randn(length, width, generator=generator) for length in lengths]
    angles = torch.rand(max(lengths), heads.head_size // 2, generator=generator) * 6
    rotary = torch.cat([angles.cos(), angles.sin()], dim=1).to(backend.device) if rotate else None
    weights = torch.randn(2, heads.head_size, generator=generator).to(backend.device)
    layer = AttentionLayer(
        len(shape.layers) - 1, 0.2, rotary, window, weights if norms else None, 1e-6, **settings
    )

    each = cdiv(max(lengths), block_size)
    cache = backend.kv_cache(shape, num_blocks or each * len(lengths), block_size)
    if not num_blocks:
        fill_with_nans(cache)
    blocks = list(range(num_blocks or each * len(lengths))[-each * len(lengths) :])
    random.Random(block_size).shuffle(blocks)

    done, outputs = [0] * len(lengths), [[] for _ in lengths]
    for step in ends:
        active = [s for s, end in enumerate(step) if end > done[s]]
        chunks = [(blocks[s * each :], done[s], step[s]) for s in active]
        rows = torch.cat([qkv[s][done[s] : step[s]] for s in active])
        attention = cache.attention(backends.batch(cache, chunks))
        result = attention(layer, backends.activations(backend, rows)).cpu()
        for s, part in zip(active, result.split([b - a for _, a, b in chunks]), strict=True):
            outputs[s].append(part)
        done = step
    return torch.cat([part for parts in outputs for part in parts])


def attend_over_random_cache(backend, shape, chunks, *, in_float32=False, one_tile=False):
    """One step of (start, end) for each sequence, whose earlier keys and values are just written.

    Scores are spread widely, so that a few keys decide each output and none can be lost unnoticed.
    The last two settings are for the triton back end.
    """
    generator = torch.Generator().manual_seed(0)
    each = cdiv(max(end for _, end in chunks), 16)
    cache = backend.kv_cache(shape, each * len(chunks), 16)
    heads = shape.layers[0]
    if one_tile:
        cache.kernels[heads].tiles = cache.kernels[heads].tiles._replace(prefill=None)
    fill_with_nans(cache)
    tables = torch.randperm(each * len(chunks), generator=generator).view(len(chunks), -1)
    for table, (start, _) in zip(tables, chunks, strict=True):
        slots = (16 * table[:, None] + torch.arange(16)).flatten()[:start]
        both = torch.randn(2, start, heads.num_kv_heads, heads.head_size, generator=generator)
        cache.write(0, slots.to(backend.device), *both.to(backend.device))
    batch = backends.batch(cache, [(t, *c) for t, c in zip(tables.tolist(), chunks, strict=True)])
    width = (heads.num_heads + 2 * heads.num_kv_heads) * heads.head_size
    qkv = backends.activations(
        backend, torch.randn(len(batch.positions), width, generator=generator)
    )
    layer = AttentionLayer(0, 0.3, window=window_of(shape.kv_groups[0]))
    return cache.attention(batch, *[torch.float32] * in_float32)(layer, qkv).cpu()
