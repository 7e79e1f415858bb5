// Software prefetching, of weights and of the KV cache.
//
// A core reads memory fastest from several pages at once, because the hardware prefetches within
// each page by itself. So these classes take one cache line from each of about kStreams pages in
// turn.
#pragma once

#include "kernels.h"
#include "simd.h"

namespace octavo {
namespace {

constexpr int kLineBytes = 64;

// Prefetches a short range that is about to be used.
OCTAVO_INLINE void prefetch(const void* from, size_t bytes = 1) {
  for (size_t i = 0; i < bytes; i += kLineBytes)
    __builtin_prefetch(static_cast<const char*>(from) + i);
}

OCTAVO_INLINE void prefetch_to_l2(const char* line) { __builtin_prefetch(line, 0, 2); }

// Prefetches one long range, spread over a number of calls.
class RangePrefetcher {
 public:
  RangePrefetcher(const char* from, int bytes, int calls)
      : from(from), pages_left(ceil_div(bytes, kPageBytes)) {
    const int bands = maximum(1, (pages_left + kStreams / 2) / kStreams);
    streams = ceil_div(pages_left, bands);
    rounds_per_call = ceil_div(bands * kPageBytes / kLineBytes, calls);
  }

  OCTAVO_INLINE void operator()() {
    for (int round = 0; round < rounds_per_call && pages_left > 0; ++round) {
      for (int i = 0; i < minimum(streams, pages_left); ++i)
        prefetch_to_l2(from + i * kPageBytes + offset);
      offset = (offset + kLineBytes) % kPageBytes;
      if (offset == 0) {
        from += streams * kPageBytes;
        pages_left -= streams;
      }
    }
  }

 private:
  const char* from;
  int pages_left, streams, rounds_per_call;
  unsigned offset = 0;  // within each of the current pages
};

// Prefetches the KV cache for one tile, a fixed lead ahead of the tile's reads. In a decode step,
// each tile thus prefetches the first pages of the next tile.
class CachePrefetcher {
 public:
  CachePrefetcher(const Attention& a, const AttentionTile& tile, int first_position)
      : cache(static_cast<const char*>(a.cache)),
        page_bytes(a.pages.bytes),
        pages(ahead_of(a, tile, first_position)),
        end(pages) {}

  // Finishes the prefetches that are due, and then moves the limit on, for reads up to `position`.
  void extend(const Attention& a, const AttentionTile& tile, int position) {
    catch_up();
    end = ahead_of(a, tile, position);
  }

  void catch_up() {
    while (pages < end) step<kStreams * kLineBytes>(0);
  }

  // Call this in each iteration of a loop that reads `Bytes` per iteration, to prefetch at that
  // rate.
  template <int Bytes>
  OCTAVO_INLINE void step(size_t iteration) {
    if (iteration % maximum(1, kStreams * kLineBytes / Bytes) || pages >= end) return;
    OCTAVO_UNROLL
    for (int i = 0; i < kStreams; ++i) prefetch_to_l2(cache + offset + pages[i]);
    offset += kLineBytes;
    if (offset >= page_bytes) {
      offset = 0;
      pages += kStreams;
    }
  }

 private:
  static const size_t* ahead_of(const Attention& a, const AttentionTile& tile, int position) {
    const size_t read = tile.first_page + ceil_div(position, a.block_size) * a.pages.per_block;
    return a.pages.offsets + (read + a.pages.lead + kStreams - 1) / kStreams * kStreams;
  }

  const char* cache;
  size_t page_bytes;
  const size_t* pages;  // the next kStreams pages to prefetch
  const size_t* end;
  size_t offset = 0;  // within each of those pages
};

}  // namespace
}  // namespace octavo
