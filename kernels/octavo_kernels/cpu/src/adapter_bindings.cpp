#include "adapter_bindings.h"

#include <nanobind/stl/vector.h>

#include <numeric>

namespace octavo {
namespace {

constexpr int kTileRows = 24;

size_t round_up(size_t size, size_t multiple) {
  return (size + multiple - 1) / multiple * multiple;
}

}  // namespace

void AdapterRows::select(const std::optional<Ints>& slots) {
  tiles_.clear();
  rows_.clear();
  batch_rows_ = slots ? slots->size() : 0;
  for (size_t row = 0; row < batch_rows_; ++row) {
    if ((*slots)(row)) rows_.push_back(row);
  }
  std::stable_sort(rows_.begin(), rows_.end(),
                   [&](int a, int b) { return (*slots)(a) < (*slots)(b); });
  for (size_t i = 0; i < rows_.size(); ++i) {
    const int slot = (*slots)(rows_[i]);
    if (tiles_.empty() || tiles_.back().slot != slot || tiles_.back().count == kTileRows)
      tiles_.push_back({slot, int(i), 0});
    ++tiles_.back().count;
  }
}

MatrixAdapters::MatrixAdapters(Runtime& runtime, const AdapterRows& batch, int inputs,
                               std::vector<int> outputs)
    : inputs(inputs),
      outputs(std::accumulate(outputs.begin(), outputs.end(), 0)),
      runtime_(runtime),
      batch_(batch),
      section_outputs_(outputs) {}

void MatrixAdapters::load(int slot, Bytes panels, DType dtype, std::vector<int> ranks,
                          std::vector<float> scales) {
  const size_t count = section_outputs_.size();
  require(ranks.size() == count && scales.size() == count, "each section needs a rank and a scale");
  require(dtype != DType::int8, "the weights are not floats");
  const size_t panel_width = 2 * runtime_.table->lanes;
  std::vector<LoraSection> sections;
  int total_rank = 0;
  size_t size = 0;
  for (size_t i = 0; i < count; ++i) {
    require(ranks[i] >= 0, "a rank is negative");
    sections.push_back({section_outputs_[i], ranks[i], scales[i]});
    total_rank += ranks[i];
    size += round_up(section_outputs_[i], panel_width) * ranks[i];
  }
  size += round_up(total_rank, panel_width) * inputs;
  require(panels.size() == size * item_size(dtype), "the panels do not match the ranks");
  Loaded& own = loaded_[slot] = {panels, sections, {}};
  own.weights = {panels.data(), dtype, total_rank, own.sections.data(), int(count)};
}

const float* const* MatrixAdapters::compute(HiddenStates x, size_t rows) const {
  require(batch_.batch_rows() == rows, "the adapters were selected for another number of rows");
  const size_t stride = outputs + 2 * runtime_.table->lanes;
  float* const data = scratch_array<float>(Scratch::addends, batch_.rows().size() * stride);
  thread_local std::vector<const float*> of_rows;
  thread_local std::vector<LoraTile> tiles;
  of_rows.assign(rows, nullptr);
  tiles.clear();
  for (const auto [slot, first, count] : batch_.tiles()) {
    const auto found = loaded_.find(slot);
    if (found == loaded_.end()) continue;
    tiles.push_back({&found->second.weights, &batch_.rows()[first], count, data + first * stride});
    for (int i = first; i < first + count; ++i) of_rows[batch_.rows()[i]] = data + i * stride;
  }
  if (tiles.empty()) return nullptr;
  runtime_.run(runtime_.product_seconds, runtime_.table->lora, tiles.data(), int(tiles.size()), x,
               inputs, stride);
  return of_rows.data();
}

void bind_adapters(nb::module_& module) {
  using namespace nb::literals;
  nb::class_<AdapterRows>(module, "AdapterRows")
      .def(nb::init<>())
      .def("select", &AdapterRows::select, "slots"_a.none());
  nb::class_<MatrixAdapters>(module, "MatrixAdapters")
      .def(nb::init<Runtime&, const AdapterRows&, int, std::vector<int>>(), "runtime"_a, "batch"_a,
           "inputs"_a, "outputs"_a, nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>())
      .def("load", &MatrixAdapters::load, "slot"_a, no_copy("panels"), "dtype"_a, "ranks"_a,
           "scales"_a)
      .def("unload", &MatrixAdapters::unload, "slot"_a);
}

}  // namespace octavo
