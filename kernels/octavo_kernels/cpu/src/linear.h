// Linear layers on unquantised weights: the tiling and the prefetching.
#pragma once

#include "amx.h"
#include "kernels.h"
#include "linear_tasks.h"
#include "prefetch.h"
#include "tile.h"

namespace octavo {
namespace {

constexpr int kPrefetchDistance = 1024;  // in bytes

// A layer's inputs, in the type that its arithmetic takes.
template <class Input>
struct Inputs {
  const Input* data;
  size_t stride, depth;  // in elements
};

// Runs one task of a linear layer.
template <class Input, class Weight>
class LinearKernel {
 public:
  LinearKernel(const Matrix& matrix, const Inputs<Input>& x, HiddenStates y)
      : matrix(matrix), x(x), y(y), panel_bytes(kBytesPerInput * x.depth) {}

  void run(const LinearTask& task) {
    if constexpr (Multiplier<Input>::kUsesAmx) {
      run_with_amx(task);
    } else if (kTwoPanelRows > 0 && task.rows <= kTwoPanelRows) {
      run_few_rows(task);
    } else if (task.rows <= kRows) {
      run_one_tile(task);
    } else {
      run_in_vectors(task);
    }
  }

 private:
  static constexpr int kRows = Multiplier<Input>::kRows;
  static constexpr int kTwoPanelRows = Multiplier<Input>::kTwoPanelRows;
  static constexpr size_t kBytesPerInput = kPanelWidth * sizeof(Weight);

  // In float32, one panel has too few independent sums to hide the multiplier's latency, so this
  // multiplies both of the task's panels at once. The loop is memory-bound. Its prefetches stay a
  // short way ahead, and run on into the next task's panels.
  void run_few_rows(const LinearTask& task) {
    const auto ahead = [from = start_of(task.first_panel), size = panel_bytes](size_t k) {
      const size_t offset = k * kBytesPerInput + kPrefetchDistance;
      const char* first = from + (offset < size ? offset : offset + size);
      prefetch(first, kBytesPerInput);
      prefetch(first + size, kBytesPerInput);
    };
    multiply<2>(task.first_row, task.rows, task.first_panel, ahead);
  }

  // Each weight is read once, so prefetch only a page ahead. A whole panel would not stay in L1.
  void run_one_tile(const LinearTask& task) {
    for (int panel = task.first_panel; panel < task.first_panel + 2; ++panel) {
      const auto ahead = [from = start_of(panel) + kPageBytes](size_t k) {
        prefetch(from + k * kBytesPerInput, kBytesPerInput);
      };
      multiply<1>(task.first_row, task.rows, panel, ahead);
    }
  }

  // Each tile prefetches its share of the next panel, to overlap loads with arithmetic.
  void run_in_vectors(const LinearTask& task) {
    const size_t step = ceil_div(kBytesPerInput, ceil_div(task.rows, kRows));
    for (int panel = task.first_panel; panel < task.first_panel + 2; ++panel) {
      const char* from = start_of(panel + 1);
      for_each_tile<kRows>(task.rows, [&](int first, int rows) {
        const auto ahead = [from, step](size_t k) { prefetch(from + k * step); };
        multiply<1>(task.first_row + first, rows, panel, ahead);
        from += step * x.depth;
      });
    }
  }

  // Like run_in_vectors, but AMX is so fast that it waits on memory at every batch size. So this
  // prefetches several pages at once, prefetches the outputs too, and leaves alone any panel that
  // another core will read.
  void run_with_amx(const LinearTask& task) {
    if (task.starts_range) RangePrefetcher(start_of(task.first_panel), panel_bytes, 1)();
    const int calls = ceil_div(task.rows, kRows) * x.depth * 2 / kBFloat16Depth;
    for (int panel = task.first_panel; panel < task.first_panel + 2; ++panel) {
      const bool is_last = task.ends_range && panel > task.first_panel;
      RangePrefetcher ahead(start_of(panel + 1), is_last ? 0 : panel_bytes, calls);
      for_each_tile<kRows>(task.rows, [&](int first, int rows) {
        prefetch_outputs(matrix, panel, task.first_row + first, rows, y);
        multiply<1>(task.first_row + first, rows, panel, ahead);
      });
    }
  }

  const char* start_of(int panel) const {
    return static_cast<const char*>(matrix.panels) + panel * panel_bytes;
  }

  template <int Count, class Prefetch>
  OCTAVO_INLINE void multiply(size_t first_row, int rows, int panel, Prefetch& ahead) {
    constexpr int kWidth = Count * kPanelWidth;
    alignas(64) float sums[kRows * kWidth];
    const Input* inputs = x.data + first_row * x.stride;
    const Weight* weights = reinterpret_cast<const Weight*>(start_of(panel));
    Product<Input, Weight> product{inputs, x.stride, weights, x.depth, sums, kWidth, false};
    const bool sums_are_outputs = y.dtype == DType::float32 && !matrix.bias && !matrix.gated &&
                                  !matrix.addends && matrix.activation == Activation::none &&
                                  (panel + Count) * kPanelWidth <= matrix.outputs;
    if (sums_are_outputs) {
      product.sums =
          static_cast<float*>(y.data) + first_row * matrix.output_stride + panel * kPanelWidth;
      product.sum_stride = matrix.output_stride;
    }
    for (int p = 0; p < Count; ++p) prefetch_addends(matrix, panel + p, first_row, rows);
    multiplier.template multiply<Count>(rows, product, ahead);
    if (sums_are_outputs) return;
    for (int p = 0; p < Count; ++p)
      finish_panel(matrix, panel + p, sums + p * kPanelWidth, kWidth, first_row, rows, y);
  }

