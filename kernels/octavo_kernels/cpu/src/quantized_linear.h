// Linear layers on quantised weights.
//
// A panel is multiplied a chunk of inputs at a time. The chunk's scales are first converted to
// float32. A few rows then read the packed codes directly. For many rows, the codes are unpacked
// once into L1. Either way each unit's exact sum is scaled and added in the same order, with the
// same bits.
#pragma once

#include "linear_tasks.h"
#include "quantized_tile.h"
#include "winograd.h"

namespace octavo {
namespace {

constexpr int kMinTiles = 64 / kTileRows;  // in a block of rows, to repay the unpacking
constexpr int kLeadBytes = 1024;           // of a single row's prefetches

// One linear layer, over one batch. `Symmetric` weights all have one zero point. The inputs' sums
// are then multiplied by the zero point beforehand, and the products need no offsets.
template <class Format, bool Symmetric>
class QuantizedLinear {
 public:
  QuantizedLinear(const QuantizedMatrix& matrix, int rows)
      : matrix(matrix),
        rows(rows),
        units(matrix.stored_inputs / kUnit),
        pairs_steps(kMayPair && rows >= kMinPairedRows && is_winograd_faster()),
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
  static constexpr bool kMayPair = kHasWinograd && std::is_same_v<Format, ByteFormat>;

  Unit* input(size_t row, size_t unit) const {
    return inputs + (unit / kUnits * rows + row) * kUnits + unit % kUnits;
  }

  void prepare_row(HiddenStates x, size_t row) const {
    const size_t start = row * matrix.inputs;
    if (matrix.order) {
      float* const stored = scratch<float>(Scratch::row, matrix.stored_inputs);
      for (int i = 0; i < matrix.stored_inputs; ++i)
        stored[i] = matrix.order[i] < 0 ? 0 : value_at(x, start + matrix.order[i]);
      prepare_units(stored, row);
    } else if (x.dtype == DType::float32) {
      prepare_units(static_cast<const float*>(x.data) + start, row);
    } else {
      prepare_units(static_cast<const BFloat16*>(x.data) + start, row);
    }
  }

  template <class Value>
  void prepare_units(const Value* from, size_t row) const {
    for (int first = 0; first < units; first += kUnits) {
      const int count = minimum(kUnits, units - first);
      Unit* const to = input(row, first);
      Format::template prepare<Symmetric>(from + first * kUnit, count, to);
      if constexpr (kMayPair)
        for (int unit = 0; unit < count && pairs_steps; ++unit) prepare_pairs(to[unit]);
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
    alignas(64) float sums[2 * kPanelWidth] = {}, spare[2 * kPanelWidth];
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
      multiply_units<1, Format, Symmetric>(input(0, first), stored, scales, count, sums, spare,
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
    alignas(64) float spare[kTileRows * kPanelWidth];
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
                                                              weights, scales, count, own, spare,
                                                              ahead, ahead_bytes);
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
      if constexpr (kMayPair) {
        if (pairs_steps) {
          IntVec corrections[kUnits][2];
          multiply(PairedWeights({unpacked}, count, corrections));
          continue;
        }
      }
      multiply(UnpackedWeights<Format>{unpacked});
    }
  }

  const QuantizedMatrix& matrix;
  const int rows, units;
  const bool pairs_steps;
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
