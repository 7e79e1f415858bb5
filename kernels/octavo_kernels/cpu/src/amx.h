// bfloat16 products in Intel's AMX tile registers. With AMX, this file replaces tile.h's Multiplier
// for bfloat16.
//
// There are eight registers, each of up to 16 rows of 64 bytes. One instruction multiplies 16 rows
// of 16 pairs by 16 pairs of 16 columns. The instruction sums each run of 32 terms before adding
// that sum to the total, so its bits differ from the vector dot product's. A single row uses AMX
// too, so that a row's bits do not depend on the batch.
#pragma once

#include "tile.h"

#if defined(__AMX_BF16__)

namespace octavo {
namespace {

constexpr int kAmxRows = 16;

// These are assembly because GCC's intrinsics do not tell the compiler that they access memory.
template <int Tile>
OCTAVO_INLINE void load_tile(const void* from, size_t stride) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(stride), "i"(Tile) : "memory");
}

// The same load, for data that should not displace other data from the L1 cache.
template <int Tile>
OCTAVO_INLINE void stream_tile(const void* from, size_t stride) {
  asm volatile("tileloaddt1 (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(stride), "i"(Tile) : "memory");
}

template <int Tile>
OCTAVO_INLINE void store_tile(void* to, size_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(to), "r"(stride), "i"(Tile) : "memory");
}

template <int Tile>
OCTAVO_INLINE void zero_tile() {
  asm volatile("tilezero %%tmm%c0" : : "i"(Tile));
}

template <int Sums, int Inputs, int Weights>
OCTAVO_INLINE void multiply_tiles() {
  asm volatile("tdpbf16ps %%tmm%c0, %%tmm%c1, %%tmm%c2" : : "i"(Weights), "i"(Inputs), "i"(Sums));
}

// Computes a product in tile registers. 0 to 3 hold sums, 4 and 5 inputs, and 6 and 7 weights.
// Only a `Tall` product, of more than 16 rows, uses 2, 3 and 5. prefetch() is called every 16
// pairs.
template <bool Tall, class Prefetch>
OCTAVO_NOINLINE void multiply_with_amx(const Product<Pair, Pair>& product, Prefetch& prefetch) {
  constexpr size_t kWeightBytes = kPanelWidth * sizeof(Pair);
  const auto [inputs, input_stride, panels, depth, sums, sum_stride, accumulate] = product;
  const size_t input_bytes = input_stride * sizeof(Pair);
  const size_t sum_bytes = sum_stride * sizeof(float);
  float* const lower_sums = sums + kAmxRows * sum_stride;
  if (accumulate) {
    load_tile<0>(sums, sum_bytes);
    load_tile<1>(sums + kLanes, sum_bytes);
    if (Tall) load_tile<2>(lower_sums, sum_bytes);
    if (Tall) load_tile<3>(lower_sums + kLanes, sum_bytes);
  } else {
    zero_tile<0>();
    zero_tile<1>();
    if (Tall) zero_tile<2>();
    if (Tall) zero_tile<3>();
  }
  for (size_t k = 0; k < depth; k += kAmxRows) {
    const Pair* weights = panels + k * kPanelWidth;
    prefetch();
    stream_tile<4>(inputs + k, input_bytes);
    load_tile<6>(weights, kWeightBytes);
    multiply_tiles<0, 4, 6>();
    load_tile<7>(weights + kLanes, kWeightBytes);
    multiply_tiles<1, 4, 7>();
    if (Tall) {
      stream_tile<5>(inputs + kAmxRows * input_stride + k, input_bytes);
      multiply_tiles<2, 5, 6>();
      multiply_tiles<3, 5, 7>();
    }
  }
  store_tile<0>(sums, sum_bytes);
  store_tile<1>(sums + kLanes, sum_bytes);
  if (Tall) store_tile<2>(lower_sums, sum_bytes);
  if (Tall) store_tile<3>(lower_sums + kLanes, sum_bytes);
}

// Sizes the registers to each tile's rows, so that no further row is read or written. Other
// libraries on the thread resize the registers too, so a Multiplier must not outlive its task.
template <>
class Multiplier<Pair> {
 public:
  static constexpr int kRows = 2 * kAmxRows;
  static constexpr int kTwoPanelRows = 0;
  static constexpr bool kUsesAmx = true;

  template <int Panels = 1, class Prefetch>
  OCTAVO_INLINE void multiply(int rows, const Product<Pair, Pair>& product, Prefetch&& prefetch) {
    static_assert(Panels == 1);
    if (rows != configured_rows) configure(rows);
    if (rows > kAmxRows) return multiply_with_amx<true>(product, prefetch);
    multiply_with_amx<false>(product, prefetch);
  }

 private:
  void configure(int rows) {
    const uint8_t upper = minimum(rows, kAmxRows);
    const uint8_t lower = rows > kAmxRows ? rows - kAmxRows : upper;
    const struct alignas(64) {
      uint8_t palette, reserved[15];
      uint16_t row_bytes[16];
      uint8_t rows[16];
    } config = {1,
                {},
                {64, 64, 64, 64, 64, 64, 64, 64},
                {upper, upper, lower, lower, upper, lower, kAmxRows, kAmxRows}};
    asm volatile("ldtilecfg %0" : : "m"(config));
    configured_rows = rows;
  }

  int configured_rows = 0;
};

}  // namespace
}  // namespace octavo

#endif
