// RMS and layer norms, fused with the residual addition before them.
#pragma once

#include "kernels.h"
#include "simd.h"

namespace octavo {
namespace {

// Adds `update`, if any, to x in place, and writes the normalised x to y.
void norm_row(const Norm& norm, float* x, const float* update, float* y) {
  const int width = norm.width;
  if (update) {
    for (int i = 0; i < width; ++i) x[i] += update[i];
  }
  float mean = 0;
  if (norm.bias) {
    Vec sum{};
    for (int i = 0; i < width; i += kLanes) sum += load(x + i, width - i, 0);
    mean = sum_lanes(sum) / width;
  }
  Vec squares{};
  for (int i = 0; i < width; i += kLanes) {
    const Vec centred = load(x + i, width - i, mean) - mean;
    squares = multiply_add(centred, centred, squares);
  }
  const float scale = 1 / sqrtf(sum_lanes(squares) / width + norm.epsilon);
  for (int i = 0; i < width; ++i) y[i] = (x[i] - mean) * scale * norm.weight[i];
  if (norm.bias) {
    for (int i = 0; i < width; ++i) y[i] += norm.bias[i];
  }
}

void norm(ThreadPool& pool, const Norm& norm, float* x, const float* update, int rows, float* y) {
  constexpr int kTaskRows = 8;
  pool.run(ceil_div(rows, kTaskRows), [&](int task) {
    for (int row = task * kTaskRows; row < minimum(rows, (task + 1) * kTaskRows); ++row) {
      const size_t offset = size_t(row) * norm.width;
      norm_row(norm, x + offset, update ? update + offset : nullptr, y + offset);
    }
  });
}

}  // namespace
}  // namespace octavo
