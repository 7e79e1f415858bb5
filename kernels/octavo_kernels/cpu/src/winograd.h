// Winograd's inner product, for 8-bit weights and many rows.
//
// (a + y)(b + x) is ax + by + ab + xy, and the last two terms are known beforehand. So one product
// and two additions do the work of two steps. The sums are exact, so the results keep their bits.
#pragma once

#include "quantized_tile.h"

namespace octavo {
namespace {

// AMD's cores add vectors in four pipes and multiply in two, whereas Intel's share two pipes.
// Without VNNI, every product already needs an addition. With 16 registers, the terms would spill.
#if defined(__AVX512VNNI__)
constexpr bool kHasWinograd = true;
bool is_winograd_faster() { return __builtin_cpu_is("amd"); }
#else
constexpr bool kHasWinograd = false;
constexpr bool is_winograd_faster() { return false; }
#endif

constexpr int kMinPairedRows = 12;  // to repay the weights' corrections

// Two steps in three are paired, which keeps all four pipes equally busy.
constexpr bool starts_pair(int step) { return step % 3 == 0 && step + 1 < ByteFormat::kSteps; }

// Minus the sum of the terms ab, or xy. `words(step)` gives the weights, or the inputs.
template <class Words>
OCTAVO_INLINE IntVec pair_correction(const Words& words) {
  IntVec sums = {};
  OCTAVO_UNROLL
  for (int step = 0; step < ByteFormat::kSteps; ++step)
    if (starts_pair(step)) sums = dot_pairs(sums, words(step), words(step + 1));
  return (IntVec) - (UintVec)sums;
}

OCTAVO_INLINE void prepare_pairs(ByteFormat::Unit& unit) {
  const auto words = [&](int step) { return (IntVec)broadcast(unit.words[step]); };
  unit.pair_correction = ((Vec)pair_correction(words))[0];
}

// A chunk's unpacked weights, and their corrections.
struct PairedWeights : UnpackedWeights<ByteFormat> {
  PairedWeights(UnpackedWeights unpacked, int units, IntVec (*corrections)[2])
      : UnpackedWeights(unpacked), corrections(corrections) {
    for (int unit = 0; unit < units; ++unit) {
      for (int v = 0; v < 2; ++v)
        corrections[unit][v] = pair_correction([&](int step) { return vectors[unit][step][v]; });
    }
  }

  const IntVec (*corrections)[2];
};

OCTAVO_INLINE IntVec first_dot(const PairedWeights& weights, const ByteFormat::Unit& input,
                               size_t unit, int v) {
  return (IntVec)((UintVec)weights.corrections[unit][v] +
                  (UintVec)broadcast(input.pair_correction));
}

// An input is at most 127 * 256, so adding a weight cannot overflow 16 bits.
template <int Rows>
OCTAVO_INLINE void add_step(const PairedWeights& weights, const ByteFormat::Unit* inputs,
                            size_t unit, int step, IntVec (&dots)[Rows][2]) {
  if (step > 0 && starts_pair(step - 1)) return;
  if (!starts_pair(step))
    return add_step(UnpackedWeights<ByteFormat>(weights), inputs, unit, step, dots);
  Int16Vec a[2], b[2];
  OCTAVO_UNROLL
  for (int v = 0; v < 2; ++v)
    a[v] = (Int16Vec)weights(unit, step, v), b[v] = (Int16Vec)weights(unit, step + 1, v);
  OCTAVO_UNROLL
  for (int r = 0; r < Rows; ++r) {
    const Int16Vec x = (Int16Vec)broadcast(inputs[r * kChunk<ByteFormat>].words[step]);
    const Int16Vec y = (Int16Vec)broadcast(inputs[r * kChunk<ByteFormat>].words[step + 1]);
    OCTAVO_UNROLL
    for (int v = 0; v < 2; ++v)
      pin(dots[r][v] = dot_pairs(dots[r][v], (IntVec)(a[v] + y), (IntVec)(b[v] + x)));
  }
}

}  // namespace
}  // namespace octavo
