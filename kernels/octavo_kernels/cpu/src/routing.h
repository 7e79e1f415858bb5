// A mixture of experts, apart from its matrix products: choosing experts, and adding their outputs.
#pragma once

#include "kernels.h"
#include "simd.h"

namespace octavo {
namespace {

// Chooses one row's experts, and lists them by rising id. Ties go to the lowest id.
// If any logit is not finite the ids are still valid, and the weights are NaN.
void route_row(const Routing& routing, const float* logits, int32_t* ids, float* weights) {
  const int count = routing.num_experts;
  float* const chances = scratch<float>(Scratch::outputs, round_up(count, kLanes));
  bool* const is_chosen = scratch<bool>(Scratch::row, count);
  for (int i = 0; i < count; ++i) is_chosen[i] = false;
  float greatest = 0;
  for (int k = 0; k < routing.top_k; ++k) {
    int best = -1;
    for (int i = 0; i < count; ++i) {
      if (!is_chosen[i] && (best < 0 || logits[i] > logits[best])) best = i;
    }
    is_chosen[best] = true;
    if (k == 0) greatest = logits[best];
  }
  for (int i = 0; i < count; i += kLanes)
    store(chances + i, vector_exp(load(logits + i, count - i, 0) - greatest));
  float sum = 0;
  for (int i = 0; i < count; ++i)
    sum += (is_chosen[i] || !routing.normalize ? chances[i] : 0) + logits[i] * 0;
  for (int i = 0; i < count; ++i) {
    if (!is_chosen[i]) continue;
    *ids++ = i;
    *weights++ = chances[i] / sum * (routing.scales ? routing.scales[i] : 1);
  }
}

void route(ThreadPool& pool, const Routing& routing, const float* logits, int rows, int32_t* ids,
           float* weights) {
  constexpr int kTaskRows = 8;
  pool.run(ceil_div(rows, kTaskRows), [&](int task) {
    for (int row = task * kTaskRows; row < minimum(rows, (task + 1) * kTaskRows); ++row) {
      const size_t first = size_t(row) * routing.top_k;
      route_row(routing, logits + size_t(row) * routing.num_experts, ids + first, weights + first);
    }
  });
}

// Adds each row's weighted expert outputs, in the order of the experts' ids.
void add_experts(ThreadPool& pool, const ExpertOutputs& from, int rows, float* y) {
  constexpr int kTaskRows = 4;
  const size_t width = from.width;
  pool.run(ceil_div(rows, kTaskRows), [&](int task) {
    for (int row = task * kTaskRows; row < minimum(rows, (task + 1) * kTaskRows); ++row) {
      const int32_t* places = from.places + size_t(row) * from.top_k;
      const float* weights = from.weights + size_t(row) * from.top_k;
      for (int i = 0; i < from.width; i += kLanes) {
        Vec sum{};
        for (int k = 0; k < from.top_k; ++k) {
          const Vec output = load(from.data + places[k] * width + i, from.width - i, 0);
          sum = multiply_add(broadcast(weights[k]), output, sum);
        }
        store(y + row * width + i, sum, from.width - i);
      }
    }
  });
}

}  // namespace
}  // namespace octavo
