// Linear layers on quantised weights.
//
// A panel is multiplied a chunk of inputs at a time. The chunk's scales are first converted to
// float32. A few rows then read the packed codes directly. For many rows, the codes are unpacked
// once into L1. Either way each unit's exact sum is scaled and added in the same order, with the
// same bits.
#pragma once

#include "linear_tasks.h"
#include "prefetch.h"
#include "quantized_formats.h"
#include "quantized_scales.h"

namespace octavo {
namespace {

// The most rows whose sums fit in registers. Without FMA, intermediate values need more registers.
constexpr int kTileRows = kHasFma ? Multiplier<float>::kRows : kRegisters / 8;
constexpr int kMinTiles = 64 / kTileRows;  // in a block of rows, to repay the unpacking

constexpr int kLeadBytes = 1024;  // of a single row's prefetches

// The units in a chunk.
template <class Format>
constexpr int kChunk = 128 / Format::kSteps;

// The bytes of one unit's codes in a panel.
template <class Format>
constexpr size_t kCodeBytes = Format::kBits * 2 * sizeof(Vec);

// A chunk's weights, as they are stored, in one panel or in two that lie `apart`.
template <class Format, int Panels = 1>
struct StoredWeights {
  OCTAVO_INLINE IntVec operator()(size_t unit, int step, int v) const {
    return Format::weights(codes + v / 2 * apart + unit * kCodeBytes<Format>, step, v % 2);
  }

  // With a single tile, this must prefetch whole panels. The scales add under a bit per weight.
  // The lines are spread over a unit's steps, since a burst of prefetches stalls the loads.
  OCTAVO_INLINE void prefetch(const char* from, size_t, int step) const {
    constexpr int kLines = Panels * ceil_div(kCodeBytes<Format> + 2 * sizeof(Vec), kLineBytes);
    OCTAVO_UNROLL
    for (int i = 0; i < kLines; ++i) {
      if (i * Format::kSteps / kLines == step)
        __builtin_prefetch(from + i % Panels * apart + i / Panels * kLineBytes);
    }
  }

  // Unpacking needs registers too, and needs more for a second plane of bits, or for a table.
  static constexpr bool kIsSimple = Format::kBits % 4 == 0 && !std::is_same_v<Format, Float4Format>;
  static constexpr int kRows =
      kRegisters > 16 ? kTileRows : maximum(1, kTileRows - (kIsSimple ? 1 : 2));
  static constexpr int kVectors = 2 * Panels;
  const char* codes;
  size_t apart = 0;
};

// A chunk's weights, once they are unpacked.
template <class Format>
struct UnpackedWeights {
  OCTAVO_INLINE IntVec operator()(size_t unit, int step, int v) const {
    return vectors[unit][step][v];
  }

  static OCTAVO_INLINE void prefetch(const char* from, size_t bytes, int step) {
    if (step == 0) octavo::prefetch(from, bytes);
  }

  static constexpr int kRows = kTileRows, kVectors = 2;
  const IntVec (*vectors)[Format::kSteps][2];
};

// Makes the compiler load values again after this point, and not keep them on the stack.
OCTAVO_INLINE void forget_loads() { asm volatile("" ::: "memory"); }

// Adds a chunk's product to `sums`, [Rows][vectors]. For each unit it prefetches `ahead_bytes`.
// A second panel's scales follow a whole chunk's of the first.
template <int Rows, class Format, bool Symmetric, class Weights>
OCTAVO_NOINLINE void multiply_units(const typename Format::Unit* inputs, Weights weights,
                                    const Scales* scales, size_t units, float* sums,
                                    const char* ahead, size_t ahead_bytes) {
  constexpr int kSteps = Format::kSteps / Format::kSubGroups, kVectors = Weights::kVectors;
  // With few rows the float sums stay in registers too, or each unit would wait for the last store.
  constexpr bool kKeepsSums = kHasFma && Rows * kVectors <= kRegisters / 4;
  Vec kept[Rows][kVectors];
  const auto address = [sums](int r, int v) { return sums + (r * kVectors + v) * kLanes; };
  if (kKeepsSums)
    for_each_sum<Rows, kVectors>([&](int r, int v) { kept[r][v] = load(address(r, v)); });
  for (size_t unit = 0; unit < units; ++unit, ++inputs, ahead += ahead_bytes) {
    OCTAVO_UNROLL
    for (int part = 0; part < Format::kSubGroups; ++part, ++scales) {
      IntVec dots[Rows][kVectors];
      for_each_sum<Rows, kVectors>([&](int r, int v) { dots[r][v] = IntVec{}; });
      OCTAVO_UNROLL
      for (int step = part * kSteps; step < (part + 1) * kSteps; ++step) {
        forget_loads();
        weights.prefetch(ahead, ahead_bytes, step);
        IntVec codes[kVectors];
        OCTAVO_UNROLL
        for (int v = 0; v < kVectors; ++v) codes[v] = weights(unit, step, v);
        OCTAVO_UNROLL
        for (int r = 0; r < Rows; ++r) {
          const IntVec x = (IntVec)broadcast(inputs[r * kChunk<Format>].words[step]);
          OCTAVO_UNROLL
          for (int v = 0; v < kVectors; ++v)
            pin(dots[r][v] = Format::add(step, dots[r][v], codes[v], x));
        }
      }
      forget_loads();
      OCTAVO_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const Vec scale = broadcast(inputs[r * kChunk<Format>].scale);
        const Vec sum = broadcast(inputs[r * kChunk<Format>].sums[part]);
        OCTAVO_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          const Scales& own = scales[v / 2 * kChunk<Format> * Format::kSubGroups];
          const Vec total = Format::total(dots[r][v]);
          Vec y = kKeepsSums ? kept[r][v] : load(address(r, v));
          if (!Symmetric) y = multiply_add(sum, own.offset[v % 2], y);
          y = multiply_add(Symmetric ? multiply_add(total, scale, sum) : total * scale,
                           own.scale[v % 2], y);
          if (kKeepsSums)
            pin(kept[r][v] = y);
          else
            store(address(r, v), y);
        }
      }
    }
  }
  if (kKeepsSums)
    for_each_sum<Rows, kVectors>([&](int r, int v) { store(address(r, v), kept[r][v]); });
}

