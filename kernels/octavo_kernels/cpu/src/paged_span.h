// Attention's two products for a few rows, as in decoding.
#pragma once

#include "softmax.h"

namespace octavo {
namespace {

constexpr int kMaxVectors = 4;  // of sums for each row

// sums[r][v] += factors[r * row_stride] * column(v). The loop order keeps the smaller of the two
// operands in registers.
template <int Rows, int Vectors, class Input, class Column>
OCTAVO_INLINE void add_outer_product(Vec (&sums)[Rows][Vectors], const Input* factors,
                                     size_t row_stride, const Column& column) {
  decltype(column(0)) columns[Vectors];
  OCTAVO_UNROLL
  for (int i = 0; i < Rows * Vectors; ++i) {
    const int r = Rows > Vectors ? i / Vectors : i % Rows;
    const int v = Rows > Vectors ? i % Vectors : i / Rows;
    if (r == 0) columns[v] = column(v);
    sums[r][v] = multiply_add(broadcast(factors[r * row_stride]), columns[v], sums[r][v]);
  }
}

// A span's keys and values, read directly from their blocks, because a few rows would not repay a
// copy. The class has PackedSpan's methods, and gives the same bits.
template <class Cached>
class PagedSpan {
 public:
  using Input = InputFor<Cached>;
  static constexpr int kTileRows = Multiplier<Input>::kRows;
  static constexpr int kRows = 2 * kTileRows;

  PagedSpan(const Attention& a, const AttentionTile& tile, CachePrefetcher& prefetcher)
      : a(a),
        tile(tile),
        prefetcher(prefetcher),
        zeros(scratch<Cached>(Scratch::zeros, round_up(a.head_size, kMaxVectors * kLanes))) {}

  void move_to(int start, Range range) {
    positions = list_values<kPer>(a, tile, start, range, zeros, values);
    num_key_vectors = 0;
    for_each_run<Cached>(a, tile, range, [&](const Run<Cached>& run) {
      for (int i = 0; i < run.count; i += kLanes)
        key_vectors[num_key_vectors++] = {run.keys + i, run.position - start + i};
    });
    for (int i = 0; i < kMaxVectors; ++i)
      key_vectors[num_key_vectors + i] = key_vectors[num_key_vectors - 1];
  }

  void score(const Input* queries, size_t query_stride, int rows, Range, float* scores,
             size_t score_stride) {
    for_each_fixed_tile(rows, [&](int first, auto count) {
      for (int i = 0; i < num_key_vectors; i += kVectors<count.value>) {
        score_vectors<count.value>(queries + first * query_stride, query_stride, key_vectors + i,
                                   scores + first * score_stride, score_stride);
      }
    });
  }

  void add_values(const Input* weights, size_t weight_stride, int rows, Range, float* outputs,
                  size_t output_stride) {
    for_each_fixed_tile(rows, [&](int first, auto count) {
      for (int i = positions.begin; i < positions.end; i += kPositionsInL1) {
        const Range range{i, minimum(i + kPositionsInL1, positions.end)};
        for (int column = 0; column < a.head_size; column += kVectors<count.value> * kLanes) {
          add_value_vectors<count.value>(weights + first * weight_stride, weight_stride, range,
                                         column, outputs + first * output_stride + column,
                                         output_stride);
        }
      }
    });
  }

 private:
  static constexpr int kPer = kValuesIn<Input>;
  static constexpr int kVectorBytes = kLanes * kPer * sizeof(Cached);
  static constexpr int kPositionsInL1 = 64;  // values are summed in runs of this many positions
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
  OCTAVO_NOINLINE void score_vectors(const Input* queries, size_t query_stride,
                                     const KeyVector* first, float* scores, size_t score_stride) {
    const size_t stride = a.block_size;
    const size_t depth = a.head_size / kPer;
    CachePrefetcher ahead = prefetcher;
    Vec sums[Rows][Vectors];
    for_each_sum<Rows, Vectors>([&](int r, int v) { sums[r][v] = Vec{}; });
    _Pragma("GCC unroll 2") for (size_t i = 0; i < depth; ++i) {
      ahead.step<Vectors * kVectorBytes>(i);
      add_outer_product(sums, queries + i, query_stride, [&](int v) {
        const Cached* row = first[v].keys + i * kPer * stride;
        return load_interleaved(row, row + stride);
      });
    }
    for_each_sum<Rows, Vectors>(
        [&](int r, int v) { store(scores + r * score_stride + first[v].position, sums[r][v]); });
    prefetcher = ahead;
  }

  template <int Rows, int Vectors = kVectors<Rows>>
  OCTAVO_NOINLINE void add_value_vectors(const Input* weights, size_t weight_stride, Range range,
                                         size_t column, float* outputs, size_t output_stride) {
    const auto address = [=](int r, int v) { return outputs + r * output_stride + v * kLanes; };
    CachePrefetcher ahead = prefetcher;
    Vec sums[Rows][Vectors];
    for_each_sum<Rows, Vectors>([&](int r, int v) { sums[r][v] = load(address(r, v)); });
    for (size_t i = range.begin / kPer, end = range.end / kPer; i < end; ++i) {
      ahead.step<Vectors * kVectorBytes>(i);
      const Cached* row = values[i * kPer] + column;
      const Cached* next_row = values[i * kPer + kPer - 1] + column;
      add_outer_product(sums, weights + i, weight_stride, [&](int v) {
        return load_interleaved(row + v * kLanes, next_row + v * kLanes);
      });
    }
    for_each_sum<Rows, Vectors>([&](int r, int v) { store(address(r, v), sums[r][v]); });
    prefetcher = ahead;
  }

  const Attention& a;
  const AttentionTile& tile;
  CachePrefetcher& prefetcher;
  const Cached* const zeros;
  Range positions;  // of `values`, counted from the span's start
  const Cached* values[kSpan];
  int num_key_vectors;
  KeyVector key_vectors[kSpan + kMaxVectors];
};

}  // namespace
}  // namespace octavo
