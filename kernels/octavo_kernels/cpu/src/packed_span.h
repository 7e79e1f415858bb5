// Attention's two products, for a tile of many rows. With AMX, every tile uses them.
#pragma once

#include "amx.h"
#include "softmax.h"
#include "tile.h"

namespace octavo {
namespace {

// A span's keys and values, copied out of their blocks into the panels that tile.h multiplies by.
// Each key and value is thus converted once for all the tile's rows, and the inner loops know
// nothing of blocks.
template <class Cached>
class PackedSpan {
 public:
  using Input = InputFor<Cached>;
  // Rows that share a panel in L1.
  static constexpr int kRows = round_up(24, Multiplier<Input>::kRows);

  PackedSpan(const Attention& a, const AttentionTile& tile, CachePrefetcher& prefetcher)
      : a(a),
        tile(tile),
        prefetcher(prefetcher),
        key_depth(round_up(a.head_size, kDepthMultiple<Input>) / kPer),
        width(round_up(a.head_size, kPanelWidth)),
        keys(scratch<Input>(Scratch::keys, kSpan * key_depth)),
        values(scratch<Input>(Scratch::values, width * kValueDepth)),
        zeros(scratch<Cached>(Scratch::zeros, width)) {}

  // Moves to the span at `start`. The tile attends to the positions in `range`.
  void move_to(int start, Range range) {
    pack_keys(start, range);
    pack_values(start, range);
  }

  // Here and below, `range` is counted from the span's start.
  void score(const Input* queries, size_t query_stride, int rows, Range range, float* scores,
             size_t score_stride) {
    for (int column = range.begin & -kPanelWidth; column < range.end; column += kPanelWidth) {
      multiply(rows, {queries, query_stride, keys + column * key_depth, key_depth, scores + column,
                      score_stride, false});
    }
  }

  void add_values(const Input* weights, size_t weight_stride, int rows, Range range, float* outputs,
                  size_t output_stride) {
    const size_t begin = (range.begin & -kDepthMultiple<Input>) / kPer;
    const size_t end = round_up(range.end, kDepthMultiple<Input>) / kPer;
    for (int column = 0; column < width; column += kPanelWidth) {
      multiply(rows,
               {weights + begin, weight_stride, values + column * kValueDepth + begin * kPanelWidth,
                end - begin, outputs + column, output_stride, true});
    }
  }

 private:
  static constexpr int kPer = kValuesIn<Input>;
  static constexpr size_t kValueDepth = kSpan / kPer + 1;  // one spare, to spread over L1's sets
  // Read for each packed vector.
  static constexpr int kVectorBytes = kLanes * kPer * sizeof(Cached);

  OCTAVO_INLINE void multiply(int rows, const Product<Input, Input>& all) {
    for_each_tile<Multiplier<Input>::kRows>(rows, [&](int first, int count) {
      Product<Input, Input> product = all;
      product.inputs += first * all.input_stride;
      product.sums += first * all.sum_stride;
      multiplier.multiply(count, product, [](auto...) {});
    });
  }

  // A panel of keys is [key_depth][positions]. Columns outside `range` hold garbage, which the
  // softmax masks.
  void pack_keys(int start, Range range) {
    const size_t stride = a.block_size;
    const size_t size = a.head_size;
    const size_t depth = key_depth;
    CachePrefetcher ahead = prefetcher;
    for_each_run<Cached>(a, tile, range, [&](const Run<Cached>& run) {
      for (int done = 0; done < run.count;) {
        const unsigned column = run.position + done - start;
        const int room = kLanes - column % kLanes;
        const Cached* from = run.keys + done;
        float* to = reinterpret_cast<float*>(keys) + column / kPanelWidth * kPanelWidth * depth +
                    column % kPanelWidth;
        size_t k = 0;
        if (room == kLanes) {
          _Pragma("GCC unroll 4") for (; k < size / kPer; ++k, from += kPer * stride) {
            ahead.step<kVectorBytes>(k);
            store(to + k * kPanelWidth, (Vec)load_interleaved(from, from + stride));
          }
        }
        for (; k < depth; ++k, from += kPer * stride) {
          const Vec packed = (Vec)load_interleaved(k * kPer < size ? from : zeros,
                                                   k * kPer + 1 < size ? from + stride : zeros);
          store(to + k * kPanelWidth, packed, room);
        }
        done += room;
      }
    });
    prefetcher = ahead;
  }

  // A panel of values is [positions][columns of the head].
  void pack_values(int start, Range range) {
    const Cached* rows[kSpan];
    const auto [begin, end] =
        list_values<kDepthMultiple<Input>>(a, tile, start, range, zeros, rows);
    CachePrefetcher ahead = prefetcher;
    size_t steps = 0;
    const int columns = width;
    float* const panels = reinterpret_cast<float*>(values);
    for (int i = begin; i < end; i += kPer) {
      const Cached* row = rows[i];
      const Cached* next_row = rows[i + kPer - 1];
      float* to = panels + unsigned(i) / kPer * kPanelWidth;
      for (int column = 0; column < columns; column += kPanelWidth) {
        ahead.step<2 * kVectorBytes>(steps++);
        store_two(to + column * kValueDepth, (Vec)load_interleaved(row + column, next_row + column),
                  (Vec)load_interleaved(row + column + kLanes, next_row + column + kLanes));
      }
    }
    prefetcher = ahead;
  }

  const Attention& a;
  const AttentionTile& tile;
  CachePrefetcher& prefetcher;
  const size_t key_depth;
  const int width;  // the head size, in whole panels
  Input* const keys;
  Input* const values;
  const Cached* const zeros;
  Multiplier<Input> multiplier;
};

}  // namespace
}  // namespace octavo