// One linear layer, over one batch. `Symmetric` weights all have one zero point. The inputs' sums
// are then multiplied by the zero point beforehand, and the products need no offsets.
template <class Format, bool Symmetric>
class QuantizedLinear {
 public:
  QuantizedLinear(const QuantizedMatrix& matrix, int rows)
      : matrix(matrix),
        rows(rows),
        units(matrix.stored_inputs / kUnit),
        read_scales(scale_converter(matrix)),
        inputs(scratch<Unit>(Scratch::inputs, size_t(rows) * round_up(units, kUnits))) {}

  void run(ThreadPool& pool, HiddenStates x, HiddenStates y) const {
    constexpr int kTaskRows = 8;
    pool.run(ceil_div(rows, kTaskRows), [&](int task) {
      for (int row = task * kTaskRows; row < minimum(rows, (task + 1) * kTaskRows); ++row)
        prepare_row(x, row);
    });
    if constexpr (kHasFma) {  // without it, two panels would not fit in the registers
      if (rows == 1)
        return pool.run(matrix.num_panels / 2, [&](int i) { multiply_far_pair(i, y); });
    }
    for_each_linear_task(pool, matrix, rows, units * sizeof(Unit), kTileRows, kMinTiles,
                         [&](const LinearTask& task) {
                           float* sums = scratch<float>(Scratch::outputs, task.rows * kPanelWidth);
                           multiply_panel(task, task.first_panel, sums, y);
                           multiply_panel(task, task.first_panel + 1, sums, y);
                         });
  }

 private:
  using Unit = typename Format::Unit;
  static constexpr int kUnits = kChunk<Format>;

  Unit* input(size_t row, size_t unit) const {
    return inputs + (unit / kUnits * rows + row) * kUnits + unit % kUnits;
  }

  void prepare_row(HiddenStates x, size_t row) const {
    const float* from = static_cast<const float*>(x.data) + row * matrix.inputs;
    if (x.dtype != DType::float32 || matrix.order) {
      float* const stored = scratch<float>(Scratch::row, matrix.stored_inputs);
      for (int i = 0; i < matrix.stored_inputs; ++i) {
        const int index = matrix.order ? matrix.order[i] : i;
        stored[i] = index < 0 ? 0 : value_at(x, row * matrix.inputs + index);
      }
      from = stored;
    }
    for (int unit = 0; unit < units; ++unit) {
      Unit& to = *input(row, unit);
      Format::prepare(from + unit * kUnit, to);
      if (Symmetric)
        for (float& sum : to.sums) sum *= -middle_code(Format::kBits);
    }
  }

  // One row waits on memory, and a core reads two long streams faster than one. So this takes a
  // panel from each half of the matrix, and prefetches only a short way ahead.
  void multiply_far_pair(int index, HiddenStates y) const {
    constexpr int kParts = kUnits * Format::kSubGroups;
    const int half = matrix.num_panels / 2;
    const size_t apart = half * matrix.panel_bytes;
    const char* const panel = static_cast<const char*>(matrix.panels) + index * matrix.panel_bytes;
    const size_t unit_bytes = matrix.panel_bytes / units;
    alignas(64) float sums[2 * kPanelWidth] = {};
    for (int i = 0; i < 2; ++i) prefetch_addends(matrix, index + i * half, 0, 1);
    for (int first = 0; first < units; first += kUnits) {
      const int count = minimum(kUnits, units - first);
      Scales scales[2 * kParts];
      for (int i = 0; i < 2; ++i) {
        read_scales(matrix, panel + i * apart, first * Format::kSubGroups,
                    count * Format::kSubGroups, scales + i * kParts);
      }
      const char* const codes = panel + matrix.codes;
      const StoredWeights<Format, 2> stored{codes + first * kCodeBytes<Format>, apart};
      multiply_units<1, Format, Symmetric>(input(0, first), stored, scales, count, sums,
                                           codes + first * unit_bytes + kLeadBytes, unit_bytes);
    }
    for (int i = 0; i < 2; ++i)
      finish_panel(matrix, index + i * half, sums + i * kPanelWidth, 0, 0, 1, y);
  }

