"""The cpu back end takes the page faults of a step's new KV blocks before its kernels run."""

import ctypes
import mmap

import torch

from tests.support import backends
from tests.support.attention import cache_shape

SHAPE = cache_shape(3, 2, 2, 64)
BLOCK_SIZE = 16


def is_resident(tensor):
    page = ctypes.c_void_p(tensor.data_ptr() & -mmap.PAGESIZE)
    flags = (ctypes.c_ubyte * 1)()
    assert ctypes.CDLL(None).mincore(page, ctypes.c_size_t(1), flags) == 0
    return bool(flags[0] & 1)


def test_only_the_step_s_blocks_take_memory_in_every_layer_and_head():
    cache = backends.make("portable", threads=2).kv_cache(SHAPE, 4096, BLOCK_SIZE)

    def resident(block):
        return {is_resident(head) for layer in cache.blocks[block] for head in layer}

    # They are megabytes apart, so no two share a huge page.
    assert resident(500) == resident(3500) == {False}
    cache.attention(backends.batch(cache, [([3500, 500], 0, BLOCK_SIZE + 1)]))
    assert resident(500) == resident(3500) == {True}
    assert resident(2000) == {False}


def test_a_block_that_was_copied_or_swapped_in_keeps_its_bytes():
    cache = backends.make("portable", threads=2).kv_cache(SHAPE, 4, BLOCK_SIZE)
    stored = cache.blocks.view(torch.uint8).random_(generator=torch.Generator().manual_seed(0))
    before = stored.clone()
    cache.attention(backends.batch(cache, [([2], 5, 6), ([3, 0], 0, BLOCK_SIZE + 1)]))
    assert torch.equal(stored, before)
