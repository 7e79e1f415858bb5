// Matrix products on packed weights. Each output is summed over the inputs in order.
#pragma once

#include "kernels.h"
#include "simd.h"

namespace octavo {
namespace {

constexpr int kPanelWidth = 2 * kLanes;
constexpr int kTileRows = kRegisters == 32 ? 8 : 6;  // the most rows whose sums fit in registers
constexpr int kSmallBatchRows = kRegisters / 8;      // up to this many, a tile takes two panels
constexpr int kPrefetchDistance = 1024;              // in bytes
constexpr int kBlockBytes = 256 << 10;               // of input rows for each task, to fit in L2

// Loads a panel's two vectors of weights for one input, as float32.
template <class Weight>
OCTAVO_INLINE void load_pair(const Weight* from, Vec& first, Vec& second) {
  first = load(from);
  second = load(from + kLanes);
}

OCTAVO_INLINE void load_pair(const BFloat16* from, Vec& first, Vec& second) {
  const UintVec both = read_as<UintVec>(from);
  first = (Vec)(both << 16);
  second = (Vec)(both & 0xffff0000);
}

// Calls body(panels), with the pointer cast to the matrix's element type.
template <class Body>
OCTAVO_INLINE void dispatch_dtype(const Matrix& matrix, const Body& body) {
  switch (matrix.dtype) {
    case DType::float32:
      return body(static_cast<const float*>(matrix.panels));
    case DType::float16:
      return body(static_cast<const Half*>(matrix.panels));
    case DType::bfloat16:
      return body(static_cast<const BFloat16*>(matrix.panels));
  }
}

OCTAVO_INLINE Vec activate(Activation activation, Vec x) {
  switch (activation) {
    case Activation::none:
      break;
    case Activation::relu:
      return maximum(x, Vec{});
    case Activation::silu:
      return x / (1.0f + vector_exp(-x));
    case Activation::gelu:
      for (int lane = 0; lane < kLanes; ++lane)
        x[lane] *= 0.5f + 0.5f * erff(x[lane] * 0.70710678f);
      break;
    case Activation::gelu_tanh:  // (1 + tanh u) / 2 is the sigmoid of 2u
      return x / (1.0f + vector_exp(-1.59576912f * (x + 0.044715f * x * x * x)));
  }
  return x;
}

// Adds the bias to one panel's sums, activates them and writes them out.
void finish_panel(const Matrix& matrix, int panel, const Vec* sums, int rows, float* y) {
  const int column = panel * (matrix.gated ? kLanes : kPanelWidth);
  const int count = matrix.outputs - column;
  for (int row = 0; row < rows; ++row) {
    Vec first = sums[2 * row];
    Vec second = sums[2 * row + 1];
    if (matrix.bias) {
      first += load(matrix.bias + panel * kPanelWidth);
      second += load(matrix.bias + panel * kPanelWidth + kLanes);
    }
    float* out = y + size_t(row) * matrix.outputs + column;
    first = activate(matrix.activation, first);
    if (matrix.gated) {
      store(out, first * second, count);
    } else {
      store(out, first, count);
      store(out + kLanes, activate(matrix.activation, second), count - kLanes);
    }
  }
}

// Multiplies `Rows` rows of x by `Panels` panels, with all sums in registers. prefetch_address(k)
// is what to prefetch for the first panel while input k is multiplied.
template <int Rows, int Panels, class Weight, class PrefetchAddress>
void multiply_tile(const Matrix& matrix, const Weight* panels, int first_panel, const float* x,
                   float* y, PrefetchAddress prefetch_address) {
  const size_t inputs = matrix.inputs;
  const size_t panel_size = inputs * kPanelWidth;
  const Weight* weights = panels + first_panel * panel_size;
  Vec sums[Panels][Rows][2] = {};
  _Pragma("GCC unroll 2") for (size_t k = 0; k < inputs; ++k) {
    OCTAVO_UNROLL
    for (int p = 0; p < Panels; ++p) {
      __builtin_prefetch(prefetch_address(k) + p * panel_size * sizeof(Weight));
      Vec first, second;
      load_pair(weights + p * panel_size + k * kPanelWidth, first, second);
      OCTAVO_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const Vec input = broadcast(x[r * inputs + k]);
        sums[p][r][0] = multiply_add(input, first, sums[p][r][0]);
        sums[p][r][1] = multiply_add(input, second, sums[p][r][1]);
      }
    }
  }
  OCTAVO_UNROLL
  for (int p = 0; p < Panels; ++p) {
    Vec copy[Rows * 2];  // passing the address of `sums` would force it out of registers
    OCTAVO_UNROLL
    for (int i = 0; i < Rows * 2; ++i) copy[i] = sums[p][i / 2][i % 2];
    finish_panel(matrix, first_panel + p, copy, Rows, y);
  }
}

// Multiplies `rows` rows by the two panels from `first_panel`.
template <class Weight>
void multiply_pair(const Matrix& matrix, const Weight* panels, int first_panel, const float* x,
                   int rows, float* y) {
  constexpr size_t kBytesPerInput = kPanelWidth * sizeof(Weight);
  const auto start_of = [&](int panel) {
    return reinterpret_cast<const char*>(panels) + panel * kBytesPerInput * matrix.inputs;
  };
  if (rows <= kSmallBatchRows) {
    // One panel has too few independent sums to hide the FMA latency, so take both at once.
    // This case is memory-bound. Prefetch a short way ahead, running on into the next pair.
    const size_t panel_bytes = kBytesPerInput * matrix.inputs;
    const auto prefetch_address = [=, from = start_of(first_panel)](size_t k) {
      const size_t offset = k * kBytesPerInput + kPrefetchDistance;
      return from + (offset < panel_bytes ? offset : offset + panel_bytes);
    };
    return dispatch_constant<kSmallBatchRows>(rows, [&](auto count) {
      multiply_tile<count.value, 2>(matrix, panels, first_panel, x, y, prefetch_address);
    });
  }
  const int tiles = ceil_div(rows, kTileRows);
  for (int panel = first_panel; panel < first_panel + 2; ++panel) {
    for (int tile = 0; tile < tiles; ++tile) {
      // Each tile prefetches its share of the next panel, to overlap loads with arithmetic.
      const char* from = start_of(panel + 1) + kBytesPerInput * matrix.inputs * tile / tiles;
      const auto prefetch_address = [from, step = size_t(ceil_div(kBytesPerInput, tiles))](
                                        size_t k) { return from + k * step; };
      const size_t first = rows * tile / tiles;
      const size_t end = rows * (tile + 1) / tiles;
      dispatch_constant<kTileRows>(end - first, [&](auto count) {
        multiply_tile<count.value, 1>(matrix, panels, panel, x + first * matrix.inputs,
                                      y + first * matrix.outputs, prefetch_address);
      });
    }
  }
}

// y = activation(x * matrix + bias). A task is one block of rows and one pair of panels.
void linear(ThreadPool& pool, const Matrix& matrix, const float* x, int rows, float* y) {
  const int tiles_in_cache = maximum<int>(4, kBlockBytes / (kTileRows * matrix.inputs * 4));
  const int tiles = ceil_div(rows, kTileRows);
  const int blocks = ceil_div(tiles, tiles_in_cache);
  const int pairs = matrix.num_panels / 2;
  dispatch_dtype(matrix, [&](auto panels) {
    pool.run(blocks * pairs, [&](int task) {
      const int block = task / pairs;
      const size_t first = tiles * block / blocks * kTileRows;
      const size_t end = minimum(rows, tiles * (block + 1) / blocks * kTileRows);
      multiply_pair(matrix, panels, task % pairs * 2, x + first * matrix.inputs, end - first,
                    y + first * matrix.outputs);
    });
  });
}

// An embedding lookup: reads rows of the original matrix out of the panels, so that tied embeddings
// need only one copy.
void gather(const Matrix& matrix, const int32_t* ids, int rows, float* y) {
  dispatch_dtype(matrix, [&](auto panels) {
    for (int row = 0; row < rows; ++row) {
      const size_t panel = ids[row] / kPanelWidth;
      const size_t column = ids[row] % kPanelWidth;
      for (int k = 0; k < matrix.inputs; ++k) {
        Vec pair[2];
        load_pair(panels + (panel * matrix.inputs + k) * kPanelWidth, pair[0], pair[1]);
        *y++ = pair[column / kLanes][column % kLanes];
      }
    }
  });
}

}  // namespace
}  // namespace octavo
