// Software prefetching of KV cache blocks, for attention.
#pragma once

#include "simd.h"

namespace octavo {
namespace {

// Prefetches a list of blocks, kBlocks at a time, one cache line of each in turn. A block is too
// short for the hardware prefetcher, and several steady streams get the most memory bandwidth.
struct BlockPrefetcher {
  static constexpr int kBlocks = 4;
  static constexpr int kLineBytes = 64;
  const char* const* blocks;  // the next kBlocks to prefetch
  const char* const* end;
  size_t block_bytes;
  size_t offset = 0;  // within each of those blocks

  // Call this in each iteration of a loop that reads `Bytes` a time. It prefetches at that rate.
  template <int Bytes>
  OCTAVO_INLINE void step(size_t iteration) {
    if (iteration % maximum(1, kBlocks * kLineBytes / Bytes) || blocks >= end) return;
    OCTAVO_UNROLL
    for (int i = 0; i < kBlocks; ++i) __builtin_prefetch(blocks[i] + offset);
    offset += kLineBytes;
    if (offset >= block_bytes) {
      offset = 0;
      blocks += kBlocks;
    }
  }
};

// Does nothing: for blocks that are already in the processor's cache.
struct NoPrefetcher {
  template <int Bytes>
  OCTAVO_INLINE void step(size_t) {}
};

}  // namespace
}  // namespace octavo
