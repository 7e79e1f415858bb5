// Attention's two products for a few rows in float32, as in decoding.
#pragma once

#include "softmax.h"

namespace octavo {
namespace {

constexpr int kMaxVectors = 4;  // of sums for each row

// sums[r][v] += factors[r * row_stride] * column(v). The loop order keeps the smaller of the two
// operands in registers.
template <int Rows, int Vectors, class Column>
OCTAVO_INLINE void add_outer_product(Vec (&sums)[Rows][Vectors], const float* factors,
                                     size_t row_stride, const Column& column) {
  Vec columns[Vectors];
  OCTAVO_UNROLL
  for (int i = 0; i < Rows * Vectors; ++i) {
    const int r = Rows > Vectors ? i / Vectors : i % Rows;
    const int v = Rows > Vectors ? i % Vectors : i / Rows;
    if (r == 0) columns[v] = column(v);
    sums[r][v] = multiply_add(broadcast(factors[r * row_stride]), columns[v], sums[r][v]);
  }
}

// A span's keys and values, read where they lie in their blocks: so few rows would not repay a
// copy. It has PackedSpan's methods, and gives the same bits.
template <class Cached>
class PagedSpan {
 public:
  using Input = float;
  static constexpr int kTileRows = Multiplier<float>::kRows;
  static constexpr int kRows = 2 * kTileRows;

  PagedSpan(const Attention& a, const AttentionTile& tile, CachePrefetcher& prefetcher)
      : a(a), tile(tile), prefetcher(prefetcher) {}

  void move_to(int start, Range range) {
    num_runs = num_key_vectors = 0;
    for_each_run<Cached>(a, tile, range, [&](Run<Cached> run) {
      run.position -= start;
      runs[num_runs++] = run;
      for (int i = 0; i < run.count; i += kLanes)
        key_vectors[num_key_vectors++] = {run.keys + i, run.position + i};
    });
    for (int i = 0; i < kMaxVectors; ++i)
      key_vectors[num_key_vectors + i] = key_vectors[num_key_vectors - 1];
  }

  void score(const float* queries, size_t query_stride, int rows, Range, float* scores,
             size_t score_stride) {
    for_each_fixed_tile(rows, [&](int first, auto count) {
      for (int i = 0; i < num_key_vectors; i += kVectors<count.value>) {
        score_vectors<count.value>(queries + first * query_stride, query_stride, key_vectors + i,
                                   scores + first * score_stride, score_stride);
      }
    });
  }

  void add_values(const float* weights, size_t weight_stride, int rows, Range, float* outputs,
                  size_t output_stride) {
    const int group = ceil_div(kPositionsInL1, a.block_size);
    for_each_fixed_tile(rows, [&](int first, auto count) {
      for (int i = 0; i < num_runs; i += group) {
        for (int column = 0; column < a.head_size; column += kVectors<count.value> * kLanes) {
          add_value_vectors<count.value>(weights + first * weight_stride, weight_stride, runs + i,
                                         runs + minimum(i + group, num_runs), column,
                                         outputs + first * output_stride + column, output_stride);
        }
      }
    });
  }

 private:
  static constexpr int kPositionsInL1 = 64;  // whose values are summed before the next ones
  // The vectors of sums that each of `Rows` rows keeps in registers.
  template <int Rows>
  static constexpr int kVectors = kHasFma && Rows <= kTileRows / 2 ? kMaxVectors : 2;

  // The keys of up to kLanes consecutive positions in one block, which are scored as one vector.
  // Lanes past the end of a run score garbage, which the next vector or the mask overwrites.
  struct KeyVector {
    const Cached* keys;
    int position;
  };

  template <class Body>
  static OCTAVO_INLINE void for_each_fixed_tile(int rows, const Body& body) {
    for_each_tile<kTileRows>(rows, [&](int first, int count) {
      dispatch_constant<kTileRows>(count, [&](auto constant) { body(first, constant); });
    });
  }

  template <int Rows, int Vectors = kVectors<Rows>>
  OCTAVO_NOINLINE void score_vectors(const float* queries, size_t query_stride,
                                     const KeyVector* first, float* scores, size_t score_stride) {
    const size_t stride = a.block_size;
    const size_t size = a.head_size;
    CachePrefetcher ahead = prefetcher;
    Vec sums[Rows][Vectors];
    for_each_sum<Rows, Vectors>([&](int r, int v) { sums[r][v] = Vec{}; });
    _Pragma("GCC unroll 2") for (size_t i = 0; i < size; ++i) {
      ahead.step<Vectors * kLanes * sizeof(Cached)>(i);
      add_outer_product(sums, queries + i, query_stride,
                        [&](int v) { return load(first[v].keys + i * stride); });
    }
    for_each_sum<Rows, Vectors>(
        [&](int r, int v) { store(scores + r * score_stride + first[v].position, sums[r][v]); });
    prefetcher = ahead;
  }

  template <int Rows, int Vectors = kVectors<Rows>>
  OCTAVO_NOINLINE void add_value_vectors(const float* weights, size_t weight_stride,
                                         const Run<Cached>* run, const Run<Cached>* end, int column,
                                         float* outputs, size_t output_stride) {
    const size_t size = a.head_size;
    const auto address = [=](int r, int v) { return outputs + r * output_stride + v * kLanes; };
    CachePrefetcher ahead = prefetcher;
    Vec sums[Rows][Vectors];
    for_each_sum<Rows, Vectors>([&](int r, int v) { sums[r][v] = load(address(r, v)); });
    for (; run < end; ++run) {
      const Cached* value = run->values + column;
      const size_t stop = run->position + run->count;
      for (size_t i = run->position; i < stop; ++i, value += size) {
        ahead.step<Vectors * kLanes * sizeof(Cached)>(i);
        add_outer_product(sums, weights + i, weight_stride,
                          [&](int v) { return load(value + v * kLanes); });
      }
    }
    for_each_sum<Rows, Vectors>([&](int r, int v) { store(address(r, v), sums[r][v]); });
    prefetcher = ahead;
  }

  const Attention& a;
  const AttentionTile& tile;
  CachePrefetcher& prefetcher;
  int num_runs, num_key_vectors;
  Run<Cached> runs[kSpan];  // their positions are counted from the span's start
  KeyVector key_vectors[kSpan + kMaxVectors];
};

}  // namespace
}  // namespace octavo
