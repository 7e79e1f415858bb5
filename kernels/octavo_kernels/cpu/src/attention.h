// Paged attention for prefill and decode alike, as in FlashAttention: a tile of query rows goes
// through its context a span at a time, with an online softmax.
//
// Each score is summed over the head's columns in order, and each output over the positions in
// order, and spans start at fixed positions. So the result does not depend on the chunking, the
// tiling or the block size.
#pragma once

#include "kv_cache.h"
#include "packed_span.h"
#include "paged_span.h"
#include "softmax.h"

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
        group_size(a.num_heads / a.num_kv_heads),
        width(round_up(a.head_size, 4 * kLanes) + kLanes),
        query_stride(round_up(a.head_size, 32) / kPer | 16),
        queries(scratch<Input>(Scratch::inputs, tile.num_rows * query_stride)),
        outputs(scratch<float>(Scratch::outputs, tile.num_rows * width)) {
    for (int r = 0; r < tile.num_rows; ++r) {
      const int end = tile.first_position + (tile.first_row + r) / group_size + 1;
      visible[r] = {a.window ? maximum(0, end - a.window) : 0, end};
      softmaxes[r].reset();
    }
  }

  // Reads the tile's queries from `qkv` and writes its outputs to `y`. Returns false if a row may
  // have been spoiled by a non-finite value that only other rows attend to: 0 times that is NaN.
  bool attend(const float* qkv, float* y, const AttentionTile& next) {
    load_queries(qkv);
    const int rows = tile.num_rows;
    const Range context = visible_to(0, rows);
    Span span(a, tile, make_prefetcher<Cached>(a, tile, context, next));
    for (int start = context.begin & -kSpan; start < context.end; start += kSpan) {
      span.move_to(start, {maximum(start, context.begin), minimum(start + kSpan, context.end)});
      for (int first = 0; first < rows; first += Span::kRows)
        attend_to_span(span, start, first, minimum(Span::kRows, rows - first));
    }
    return write_outputs(y);
  }

 private:
  using Input = typename Span::Input;
  static constexpr int kPer = kValuesIn<Input>;
  // Rows have a spare cache line, for a vector stored past the end, and to spread over L1's sets.
  static constexpr int kScoreStride = kSpan + 16;
  static constexpr int kWeightStride = kSpan / kPer + 16;

  // For row r: its token in the batch, and its query head.
  size_t token(int r) const { return tile.first_token + (tile.first_row + r) / group_size; }
  int head(int r) const { return tile.kv_head * group_size + (tile.first_row + r) % group_size; }

  // The positions that any of those rows attends to.
  Range visible_to(int first, int rows) const {
    return {visible[first].begin, visible[first + rows - 1].end};
  }

  void load_queries(const float* qkv) {
    const float scale = a.scale * 1.44269504f;  // for a softmax in base 2
    const int size = a.head_size;
    for (int r = 0; r < tile.num_rows; ++r) {
      float* query = outputs + r * width;  // free until the first span
      prepare_head(a, qkv, token(r), head(r), query);
      for (int i = 0; i < round_up(size, 32); i += 2 * kLanes) {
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
    const Range padded{range.begin & -kWeightStep<Input>, round_up(range.end, kWeightStep<Input>)};
    alignas(64) float scores[Span::kRows * kScoreStride];
    alignas(64) Input weights[Span::kRows * kWeightStride];
    float* const output = outputs + first * width;
    span.score(queries + first * query_stride, query_stride, rows, range, scores, kScoreStride);
    for (int r = 0; r < rows; ++r) {
      const Range own{visible[first + r].begin - start, visible[first + r].end - start};
      softmaxes[first + r].add_span(scores + r * kScoreStride, padded, own,
                                    weights + r * kWeightStride, output + r * width, a.head_size);
    }
    span.add_values(weights, kWeightStride, rows, range, output, width);
  }

  bool write_outputs(float* y) const {
    const int size = a.head_size;
    bool is_unspoiled = true;
    for (int r = 0; r < tile.num_rows; ++r) {
      const float* output = outputs + r * width;
      const float sum = softmaxes[r].sum_of_weights();
      // A NaN sum is from a key that the row does attend to.
      if (sum == sum && !all_finite(output, size)) is_unspoiled = false;
      float* to = y + (token(r) * a.num_heads + head(r)) * size;
      const float scale = 1 / sum;
      for (int i = 0; i < size; i += kLanes) store(to + i, load(output + i) * scale, size - i);
    }
    return is_unspoiled;
  }

  const Attention& a;
  const AttentionTile& tile;
  const int group_size;  // query heads for each KV head
  const int width;
  const size_t query_stride;
  Input* const queries;  // [rows][query_stride], already scaled
  float* const outputs;  // [rows][width], before the division by the sum of the weights
  Range visible[kAttentionRows];
  OnlineSoftmax softmaxes[kAttentionRows];
};

template <class Cached>
bool attend_tile(const Attention& a, const AttentionTile& tile, const AttentionTile& next,
                 const float* qkv, float* y) {
  if (tile.num_rows <= PagedSpan<Cached>::kRows)
    return TileAttention<Cached, PagedSpan<Cached>>(a, tile).attend(qkv, y, next);
  return TileAttention<Cached, PackedSpan<Cached, float>>(a, tile).attend(qkv, y, next);
}

template <>
bool attend_tile<BFloat16>(const Attention& a, const AttentionTile& tile, const AttentionTile& next,
                           const float* qkv, float* y) {
  return TileAttention<BFloat16, PackedSpan<BFloat16, Pair>>(a, tile).attend(qkv, y, next);
}

// Writes the whole batch to the cache, and then runs one task for each tile.
template <class Cached>
void write_and_attend(ThreadPool& pool, const Attention& a, const float* qkv, float* y) {
  write_to_cache<Cached>(pool, a, qkv);
  pool.run(a.num_tiles, [&](int index) {
    const AttentionTile& tile = a.tiles[index];
    if (attend_tile<Cached>(a, tile, a.tiles[minimum(index + 1, a.num_tiles - 1)], qkv, y)) return;
    // Runs each token again by itself. It then reads no position that it does not attend to.
    const int group_size = a.num_heads / a.num_kv_heads;
    const int end = tile.first_row + tile.num_rows;
    for (AttentionTile part = tile; part.first_row < end; part.first_row += part.num_rows) {
      part.num_rows = minimum(end, round_up(part.first_row + 1, group_size)) - part.first_row;
      attend_tile<Cached>(a, part, part, qkv, y);
    }
  });
}

void attend(ThreadPool& pool, const Attention& a, const float* qkv, float* y) {
  switch (a.dtype) {
    case DType::float32:
      return write_and_attend<float>(pool, a, qkv, y);
    case DType::float16:
      return write_and_attend<Half>(pool, a, qkv, y);
    case DType::bfloat16:
      return write_and_attend<BFloat16>(pool, a, qkv, y);
  }
}

}  // namespace
}  // namespace octavo
