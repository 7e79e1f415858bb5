// Software prefetching, of weights and of KV cache blocks.
#pragma once

#include "simd.h"

namespace octavo {
namespace {

constexpr int kLineBytes = 64;
#ifndef LOC
#define LOC 3
#endif

template <int Bytes>
OCTAVO_INLINE void prefetch_lines(const char* from) {
  OCTAVO_UNROLL
  for (int i = 0; i < Bytes; i += kLineBytes) __builtin_prefetch(from + i, 0, LOC);
}

// Prefetches a list of blocks, kBlocks at a time, one cache line of each in turn. A block is too
// short for the hardware prefetcher, and several steady streams get the most memory bandwidth.
struct BlockPrefetcher {
  static constexpr int kBlocks = 4;
  const char* const* blocks;  // the next kBlocks to prefetch
  const char* const* end;
  size_t block_bytes;
  size_t offset = 0;  // within each of those blocks

  // Call this in each iteration of a loop that reads `Bytes` a time. It prefetches at that rate.
  template <int Bytes>
  OCTAVO_INLINE void step(size_t iteration) {
    if (iteration % maximum(1, kBlocks * kLineBytes / Bytes) || blocks >= end) return;
    OCTAVO_UNROLL
    for (int i = 0; i < kBlocks; ++i) prefetch_lines<1>(blocks[i] + offset);
    offset += kLineBytes;
    if (offset >= block_bytes) {
      offset = 0;
      blocks += kBlocks;
    }
  }
};

}  // namespace
}  // namespace octavo
