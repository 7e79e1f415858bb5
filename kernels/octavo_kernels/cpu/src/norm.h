// RMS and layer norms, fused with the residual addition before them.
#pragma once

#include "bfloat16.h"
#include "kernels.h"
#include "prefetch.h"
#include "simd.h"

namespace octavo {
namespace {

// Adds `update`, if any, to x in place, and writes the normalised x to y from element `offset`.
void norm_row(const Norm& norm, float* x, const float* update, HiddenStates y, size_t offset) {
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
  for (int i = 0; i < width; i += kLanes) {
    const int count = width - i;
    const Vec scaled = (load(x + i, count, 0) - mean) * scale *
                       (norm.weight ? load(norm.weight + i, count, 0) : broadcast(1));
    store(y, offset + i, norm.bias ? scaled + load(norm.bias + i, count, 0) : scaled, count);
  }
}

void norm(ThreadPool& pool, const Norm& norm, float* x, const float* update, int rows,
          HiddenStates y) {
  constexpr int kTaskRows = 8;
  pool.run(ceil_div(rows, kTaskRows), [&](int task) {
    // In a decode step none of these arrays is cached, and the loop would wait for each in turn.
    const size_t first = size_t(task) * kTaskRows * norm.width;
    prefetch(x + first, norm.width * sizeof(float));
    if (update) prefetch(update + first, norm.width * sizeof(float));
    prefetch(norm.weight, norm.width * sizeof(float));
    prefetch(address_of(y, first), norm.width * item_size(y.dtype));
    for (int row = task * kTaskRows; row < minimum(rows, (task + 1) * kTaskRows); ++row) {
      const size_t offset = size_t(row) * norm.width;
      norm_row(norm, x + offset, update ? update + offset : nullptr, y, offset);
    }
  });
}

// Normalises the first `count` sections of each row in place.
void section_norm(ThreadPool& pool, const Norm* sections, int count, float* x, int width,
                  int rows) {
  constexpr int kTaskRows = 8;
  pool.run(ceil_div(rows, kTaskRows), [&](int task) {
    for (int row = task * kTaskRows; row < minimum(rows, (task + 1) * kTaskRows); ++row) {
      float* section = x + size_t(row) * width;
      for (int i = 0; i < count; section += sections[i++].width)
        norm_row(sections[i], section, nullptr, {section, DType::float32}, 0);
    }
  });
}

}  // namespace
}  // namespace octavo
