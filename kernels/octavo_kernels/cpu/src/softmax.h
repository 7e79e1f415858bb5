// Attention's online softmax, which takes each row's scores a span at a time.
//
// Scores are in base 2. A position always falls in the same span and the same lane, and a masked
// position weighs exactly 0. So a row's results do not depend on how far the tile's other rows
// reach.
#pragma once

#include <float.h>

#include "kv_cache.h"
#include "tile.h"

namespace octavo {
namespace {

// One query row's progress through its context.
struct SoftmaxRow {
  Vec sums;       // the sum of the row's weights so far, by lane
  float* output;  // the weighted sum of the values so far
  Range visible;
  float max;  // the greatest score so far, which the weights are relative to
};

// The first maximum is finite, so that a fully masked span gives no NaN.
OCTAVO_INLINE SoftmaxRow start_softmax(Range visible, float* output) {
  return {Vec{}, output, visible, -FLT_MAX};
}

// One span's scores, and the weights that they become, for `Rows` rows.
template <int Rows, class Input>
struct SpanScores {
  // Rows have a spare cache line, for a vector stored past the end, and to spread over L1's sets.
  static constexpr int kScoreStride = kSpan + 16;
  static constexpr int kWeightStride = kSpan / kValuesIn<Input> + 16;
  alignas(64) float scores[Rows * kScoreStride];
  alignas(64) Input weights[Rows * kWeightStride];
};

// In the vectors that `range` touches, sets the scores outside `visible` to minus infinity.
OCTAVO_INLINE void mask_scores(float* scores, Range range, Range visible) {
  for (int i = range.begin & -kLanes; i < range.end; i += kLanes) {
    const IntVec positions = i + lane_numbers();
    const Vec hidden = broadcast(-INFINITY);
    const Vec score = positions >= visible.begin ? load(scores + i) : hidden;
    store(scores + i, positions < visible.end ? score : hidden);
  }
}

// Turns the scores in `range`, counted from the span's `start`, into weights. If a row's maximum
// rises, the row's sums and output are rescaled to match.
template <int Rows, class Input>
OCTAVO_NOINLINE void softmax_rows(SoftmaxRow* rows, int num_rows, SpanScores<Rows, Input>& span,
                                  int start, Range range, int head_size) {
  constexpr int kStep = maximum(kPanelWidth, kDepthMultiple<Input>);
  constexpr int kDegree = kValuesIn<Input> == 1 ? 6 : 3;
  const int begin = range.begin & -kStep;
  const int end = round_up(range.end, kStep);
  float maxima[Rows];
  for (int r = 0; r < num_rows; ++r) {
    float* scores = span.scores + r * span.kScoreStride;
    const Range visible{rows[r].visible.begin - start, rows[r].visible.end - start};
    mask_scores(scores, {begin, minimum(visible.begin, end)}, visible);
    mask_scores(scores, {maximum(visible.end, begin), end}, visible);
    Vec first = broadcast(rows[r].max), second = first;
    for (int i = begin; i < end; i += 2 * kLanes) {
      first = maximum(first, load(scores + i));
      second = maximum(second, load(scores + i + kLanes));
    }
    maxima[r] = max_lanes(maximum(first, second));
  }
  for (int r = 0; r < num_rows; ++r) {
    SoftmaxRow& row = rows[r];
    const float max = maxima[r];
    if (max != row.max) {
      const Vec rescale = vector_exp2<6>(broadcast(row.max - max));
      for (int i = 0; i < head_size; i += kLanes)
        store(row.output + i, load(row.output + i) * rescale);
      row.sums *= rescale;
      row.max = max;
    }
    const float* scores = span.scores + r * span.kScoreStride;
    Input* weights = span.weights + r * span.kWeightStride;
    Vec sums = row.sums;
    for (unsigned i = begin; i < unsigned(end); i += 2 * kLanes) {
      const Vec first = vector_exp2<kDegree>(load(scores + i) - max);
      const Vec second = vector_exp2<kDegree>(load(scores + i + kLanes) - max);
      store_two(weights + i / kValuesIn<Input>, first, second);
      sums += first + second;
    }
    row.sums = sums;
  }
}

}  // namespace
}  // namespace octavo
