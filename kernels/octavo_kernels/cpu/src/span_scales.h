// The scales of an int8 KV cache, for one span of attention.
//
// The products run directly on the int8 codes. A key's scale then multiplies that key's scores, and
// a value's scale multiplies that value's weights.
#pragma once

#include "kv_cache.h"

namespace octavo {
namespace {

// Other caches have no scales.
template <class Cached>
struct SpanScales {
  void move_to(const Attention&, const AttentionTile&, int, Range) {}
  void scale_scores(float*, size_t, int, Range) const {}
  void scale_weights(void*, size_t, int, Range) const {}
};

template <>
class SpanScales<int8_t> {
 public:
  // Moves to the span at `start`. The tile attends to the positions in `range`.
  void move_to(const Attention& a, const AttentionTile& tile, int start, Range range) {
    for_each_run<int8_t>(a, tile, range, [&](const Run<int8_t>& run) {
      const size_t offset = run.position % a.block_size;
      const int8_t* from = run.keys - offset + scale_offset(a, offset);
      // What this copies past a run's end is overwritten by the next run, or is masked.
      for (int i = 0; i < run.count; i += kLanes) {
        const size_t to = run.position - start + i;
        store(keys + to, read_as<Vec>(from + i * sizeof(float)));
        store(values + to, read_as<Vec>(from + (a.block_size + i) * sizeof(float)));
      }
    });
  }

  // Here and below, `range` is counted from the span's start.
  void scale_scores(float* scores, size_t stride, int rows, Range range) const {
    scale(scores, stride, rows, range, keys);
  }

  void scale_weights(float* weights, size_t stride, int rows, Range range) const {
    scale(weights, stride, rows, range, values);
  }

 private:
  static void scale(float* x, size_t stride, int rows, Range range, const float* scales) {
    for (int r = 0; r < rows; ++r, x += stride) {
      for (int i = range.begin & -kLanes; i < range.end; i += kLanes)
        store(x + i, load(x + i) * load(scales + i));
    }
  }

  float keys[kSpan + kLanes] = {};
  float values[kSpan + kLanes] = {};
};

}  // namespace
}  // namespace octavo
