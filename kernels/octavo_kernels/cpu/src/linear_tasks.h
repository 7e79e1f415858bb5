// What unquantised and quantised linear layers share: their tasks, the bias and the activation.
#pragma once

#include "activations.h"
#include "kernels.h"
#include "prefetch.h"
#include "tile.h"

namespace octavo {
namespace {

constexpr int kBlockBytes = 256 << 10;  // of input rows for each task, to fit in L2

// Adds the bias and any adapter's addend to one panel's sums, activates them, and writes them to y.
void finish_panel(const Panels& matrix, int panel, const float* sums, size_t sum_stride,
                  size_t first_row, int rows, HiddenStates y) {
  const int column = panel * (matrix.gated ? kLanes : kPanelWidth);
  const int count = matrix.outputs - column;
  for (int row = 0; row < rows; ++row) {
    Vec first, second;
    load_two(sums + row * sum_stride, first, second);
    if (matrix.bias) {
      first += load(matrix.bias + panel * kPanelWidth);
      second += load(matrix.bias + panel * kPanelWidth + kLanes);
    }
    if (const float* addend = matrix.addends ? matrix.addends[first_row + row] : nullptr) {
      const int apart = matrix.gated ? matrix.outputs : kLanes;
      first += load(addend + column, count, 0);
      second += load(addend + column + apart, matrix.gated ? count : count - kLanes, 0);
    }
    const size_t index = (first_row + row) * matrix.output_stride + column;
    if (matrix.gated) {
      store(y, index, activate(matrix.activation, first, second), count);
    } else {
      store(y, index, activate(matrix.activation, first), count);
      store(y, index + kLanes, activate(matrix.activation, second), count - kLanes);
    }
  }
}

// Prefetches what finish_panel will write.
OCTAVO_INLINE void prefetch_outputs(const Panels& matrix, int panel, size_t first_row, int rows,
                                    HiddenStates y) {
  const int columns = matrix.gated ? kLanes : kPanelWidth;
  for (size_t row = first_row; row < first_row + rows; ++row)
    prefetch(address_of(y, row * matrix.output_stride + panel * columns), columns * sizeof(float));
}

// Prefetches the addends that finish_panel will read, which another core may have written.
OCTAVO_INLINE void prefetch_addends(const Panels& matrix, int panel, size_t first_row, int rows) {
  if (!matrix.addends) return;
  const int column = panel * (matrix.gated ? kLanes : kPanelWidth);
  for (size_t row = first_row; row < first_row + rows; ++row) {
    if (const float* addend = matrix.addends[row]) {
      prefetch(addend + column);
      prefetch(addend + column + (matrix.gated ? matrix.outputs : kLanes));
    }
  }
}

// The work of one task: a block of rows, by two panels.
struct LinearTask {
  int first_row, rows, first_panel;
  bool starts_range, ends_range;  // whether this is its thread's first task, or its last
};

// Calls body(task) for all of a layer's tasks. A block of rows is a whole number of tiles.
template <class Body>
void for_each_linear_task(ThreadPool& pool, const Panels& matrix, int rows, size_t row_bytes,
                          int tile_rows, int min_tiles, const Body& body) {
  const int tiles_in_cache = maximum<int>(min_tiles, kBlockBytes / (tile_rows * row_bytes));
  const int tiles = ceil_div(rows, tile_rows);
  const int blocks = ceil_div(tiles, tiles_in_cache);
  const int block_tasks = matrix.num_panels / 2;
  const int count = blocks * block_tasks;
  pool.run(count, [&](int index) {
    const int block = index / block_tasks;
    const int first = tiles * block / blocks * tile_rows;
    const int end = minimum(rows, tiles * (block + 1) / blocks * tile_rows);
    body(LinearTask{first, end - first, index % block_tasks * 2, pool.starts_range(index, count),
                    pool.starts_range(index + 1, count)});
  });
}

}  // namespace
}  // namespace octavo