  const Matrix& matrix;
  const Inputs<Input>& x;
  const HiddenStates y;
  const size_t panel_bytes;
  Multiplier<Input> multiplier;
};

template <class Weight, class Input>
void run_linear_tasks(ThreadPool& pool, const Matrix& matrix, const Inputs<Input>& x, int rows,
                      HiddenStates y) {
  for_each_linear_task(
      pool, matrix, rows, x.depth * sizeof(Input), Multiplier<Input>::kRows, 4,
      [&](const LinearTask& task) { LinearKernel<Input, Weight>(matrix, x, y).run(task); });
}

// Rounds x to bfloat16, in the calling thread's scratch memory.
Inputs<Pair> round_inputs(ThreadPool& pool, const float* x, int rows, int width) {
  constexpr int kTaskRows = 16;
  const int padded = round_up(width, kBFloat16Depth);
  const size_t stride = odd_lines(padded / 2);
  Pair* const rounded = scratch<Pair>(Scratch::inputs, rows * stride);
  pool.run(ceil_div(rows, kTaskRows), [=](int task) {
    for (int row = task * kTaskRows; row < minimum(rows, (task + 1) * kTaskRows); ++row) {
      const float* from = x + size_t(row) * width;
      for (int i = 0; i < padded; i += 2 * kLanes) {
        store_two(rounded + row * stride + i / 2, load(from + i, width - i, 0),
                  load(from + i + kLanes, width - i - kLanes, 0));
      }
    }
  });
  return {rounded, stride, size_t(padded / 2)};
}

// Calls body(panels), with the pointer cast to the type of the matrix's elements.
template <class Body>
OCTAVO_INLINE void dispatch_weights(const Matrix& matrix, const Body& body) {
  if (matrix.compute_dtype == DType::bfloat16) return body(static_cast<const Pair*>(matrix.panels));
  if (matrix.dtype == DType::float16) return body(static_cast<const Half*>(matrix.panels));
  if (matrix.dtype == DType::bfloat16) return body(static_cast<const BFloat16*>(matrix.panels));
  body(static_cast<const float*>(matrix.panels));
}

template <class Weight>
void linear_with(const Weight*, ThreadPool& pool, const Matrix& matrix, HiddenStates x, int rows,
                 HiddenStates y) {
  const float* const floats = static_cast<const float*>(x.data);
  const size_t depth = matrix.inputs / kValuesIn<Weight>;
  if constexpr (kValuesIn<Weight> == 1) {
    run_linear_tasks<Weight>(pool, matrix, Inputs<float>{floats, depth, depth}, rows, y);
  } else {
    const Inputs<Pair> rounded = x.dtype == DType::bfloat16
                                     ? Inputs<Pair>{static_cast<const Pair*>(x.data), depth, depth}
                                     : round_inputs(pool, floats, rows, matrix.inputs);
    run_linear_tasks<Weight>(pool, matrix, rounded, rows, y);
  }
}

// y = activation(x * matrix + bias).
void linear(ThreadPool& pool, const Matrix& matrix, HiddenStates x, int rows, HiddenStates y) {
  dispatch_weights(matrix, [&](auto panels) { linear_with(panels, pool, matrix, x, rows, y); });
}

// The weight between one input and one output.
template <class Weight>
OCTAVO_INLINE float weight_at(const Weight* panels, size_t inputs, size_t input, size_t output) {
  Vec both[2];
  load_two(panels + (output / kPanelWidth * inputs + input) * kPanelWidth, both[0], both[1]);
  return both[output % kPanelWidth / kLanes][output % kLanes];
}

OCTAVO_INLINE float weight_at(const Pair* panels, size_t inputs, size_t input, size_t output) {
  const size_t depth = round_up(inputs, kBFloat16Depth) / 2;
  const UintVec pair = broadcast(
      panels[(output / kPanelWidth * depth + input / 2) * kPanelWidth + output % kPanelWidth]);
  return (input % 2 ? high_halves(pair) : low_halves(pair))[0];
}

// An embedding lookup: reads rows of the original matrix out of the panels, so that tied embeddings
// need only one copy.
void gather(ThreadPool& pool, const Matrix& matrix, const int32_t* ids, int rows, float* y) {
  const size_t inputs = matrix.inputs;
  dispatch_weights(matrix, [&](auto panels) {
    pool.run(rows, [=](int row) {
      for (size_t k = 0; k < inputs; ++k)
        y[row * inputs + k] = weight_at(panels, inputs, k, ids[row]);
    });
  });
}

}  // namespace
}  // namespace octavo