  // The panel's tiles each prefetch a part of the next panel, to overlap loads with arithmetic.
  void multiply_panel(const LinearTask& task, int index, float* sums, HiddenStates y) const {
    const char* const panel = static_cast<const char*>(matrix.panels) + index * matrix.panel_bytes;
    const char* ahead = panel + matrix.panel_bytes;
    const size_t ahead_bytes = ceil_div(matrix.panel_bytes, units * ceil_div(task.rows, kTileRows));
    for (int i = 0; i < task.rows * kPanelWidth; i += kLanes) store(sums + i, Vec{});
    for (int first = 0; first < units; first += kUnits) {
      const int count = minimum(kUnits, units - first);
      Scales scales[kUnits * Format::kSubGroups];
      read_scales(matrix, panel, first * Format::kSubGroups, count * Format::kSubGroups, scales);
      const auto multiply = [&](auto weights) {
        for_each_tile<kTileRows>(task.rows, [&](int row, int tile_rows) {
          float* const own = sums + row * kPanelWidth;
          const bool is_last = first + count == units;
          if (is_last) prefetch_outputs(matrix, index, task.first_row + row, tile_rows, y);
          if (is_last) prefetch_addends(matrix, index, task.first_row + row, tile_rows);
          dispatch_constant<decltype(weights)::kRows>(tile_rows, [&](auto constant) {
            multiply_units<constant.value, Format, Symmetric>(input(task.first_row + row, first),
                                                              weights, scales, count, own, ahead,
                                                              ahead_bytes);
          });
          ahead += count * ahead_bytes;
          if (is_last)
            finish_panel(matrix, index, own, kPanelWidth, task.first_row + row, tile_rows, y);
        });
      };
      const StoredWeights<Format> stored{panel + matrix.codes + first * kCodeBytes<Format>};
      if (task.rows <= stored.kRows) {
        multiply(stored);
        continue;
      }
      IntVec unpacked[kUnits][Format::kSteps][2];
      for (int unit = 0; unit < count; ++unit) {
        for_each_sum<Format::kSteps, 2>(
            [&](int step, int v) { unpacked[unit][step][v] = stored(unit, step, v); });
      }
      multiply(UnpackedWeights<Format>{unpacked});
    }
  }

  const QuantizedMatrix& matrix;
  const int rows, units;
  const ScaleConverter read_scales;
  Unit* const inputs;  // [chunks][rows][units in a chunk], so that a task reads them in sequence
};

// y = activation(x * matrix + bias).
void quantized_linear(ThreadPool& pool, const QuantizedMatrix& matrix, HiddenStates x, int rows,
                      HiddenStates y) {
  dispatch_format(matrix, [&](auto format) {
    using Format = decltype(format);
    if (is_symmetric(matrix))
      QuantizedLinear<Format, true>(matrix, rows).run(pool, x, y);
    else
      QuantizedLinear<Format, false>(matrix, rows).run(pool, x, y);
  });
}

// Dequantises the weights of one output.
template <class Format>
void dequantize_output(const QuantizedMatrix& matrix, size_t output, float* y) {
  const char* panel =
      static_cast<const char*>(matrix.panels) + output / kPanelWidth * matrix.panel_bytes;
  const int v = output % kPanelWidth / kLanes;
  for (int unit = 0; unit < matrix.stored_inputs / kUnit; ++unit) {
    Scales scales[Format::kSubGroups];
    scale_converter(matrix)(matrix, panel, unit * Format::kSubGroups, Format::kSubGroups, scales);
    for (int i = 0; i < kUnit; ++i) {
      const Scales& own = scales[i * Format::kSubGroups / kUnit];
      const Vec offset =
          is_symmetric(matrix) ? own.scale[v] * -middle_code(matrix.bits) : own.offset[v];
      const Vec codes = Format::codes_at(panel + matrix.codes + unit * kCodeBytes<Format>, i, v);
      const int input = matrix.order ? matrix.order[unit * kUnit + i] : unit * kUnit + i;
      if (input >= 0) y[input] = (codes * own.scale[v] + offset)[output % kLanes];
    }
  }
}

// An embedding lookup.
void quantized_gather(ThreadPool& pool, const QuantizedMatrix& matrix, const int32_t* ids, int rows,
                      float* y) {
  dispatch_format(matrix, [&](auto format) {
    pool.run(rows, [&](int row) {
      dequantize_output<decltype(format)>(matrix, ids[row], y + size_t(row) * matrix.inputs);
    });
  });
}

}  // namespace
}  // namespace octavo
