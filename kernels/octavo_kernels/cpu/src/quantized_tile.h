// The inner loop of every quantised product: a few rows of inputs, times a chunk of weights.
#pragma once

#include "prefetch.h"
#include "quantized_formats.h"
#include "quantized_scales.h"

namespace octavo {
namespace {

// The most rows whose integer sums fit in 16 registers, and whose float sums also fit in 32.
// Without FMA, intermediate values need more registers.
constexpr int kTileRows = kHasFma ? 6 : kRegisters / 8;

// The bytes of one unit's codes in a panel.
template <class Format>
constexpr size_t kCodeBytes = Format::kBits * 2 * sizeof(Vec);

// A chunk's weights, as they are stored, in one panel or in two that lie `apart`.
template <class Format, int Panels = 1>
struct StoredWeights {
  using Codes = Format;

  OCTAVO_INLINE IntVec operator()(size_t unit, int step, int v) const {
    return Format::weights(codes + v / 2 * apart + unit * kCodeBytes<Format>, step, v % 2);
  }

  // With a single tile, this must prefetch whole panels. The scales add under a bit per weight.
  // The lines are spread over a unit's steps, since a burst of prefetches stalls the loads.
  OCTAVO_INLINE void prefetch(const char* from, size_t, int step) const {
    constexpr int kLines = Panels * ceil_div(kCodeBytes<Format> + 2 * sizeof(Vec), kLineBytes);
    constexpr int kMostInStep = ceil_div(kLines, Format::kSteps);
    OCTAVO_UNROLL
    for (int count = 0; count < kMostInStep; ++count) {
      const int i = ceil_div(step * kLines, Format::kSteps) + count;
      if (i * Format::kSteps / kLines == step)
        __builtin_prefetch(from + i % Panels * apart + i / Panels * kLineBytes);
    }
  }

  // Unpacking needs registers too, and needs more for a second plane of bits, or for a table.
  static constexpr bool kIsSimple = Format::kBits % 4 == 0 && !std::is_same_v<Format, Float4Format>;
  static constexpr int kRows = maximum(1, kTileRows - !kIsSimple - (kRegisters == 16));
  static constexpr int kVectors = 2 * Panels;
  const char* codes;
  size_t apart = 0;
};

// A chunk's weights, once they are unpacked.
template <class Format>
struct UnpackedWeights {
  using Codes = Format;

  OCTAVO_INLINE IntVec operator()(size_t unit, int step, int v) const {
    return vectors[unit][step][v];
  }

  static OCTAVO_INLINE void prefetch(const char* from, size_t bytes, int step) {
    if (step == 0) octavo::prefetch(from, bytes);
  }

  static constexpr int kRows = kTileRows, kVectors = 2;
  const IntVec (*vectors)[Format::kSteps][2];
};

// What a unit's sum starts from. winograd.h overloads this function and the next.
template <class Weights, class Unit>
OCTAVO_INLINE IntVec first_dot(const Weights&, const Unit&, size_t, int) {
  return IntVec{};
}

// Adds one step's products to the sums of every row.
template <class Weights, class Unit, int Rows, int Vectors>
OCTAVO_INLINE void add_step(const Weights& weights, const Unit* inputs, size_t unit, int step,
                            IntVec (&dots)[Rows][Vectors]) {
  using Format = typename Weights::Codes;
  IntVec codes[Vectors];
  OCTAVO_UNROLL
  for (int v = 0; v < Vectors; ++v) codes[v] = weights(unit, step, v);
  OCTAVO_UNROLL
  for (int r = 0; r < Rows; ++r) {
    const IntVec x = (IntVec)broadcast(inputs[r * kChunk<Format>].words[step]);
    OCTAVO_UNROLL
    for (int v = 0; v < Vectors; ++v) pin(dots[r][v] = Format::add(step, dots[r][v], codes[v], x));
  }
}

// Makes the compiler load values again after this point, and not keep them on the stack.
OCTAVO_INLINE void forget_loads() { asm volatile("" ::: "memory"); }

// A tile's float sums. They stay in registers where they fit, which saves each unit's stores.
template <int Rows, int Vectors>
struct TileSums {
  static constexpr bool kAreKept = kHasFma && 2 * Rows * Vectors + 8 <= kRegisters;
  static constexpr int offset(int r, int v) { return (r * Vectors + v) * kLanes; }

  OCTAVO_INLINE Vec get(int r, int v) const {
    return kAreKept ? kept[r][v] : load(memory + offset(r, v));
  }

  OCTAVO_INLINE void set(int r, int v, Vec y) {
    if (!kAreKept) return store(memory + offset(r, v), y);
    pin(y);
    kept[r][v] = y;
  }

  float* memory;
  Vec kept[Rows][Vectors];
};

// Adds a chunk's product to `sums`, [Rows][vectors], and may overwrite `spare`, of the same size.
// For each unit it prefetches `ahead_bytes`. A second panel's scales follow a whole chunk's of the
// first.
template <int Rows, class Format, bool Symmetric, class Weights>
OCTAVO_NOINLINE void multiply_units(const typename Format::Unit* inputs, Weights weights,
                                    const Scales* scales, size_t units, float* sums, float* spare,
                                    const char* ahead, size_t ahead_bytes) {
  constexpr int kSteps = Format::kSteps / Format::kSubGroups, kVectors = Weights::kVectors;
  TileSums<Rows, kVectors> tile;
  tile.memory = Format::kSharesScale ? spare : sums;
  for_each_sum<Rows, kVectors>([&](int r, int v) {
    tile.set(r, v, Format::kSharesScale ? Vec{} : load(sums + tile.offset(r, v)));
  });
  for (size_t unit = 0; unit < units; ++unit, ++inputs, ahead += ahead_bytes) {
    OCTAVO_UNROLL
    for (int part = 0; part < Format::kSubGroups; ++part, ++scales) {
      IntVec dots[Rows][kVectors];
      for_each_sum<Rows, kVectors>([&](int r, int v) {
        dots[r][v] = first_dot(weights, inputs[r * kChunk<Format>], unit, v);
      });
      OCTAVO_UNROLL
      for (int step = part * kSteps; step < (part + 1) * kSteps; ++step) {
        forget_loads();
        weights.prefetch(ahead, ahead_bytes, step);
        add_step(weights, inputs, unit, step, dots);
      }
      forget_loads();
      OCTAVO_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const Vec scale = broadcast(inputs[r * kChunk<Format>].scale);
        const Vec sum = broadcast(inputs[r * kChunk<Format>].sums[part]);
        OCTAVO_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          const Scales& own = scales[v / 2 * kChunk<Format> * Format::kSubGroups];
          Vec total = Format::total(dots[r][v]), y = tile.get(r, v);
          if (!Format::kSharesScale)
            total = Symmetric ? multiply_add(total, scale, sum) : total * scale;
          if (!Symmetric) y = multiply_add(sum, own.offset[v % 2], y);
          tile.set(r, v, multiply_add(total, own.scale[v % 2], y));
        }
      }
    }
  }
  forget_loads();
  OCTAVO_UNROLL
  for (int r = 0; r < Rows; ++r) {
    const Vec scale = broadcast((inputs - units)[r * kChunk<Format>].scale);
    OCTAVO_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      float* const to = sums + tile.offset(r, v);
      store(to,
            Format::kSharesScale ? multiply_add(tile.get(r, v), scale, load(to)) : tile.get(r, v));
    }
  }
}

}  // namespace
}  // namespace octavo
