// What LoRA adapters add to a linear layer: two thin products, always in float32 arithmetic.
#pragma once

#include "kernels.h"
#include "prefetch.h"
#include "tile.h"

namespace octavo {
namespace {

// sums = inputs * panels, for `count` panels of `depth` inputs.
template <class Weight>
void multiply_panels(const float* inputs, size_t input_stride, int rows, const Weight* panels,
                     int count, size_t depth, float* sums, size_t sum_stride) {
  constexpr size_t kBytesPerInput = kPanelWidth * sizeof(Weight);
  for_each_tile<Multiplier<float>::kRows>(rows, [&](int first, int tile_rows) {
    Product<float, Weight> product{inputs + first * input_stride, input_stride, panels, depth,
                                   sums + first * sum_stride,     sum_stride,   false};
    dispatch_constant<Multiplier<float>::kRows>(tile_rows, [&](auto constant) {
      for (int panel = 0; panel < count; ++panel) {
        const char* const from = reinterpret_cast<const char*>(product.panels) + kPageBytes / 2;
        multiply_in_vectors<constant.value, 1>(
            product, [from](size_t k) { prefetch(from + k * kBytesPerInput, kBytesPerInput); });
        product.panels += depth * kPanelWidth;
        product.sums += kPanelWidth;
      }
    });
  });
}

template <class Weight>
void lora_tile(const LoraTile& tile, HiddenStates x, size_t inputs, size_t addend_stride) {
  const LoraWeights& lora = *tile.weights;
  float* const gathered = scratch<float>(Scratch::inputs, tile.num_rows * inputs);
  for (int r = 0; r < tile.num_rows; ++r) {
    const size_t from = tile.rows[r] * inputs;
    if (x.dtype == DType::float32) {
      memcpy(gathered + r * inputs, address_of(x, from), inputs * sizeof(float));
    } else {
      for (size_t i = 0; i < inputs; ++i) gathered[r * inputs + i] = value_at(x, from + i);
    }
  }

  const Weight* panels = static_cast<const Weight*>(lora.panels);
  const int stride = round_up(lora.total_rank, kPanelWidth);
  float* low_rank = scratch<float>(Scratch::outputs, tile.num_rows * stride);
  multiply_panels(gathered, inputs, tile.num_rows, panels, stride / kPanelWidth, inputs, low_rank,
                  stride);
  panels += stride * inputs;

  // A section's last panel may write past the section's end. The next section overwrites that.
  float* addends = tile.addends;
  for (const LoraSection* each = lora.sections; each < lora.sections + lora.num_sections; ++each) {
    for (int r = 0; r < tile.num_rows; ++r) {
      for (int i = 0; i < each->rank; ++i) low_rank[r * stride + i] *= each->scale;
    }
    const int count = ceil_div(each->outputs, kPanelWidth);
    multiply_panels(low_rank, stride, tile.num_rows, panels, count, each->rank, addends,
                    addend_stride);
    panels += size_t(count) * kPanelWidth * each->rank;
    low_rank += each->rank;
    addends += each->outputs;
  }
}

void lora(ThreadPool& pool, const LoraTile* tiles, int num_tiles, HiddenStates x, int inputs,
          size_t addend_stride) {
  pool.run(num_tiles, [&](int index) {
    const LoraTile& tile = tiles[index];
    if (tile.weights->dtype == DType::float16)
      return lora_tile<Half>(tile, x, inputs, addend_stride);
    if (tile.weights->dtype == DType::bfloat16)
      return lora_tile<BFloat16>(tile, x, inputs, addend_stride);
    lora_tile<float>(tile, x, inputs, addend_stride);
  });
}

}  // namespace
}  // namespace octavo
