// The inner loop of every matrix product: a few rows of inputs, times a panel two vectors wide.
//
// The inputs' type selects the arithmetic: `float` for float32, and `Pair` for bfloat16. Each sum
// runs over the inputs in order, and does not depend on the tile's other rows.
#pragma once

#include "bfloat16.h"
#include "float16.h"
#include "kernels.h"
#include "simd.h"

namespace octavo {
namespace {

constexpr int kPanelWidth = 2 * kLanes;

// The operands of sums = inputs * panels. Strides and the depth are counted in elements.
template <class Input, class Weight>
struct Product {
  const Input* inputs;  // [rows][input_stride]
  size_t input_stride;
  const Weight* panels;  // [panels][depth][kPanelWidth]
  size_t depth;
  float* sums;  // [rows][sum_stride], with the panels side by side
  size_t sum_stride;
  bool accumulate;  // whether to add to what `sums` holds
};

// The number of values that a dot product's length must be a multiple of.
template <class Input>
constexpr int kDepthMultiple = kValuesIn<Input> == 1 ? 1 : kBFloat16Depth;

// Pads a stride to an odd number of cache lines, so that rows spread over all of the cache's sets.
// The stride counts 4-byte elements, and must be whole lines.
constexpr size_t odd_lines(size_t stride) { return stride | 16; }

// Loads a panel's two vectors for one input.
template <class Weight, class Vector>
OCTAVO_INLINE void load_two(const Weight* from, Vector& first, Vector& second) {
  first = load(from);
  second = load(from + kLanes);
}

OCTAVO_INLINE void load_two(const BFloat16* from, Vec& first, Vec& second) {
  const UintVec both = read_as<UintVec>(from);
  first = low_halves(both);
  second = high_halves(both);
}

// Calls body(r, v) for every row and vector, unrolled, so that an array stays in registers.
template <int Rows, int Vectors, class Body>
OCTAVO_INLINE void for_each_sum(const Body& body) {
  OCTAVO_UNROLL
  for (int r = 0; r < Rows; ++r) {
    OCTAVO_UNROLL
    for (int v = 0; v < Vectors; ++v) body(r, v);
  }
}

// Computes a product with all its sums in vector registers. prefetch(k) is called for each input.
template <int Rows, int Panels, class Input, class Weight, class Prefetch>
OCTAVO_NOINLINE void multiply_in_vectors(const Product<Input, Weight>& product, Prefetch prefetch) {
  const auto [inputs, input_stride, panels, depth, out, out_stride, accumulate] = product;
  const auto address = [to = out, stride = out_stride](int r, int v) {
    return to + r * stride + v * kLanes;
  };
  Vec sums[Rows][2 * Panels];
  for_each_sum<Rows, 2 * Panels>(
      [&, add = accumulate](int r, int v) { sums[r][v] = add ? load(address(r, v)) : Vec{}; });
  _Pragma("GCC unroll 2") for (size_t k = 0; k < depth; ++k) {
    prefetch(k);
    OCTAVO_UNROLL
    for (int p = 0; p < Panels; ++p) {
      decltype(broadcast(*inputs)) first, second;
      load_two(panels + (p * depth + k) * kPanelWidth, first, second);
      OCTAVO_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const auto input = broadcast(inputs[r * input_stride + k]);
        sums[r][2 * p] = multiply_add(input, first, sums[r][2 * p]);
        sums[r][2 * p + 1] = multiply_add(input, second, sums[r][2 * p + 1]);
      }
    }
  }
  for_each_sum<Rows, 2 * Panels>([&](int r, int v) { store(address(r, v), sums[r][v]); });
}

// Computes a task's products, one tile at a time. amx.h specialises it for bfloat16.
template <class Input>
struct Multiplier {
  // Registers that hold no sums. Without FMA or a dot product, intermediate values need more.
  static constexpr int kSpareRegisters =
      kHasFma && (kValuesIn<Input> == 1 || kHasDotProduct) ? 4 : 8;
  // The most rows whose sums fit in registers, with one panel and with two. Only float32 needs two
  // panels: a bfloat16 instruction uses twice the weights, so one panel already keeps up with
  // memory.
  static constexpr int kRows = minimum(8, (kRegisters - kSpareRegisters) / 2);
  static constexpr int kTwoPanelRows =
      kHasFma && kValuesIn<Input> == 1 ? (kRegisters - kSpareRegisters) / 6 : 0;

  static constexpr bool kUsesAmx = false;

  template <int Panels = 1, class Weight, class Prefetch>
  OCTAVO_INLINE void multiply(int rows, const Product<Input, Weight>& product, Prefetch prefetch) {
    dispatch_constant<Panels == 1 ? kRows : kTwoPanelRows>(
        rows, [&](auto count) { multiply_in_vectors<count.value, Panels>(product, prefetch); });
  }
};

// Cuts `rows` into the fewest and most even tiles of up to `MaxRows`, larger ones first, and calls
// body(first row, number of rows) for each.
template <int MaxRows, class Body>
OCTAVO_INLINE void for_each_tile(int rows, const Body& body) {
  for (int first = 0, tiles = ceil_div(rows, MaxRows); tiles > 0; --tiles) {
    const int count = rows - first == tiles * MaxRows ? MaxRows : ceil_div(rows - first, tiles);
    body(first, count);
    first += count;
  }
}

}  // namespace
}  // namespace octavo
