// Converts a quantised panel's scales, zero points and mins to the one form that the products take.
#pragma once

#include "bfloat16.h"
#include "float16.h"
#include "integers.h"
#include "kernels.h"

namespace octavo {
namespace {

// The weights of one sub-group of a panel are scale * code + offset. Symmetric weights have no
// `offset`, since their zero point is always the middle code.
struct Scales {
  Vec scale[2], offset[2];
};

// The zero point of symmetric weights, as it is stored: 8-bit codes are signed.
constexpr float middle_code(int bits) { return bits == 8 ? 0 : 1 << (bits - 1); }

bool is_symmetric(const QuantizedMatrix& matrix) { return !matrix.zeros && !matrix.mins; }

// Which of its optional fields a matrix has.
enum Fields { kZeros = 1, kMins = 2, kSubScales = 4, kSubMins = 8 };

// Converts the scales of `count` sub-groups of a panel, from `first` on.
template <class Scale, int Has>
void convert_scales(const QuantizedMatrix& matrix, const char* panel, unsigned first,
                    unsigned count, Scales* __restrict to) {
  const unsigned in_group = unsigned(matrix.group_size) / sub_group_size(matrix.bits);
  const float stored_zero = matrix.bits == 8 ? 128 : 0;  // the code that is stored as 0
  const Vec middle = broadcast(Has & kMins ? stored_zero : -middle_code(matrix.bits));
  size_t group = first / in_group;
  for (size_t i = first, left = in_group - first % in_group; i < first + count; ++i, ++to) {
    OCTAVO_UNROLL
    for (int v = 0; v < 2; ++v) {
      const auto field = [&](auto type, size_t start, size_t index) {
        return load(reinterpret_cast<const decltype(type)*>(panel + start) +
                    (2 * index + v) * kLanes);
      };
      Vec scale = field(Scale{}, 0, group);
      if (Has & kSubScales) scale *= field(int8_t{}, matrix.sub_scales, i);
      Vec offset =
          scale * (Has & kZeros ? stored_zero - field(uint8_t{}, matrix.zeros, group) : middle);
      if (Has & kMins) {
        const Vec min = field(Scale{}, matrix.mins, group);
        offset += Has & kSubMins ? min * field(int8_t{}, matrix.sub_mins, i) : min;
      }
      to->scale[v] = scale;
      if (Has & (kZeros | kMins)) to->offset[v] = offset;
    }
    if (--left == 0) ++group, left = in_group;
  }
}

using ScaleConverter = decltype(&convert_scales<float, 0>);

// Dispatches once on the fields. Testing them for each sub-group would take a quarter of a single
// row's time.
template <class Scale>
ScaleConverter scale_converter(const QuantizedMatrix& matrix) {
  if (matrix.sub_mins) return convert_scales<Scale, kMins | kSubScales | kSubMins>;
  if (matrix.sub_scales) return convert_scales<Scale, kSubScales>;
  if (matrix.mins) return convert_scales<Scale, kMins>;
  return matrix.zeros ? convert_scales<Scale, kZeros> : convert_scales<Scale, 0>;
}

ScaleConverter scale_converter(const QuantizedMatrix& matrix) {
  if (matrix.scale_dtype == DType::float16) return scale_converter<Half>(matrix);
  if (matrix.scale_dtype == DType::bfloat16) return scale_converter<BFloat16>(matrix);
  return scale_converter<float>(matrix);
}

}  // namespace
}  // namespace octavo
