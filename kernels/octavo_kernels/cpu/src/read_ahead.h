// Fetches a list of cache blocks ahead of their use.
#pragma once

#include "simd.h"

namespace octavo {
namespace {

// A block is too short for the processor's own prefetcher. Memory delivers the most when it is
// asked for a line of each of several blocks in turn, and without a pause.
struct ReadAhead {
  static constexpr int kBlocks = 4, kLineBytes = 64;
  const char *const *blocks, *const *end;
  size_t block_bytes, offset = 0;

  // Keeps pace with a loop that would read `Bytes` in each turn.
  template <int Bytes>
  OCTAVO_INLINE void pace(size_t turn) {
    if (turn % greater(1, kBlocks * kLineBytes / Bytes) || blocks >= end) return;
    OCTAVO_UNROLL
    for (int i = 0; i < kBlocks; ++i) __builtin_prefetch(blocks[i] + offset);
    if ((offset += kLineBytes) >= block_bytes) offset = 0, blocks += kBlocks;
  }
};

// For blocks that have just been read.
struct NoReadAhead {
  template <int Bytes>
  OCTAVO_INLINE void pace(size_t) {}
};

}  // namespace
}  // namespace octavo
