// bfloat16, and its dot product: pairs of bfloat16 are multiplied, and added to float32 sums.
//
// Each operation has a portable definition beside its instruction, so that any processor can run
// and test this arithmetic. The two agree bit for bit, except that the instruction treats subnormal
// weights and sums as zero.
#pragma once

#include "kernels.h"
#include "simd.h"

namespace octavo {
namespace {

enum class BFloat16 : uint16_t {};
// Two consecutive terms of a dot product. The first is in the low half.
enum class Pair : uint32_t {};

#if defined(__AVX512BF16__)
constexpr bool kHasDotProduct = true;
#else
constexpr bool kHasDotProduct = false;
#endif

// How many values an element of type T holds.
template <class T>
constexpr int kValuesIn = 1;
template <>
constexpr int kValuesIn<Pair> = 2;

OCTAVO_INLINE Vec low_halves(UintVec pairs) { return (Vec)(pairs << 16); }
OCTAVO_INLINE Vec high_halves(UintVec pairs) { return (Vec)(pairs & 0xffff0000); }

// Loads bfloat16 values into the low halves of a vector's lanes.
OCTAVO_INLINE UintVec load_bits(const BFloat16* from) {
#if defined(__AVX512F__)
  return (UintVec)_mm512_maskz_cvtepu16_epi32(0xffff, read_as<__m256i>(from));
#else
  return __builtin_convertvector(read_as<ShortVec>(from), UintVec);
#endif
}

OCTAVO_INLINE Vec load(const BFloat16* from) { return low_halves(load_bits(from)); }

// Rounds to nearest, with ties to even. A subnormal number becomes zero.
OCTAVO_INLINE void store(BFloat16* to, Vec x) {
#if defined(__AVX512BF16__)
  const __m256bh rounded = _mm512_maskz_cvtneps_pbh(0xffff, x);
#else
  const UintVec bits = (UintVec)x;
  UintVec wide = bits + 0x7fff + (bits >> 16 & 1);
  wide = x != x ? bits | 0x400000 : wide;
  wide = (bits & 0x7f800000) == 0 ? bits & 0x80000000 : wide;
  const ShortVec rounded = __builtin_convertvector(wide >> 16, ShortVec);
#endif
  memcpy(to, &rounded, sizeof rounded);
}

// Stores the first `count` lanes of x in y, starting at element `index`.
OCTAVO_INLINE void store(HiddenStates y, size_t index, Vec x, int count) {
  if (y.dtype == DType::float32) return store(static_cast<float*>(y.data) + index, x, count);
  BFloat16* const to = static_cast<BFloat16*>(y.data) + index;
  if (count >= kLanes) return store(to, x);
  BFloat16 rounded[kLanes];
  store(rounded, x);
  for (int lane = 0; lane < count; ++lane) to[lane] = rounded[lane];
}

OCTAVO_INLINE const char* address_of(HiddenStates y, size_t index) {
  return static_cast<const char*>(y.data) + index * item_size(y.dtype);
}

OCTAVO_INLINE float value_at(HiddenStates x, size_t index) {
  if (x.dtype == DType::float32) return read_as<float>(address_of(x, index));
  const uint32_t bits = uint32_t(read_as<uint16_t>(address_of(x, index))) << 16;
  return read_as<float>(&bits);
}

// Stores two vectors of consecutive values: as floats, or rounded to bfloat16 pairs.
OCTAVO_INLINE void store_two(float* to, Vec first, Vec second) {
  store(to, first);
  store(to + kLanes, second);
}

OCTAVO_INLINE void store_two(Pair* to, Vec first, Vec second) {
#if defined(__AVX512BF16__)
  const __m512bh rounded = _mm512_cvtne2ps_pbh(second, first);
  memcpy(to, &rounded, sizeof rounded);
#else
  store(reinterpret_cast<BFloat16*>(to), first);
  store(reinterpret_cast<BFloat16*>(to) + kLanes, second);
#endif
}

OCTAVO_INLINE UintVec load(const Pair* from) { return read_as<UintVec>(from); }
OCTAVO_INLINE UintVec broadcast(Pair pair) { return uint32_t(pair) + UintVec{}; }

// In each lane, adds the product of the high halves to c, and then that of the low halves. The
// products are exact in float32, so it does not matter whether they are fused with the additions.
OCTAVO_INLINE Vec multiply_add(UintVec a, UintVec b, Vec c) {
#if defined(__AVX512BF16__)
  return _mm512_dpbf16_ps(c, (__m512bh)a, (__m512bh)b);
#else
  c = multiply_add(high_halves(a), high_halves(b), c);
  return multiply_add(low_halves(a), low_halves(b), c);
#endif
}

}  // namespace
}  // namespace octavo
