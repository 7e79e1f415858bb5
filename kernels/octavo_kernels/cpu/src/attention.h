// Paged attention for prefill and decode alike, as in FlashAttention: a tile of query rows goes
// through its context a span at a time, with an online softmax.
//
// Each score is summed over the head's columns in order, and each output over the positions in
// order, and spans start at fixed positions. So the result does not depend on the chunking, the
// tiling or the block size.
#pragma once

#include "activations.h"
#include "kv_cache.h"
#include "packed_span.h"
#include "paged_span.h"
#include "softmax.h"
#include "span_scales.h"

namespace octavo {
namespace {

OCTAVO_INLINE bool all_finite(const float* x, int count) {
  Vec zeros{};
  for (int i = 0; i < count; i += kLanes) zeros += load(x + i, count - i, 0) * 0;
  uint32_t any = 0;
  for (int lane = 0; lane < kLanes; ++lane) any |= ((UintVec)zeros)[lane];
  return any << 1 == 0;
}

// Computes attention for one tile. `Span` reads the cache and multiplies by it.
template <class Cached, class Span>
class TileAttention {
 public:
  TileAttention(const Attention& a, const AttentionTile& tile)
      : a(a),
        tile(tile),
        heads_per_kv(a.num_heads / a.num_kv_heads),
        width(round_up(a.head_size, kMaxVectors * kLanes) + kLanes),
        query_stride(odd_lines(round_up(a.head_size, kBFloat16Depth) / kPer)),
        queries(scratch<Input>(Scratch::inputs, tile.num_rows * query_stride)),
        outputs(scratch<float>(Scratch::outputs, tile.num_rows * width)) {
    for (int r = 0; r < tile.num_rows; ++r) {
      const int end = tile.first_position + (tile.first_row + r) / heads_per_kv + 1;
      const int begin = a.window ? maximum(0, end - a.window) : 0;
      softmax[r] = start_softmax({begin, end}, outputs + r * width);
    }
  }

  // Reads the tile's queries from `qkv` and writes its outputs to `y`. Returns false if a row may
  // have been spoiled by a non-finite value that only other rows attend to: a weight of 0 times
  // such a value is NaN.
  bool attend(const float* qkv, HiddenStates y) {
    const int rows = tile.num_rows;
    const Range context = visible_to(0, rows);
    CachePrefetcher prefetcher(a, tile, context.begin);
    load_queries(qkv);
    Span span(a, tile, prefetcher);
    for (int start = context.begin & -kSpan; start < context.end; start += kSpan) {
      const Range range{maximum(start, context.begin), minimum(start + kSpan, context.end)};
      prefetcher.extend(a, tile, range.end);
      span.move_to(start, range);
      scales.move_to(a, tile, start, range);
      for (int first = 0; first < rows; first += Span::kRows)
        attend_to_span(span, start, first, minimum(Span::kRows, rows - first));
    }
    prefetcher.catch_up();
    return write_outputs(qkv, y);
  }

 private:
  using Input = typename Span::Input;
  static constexpr int kPer = kValuesIn<Input>;
  static constexpr float kLog2E = 1.44269504f;
  static constexpr int kRowsAhead = 8;  // for prefetching queries and outputs

  // For row r: its token in the batch, and its query head.
  size_t token(int r) const { return tile.first_token + (tile.first_row + r) / heads_per_kv; }
  int head(int r) const {
    return tile.kv_head * heads_per_kv + (tile.first_row + r) % heads_per_kv;
  }
  size_t output_index(int r) const { return (token(r) * a.num_heads + head(r)) * a.head_size; }

  // The positions that any of `rows` rows from `first` on attends to.
  Range visible_to(int first, int rows) const {
    return {softmax[first].visible.begin, softmax[first + rows - 1].visible.end};
  }

  void load_queries(const float* qkv) {
    const int size = a.head_size;
    for (int r = 0; r < tile.num_rows; ++r) {
      if (r + kRowsAhead < tile.num_rows)
        prefetch(qkv_head(a, qkv, token(r + kRowsAhead), head(r + kRowsAhead)), size * 4);
      float scale = a.scale * kLog2E;  // for a softmax in base 2
      if (a.growth)
        scale *= 1 + a.growth * logf(1 + (softmax[r].visible.end - 1) / a.growth_period);
      float* query = outputs + r * width;  // `outputs` is unused until the first span
      prepare_head(a, qkv, token(r), head(r), query);
      for (int i = 0; i < round_up(size, kBFloat16Depth); i += 2 * kLanes) {
        store_two(queries + r * query_stride + i / kPer, load(query + i, size - i, 0) * scale,
                  load(query + i + kLanes, size - i - kLanes, 0) * scale);
      }
      for (int i = 0; i < width; i += kLanes) store(query + i, Vec{});
    }
  }

