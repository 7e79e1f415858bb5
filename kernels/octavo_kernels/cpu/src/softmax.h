// The online softmax of one query row: it takes the row's scores a span at a time.
#pragma once

#include <float.h>

#include "kv_cache.h"
#include "tile.h"

namespace octavo {
namespace {

// A span's weights are computed in whole, aligned steps of this many positions.
template <class Input>
constexpr int kWeightStep = maximum(kPanelWidth, kDepthMultiple<Input>);

// Scores are in base 2. A position always falls in the same span and the same lane, and a masked
// one weighs exactly 0, so the results do not depend on how far the tile's other rows reach.
class OnlineSoftmax {
 public:
  void reset() {
    sums = Vec{};
    row_max = -FLT_MAX;  // finite, so that a span in which all is masked gives no NaN
  }

  // Turns the scores in `range` into weights relative to the greatest score so far, and into 0
  // outside `visible`. If that greatest score has risen, it rescales the row's `output` to match.
  template <class Input>
  OCTAVO_INLINE void add_span(float* scores, Range range, Range visible, Input* weights,
                              float* output, int output_size) {
    mask(scores, {range.begin, minimum(visible.begin, range.end)}, visible);
    mask(scores, {maximum(visible.end, range.begin), range.end}, visible);
    Vec maxima[2] = {broadcast(row_max), broadcast(row_max)};
    for (int i = range.begin; i < range.end; i += 2 * kLanes) {
      for (int v = 0; v < 2; ++v) maxima[v] = maximum(maxima[v], load(scores + i + v * kLanes));
    }
    const float new_max = max_lanes(maximum(maxima[0], maxima[1]));
    const Vec rescale = vector_exp2<6>(broadcast(row_max - new_max));
    for (int i = 0; i < output_size; i += kLanes) store(output + i, load(output + i) * rescale);
    constexpr int kDegree = kValuesIn<Input> == 1 ? 6 : 3;
    Vec sum{};
    for (int i = range.begin; i < range.end; i += 2 * kLanes) {
      const Vec first = vector_exp2<kDegree>(load(scores + i) - new_max);
      const Vec second = vector_exp2<kDegree>(load(scores + i + kLanes) - new_max);
      store_two(weights + unsigned(i) / kValuesIn<Input>, first, second);
      sum += first + second;
    }
    sums = multiply_add(sums, rescale, sum);
    row_max = new_max;
  }

  float sum_of_weights() const { return sum_lanes(sums); }

 private:
  // In the vectors that `range` touches, sets the scores outside `visible` to minus infinity.
  static OCTAVO_INLINE void mask(float* scores, Range range, Range visible) {
    for (int i = range.begin & -kLanes; i < range.end; i += kLanes) {
      const IntVec positions = i + lane_numbers();
      const Vec hidden = broadcast(-INFINITY);
      const Vec score = positions >= visible.begin ? load(scores + i) : hidden;
      store(scores + i, positions < visible.end ? score : hidden);
    }
  }

  Vec sums;  // of the weights so far, by lane
  float row_max;
};

}  // namespace
}  // namespace octavo
