// LoRA adapters: each row's adapter, and each matrix's part of the adapters' weights.
#pragma once

#include <map>

#include "bindings.h"

namespace octavo {

// The current batch's rows, sorted by adapter once for all layers.
class AdapterRows {
 public:
  // Some rows with one adapter: a range of `rows()`.
  struct Tile {
    int slot, first, count;
  };

  // Takes each row's slot. Slot 0 is the base model. Without `slots`, every row has slot 0.
  void select(const std::optional<Ints>& slots);

  const std::vector<Tile>& tiles() const { return tiles_; }
  const std::vector<int32_t>& rows() const { return rows_; }
  size_t batch_rows() const { return batch_rows_; }

 private:
  std::vector<Tile> tiles_;
  std::vector<int32_t> rows_;
  size_t batch_rows_ = 0;
};

// The adapters of one matrix, whose outputs may be those of several sections side by side.
class MatrixAdapters {
 public:
  MatrixAdapters(Runtime& runtime, const AdapterRows& batch, int inputs, std::vector<int> outputs);

  // `panels` is as in LoraWeights. A section that the adapter leaves alone has rank 0.
  void load(int slot, Bytes panels, DType dtype, std::vector<int> ranks, std::vector<float> scales);
  void unload(int slot) { loaded_.erase(slot); }

  // Computes the matrix's `addends`. They are valid until the next call, on this or any matrix.
  const float* const* addends(HiddenStates x, size_t rows) const {
    return batch_.tiles().empty() ? nullptr : compute(x, rows);
  }

  const int inputs, outputs;

 private:
  struct Loaded {
    Bytes panels;
    std::vector<LoraSection> sections;
    LoraWeights weights;
  };

  const float* const* compute(HiddenStates x, size_t rows) const;

  Runtime& runtime_;
  const AdapterRows& batch_;
  std::vector<int> section_outputs_;
  std::map<int, Loaded> loaded_;
};

}  // namespace octavo