  void attend_to_span(Span& span, int start, int first, int rows) {
    const Range all = visible_to(first, rows);
    const Range range{maximum(0, all.begin - start), minimum(kSpan, all.end - start)};
    if (range.begin >= range.end) return;
    SpanScores<Span::kRows, Input> s;
    span.score(queries + first * query_stride, query_stride, rows, range, s.scores, s.kScoreStride);
    scales.scale_scores(s.scores, s.kScoreStride, rows, range);
    softmax_rows(softmax + first, rows, s, start, range, a.head_size);
    scales.scale_weights(s.weights, s.kWeightStride, rows, range);
    span.add_values(s.weights, s.kWeightStride, rows, range, outputs + first * width, width);
  }

  bool write_outputs(const float* qkv, HiddenStates y) const {
    const int size = a.head_size;
    bool is_unspoiled = true;
    for (int r = 0; r < tile.num_rows; ++r) {
      if (r + kRowsAhead < tile.num_rows)
        prefetch(address_of(y, output_index(r + kRowsAhead)), size * item_size(y.dtype));
      const float* output = outputs + r * width;
      float sum = sum_lanes(softmax[r].sums);
      if (a.sinks) sum += exp2f(a.sinks[head(r)] * kLog2E - softmax[r].max);
      // A NaN sum comes from a key that the row does attend to, so that row is rightly NaN.
      if (sum == sum && !all_finite(output, size)) is_unspoiled = false;
      const size_t start = output_index(r);
      const float scale = 1 / sum;
      const float* gates = qkv_head(a, qkv, token(r), head(r)) + size;
      for (int i = 0; i < size; i += kLanes) {
        Vec result = load(output + i) * scale;
        if (a.query_stride > size) result *= sigmoid(load(gates + i, size - i, 0));
        store(y, start + i, result, size - i);
      }
    }
    return is_unspoiled;
  }

  const Attention& a;
  const AttentionTile& tile;
  const int heads_per_kv;  // query heads for each KV head
  const int width;         // the vectors that a span writes, plus one to spread rows over L1's sets
  const size_t query_stride;
  Input* const queries;  // [rows][query_stride], already scaled
  float* const outputs;  // [rows][width], before the division by the sum of the weights
  SoftmaxRow softmax[kAttentionRows];
  SpanScales<Cached> scales;
};

template <class Cached>
bool attend_tile(const Attention& a, const AttentionTile& tile, const float* qkv, HiddenStates y) {
  using Input = InputFor<Cached>;
  // Only PackedSpan gives AMX's bits, and only it pads a head to whole pairs.
  if constexpr (!Multiplier<Input>::kUsesAmx) {
    if (tile.num_rows <= PagedSpan<Cached>::kRows && a.head_size % kValuesIn<Input> == 0)
      return TileAttention<Cached, PagedSpan<Cached>>(a, tile).attend(qkv, y);
  }
  return TileAttention<Cached, PackedSpan<Cached>>(a, tile).attend(qkv, y);
}

// Writes the whole batch to the cache, and then runs one task for each tile.
template <class Cached>
void write_and_attend(ThreadPool& pool, const Attention& a, const float* qkv, HiddenStates y) {
  if (a.width > a.keys) write_to_cache<Cached>(pool, a, qkv);
  pool.run(a.num_tiles, [&](int index) {
    const AttentionTile& tile = a.tiles[index];
    if (attend_tile<Cached>(a, tile, qkv, y)) return;
    // Runs each token again alone, so that it reads no position that it does not attend to.
    const int heads_per_kv = a.num_heads / a.num_kv_heads;
    const int end = tile.first_row + tile.num_rows;
    for (AttentionTile part = tile; part.first_row < end; part.first_row += part.num_rows) {
      part.num_rows = minimum(end, round_up(part.first_row + 1, heads_per_kv)) - part.first_row;
      attend_tile<Cached>(a, part, qkv, y);
    }
  });
}

void attend(ThreadPool& pool, const Attention& a, const float* qkv, HiddenStates y) {
  switch (a.dtype) {
    case DType::float32:
      return write_and_attend<float>(pool, a, qkv, y);
    case DType::float16:
      return write_and_attend<Half>(pool, a, qkv, y);
    case DType::bfloat16:
      return write_and_attend<BFloat16>(pool, a, qkv, y);
    case DType::int8:
      return write_and_attend<int8_t>(pool, a, qkv, y);
  }
}

}  // namespace
}  // namespace octavo
