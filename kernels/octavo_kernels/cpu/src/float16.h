// float16, which is only ever stored: it is converted to float32 before any arithmetic.
#pragma once

#include "simd.h"

namespace octavo {
namespace {

enum class Half : uint16_t {};

OCTAVO_INLINE Vec from_halves(ShortVec halves) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, (__m256i)halves);
#elif defined(__AVX2__)
  return _mm256_cvtph_ps((__m128i)halves);
#elif defined(__aarch64__)
  return vcvt_f32_f16((float16x4_t)halves);
#else
  const UintVec half = __builtin_convertvector(halves, UintVec);
  const UintVec magnitude = half & 0x7fff;
  const UintVec finite = (UintVec)((Vec)(magnitude << 13) * 0x1p112f);  // rebiases the exponent
  return (Vec)(finite | ((UintVec)(magnitude >= 0x7c00) & 0x7f800000) | (half ^ magnitude) << 16);
#endif
}

OCTAVO_INLINE Vec load(const Half* from) { return from_halves(read_as<ShortVec>(from)); }

// Rounds to nearest, with ties to even.
OCTAVO_INLINE void store(Half* to, Vec x) {
#if defined(__AVX512F__)
  const __m256i halves = _mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__AVX2__)
  const __m128i halves = _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__aarch64__)
  const float16x4_t halves = vcvt_f16_f32(x);
#else
  const UintVec bits = (UintVec)x & 0x7fffffff;
  const Vec magnitude = (Vec)bits;
  // The addition does the rounding.
  const UintVec subnormal = (UintVec)(magnitude + 0.5f) - 0x3f000000;
  const UintVec normal = (bits - (112u << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
  const UintVec special = magnitude != magnitude ? UintVec{} + 0x7e00 : UintVec{} + 0x7c00;
  const UintVec half = magnitude < 0x1p-14f ? subnormal : magnitude < 65520.0f ? normal : special;
  const ShortVec halves = __builtin_convertvector(half | ((UintVec)x ^ bits) >> 16, ShortVec);
#endif
  memcpy(to, &halves, sizeof halves);
}

}  // namespace
}  // namespace octavo
