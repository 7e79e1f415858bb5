// 8-bit and 16-bit integers in vectors: their conversions, and their dot products.
//
// The sums are exact, so every instruction set gives the same results.
#pragma once

#include "simd.h"

namespace octavo {
namespace {

// One 8-bit value for each lane.
using ByteVec = int8_t __attribute__((vector_size(kLanes)));
// A whole register of 16-bit values.
using Int16Vec = int16_t __attribute__((vector_size(kLanes * 4)));

OCTAVO_INLINE IntVec load_integers(const int8_t* from) {
#if defined(__AVX512F__)
  return (IntVec)_mm512_maskz_cvtepi8_epi32(0xffff, read_as<__m128i>(from));
#elif defined(__AVX2__)
  return (IntVec)_mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(from)));
#else
  return __builtin_convertvector(read_as<ByteVec>(from), IntVec);
#endif
}

OCTAVO_INLINE Vec to_floats(IntVec x) { return __builtin_convertvector(x, Vec); }
OCTAVO_INLINE Vec load(const int8_t* from) { return to_floats(load_integers(from)); }
OCTAVO_INLINE Vec load(const uint8_t* from) {
  return to_floats(load_integers(reinterpret_cast<const int8_t*>(from)) & 0xff);
}

// Adding this rounds to nearest, with ties to even, and leaves the integer in the low bits.
constexpr float kRounder = 0x1.8p23f;

// Rounds a vector that is within the type's range.
OCTAVO_INLINE void store(int16_t* to, Vec x) {
  const ShortVec rounded = __builtin_convertvector((UintVec)(x + kRounder), ShortVec);
  memcpy(to, &rounded, sizeof rounded);
}

OCTAVO_INLINE void store(int8_t* to, Vec x) {
#if defined(__AVX512F__)  // GCC would narrow a lane at a time
  const __m128i rounded = _mm512_maskz_cvtepi32_epi8(0xffff, (__m512i)(x + kRounder));
#elif defined(__AVX2__)
  const __m256i bytes = _mm256_shuffle_epi8((__m256i)(x + kRounder), _mm256_set1_epi32(0x0c080400));
  const __m128i rounded =
      _mm_unpacklo_epi32(_mm256_castsi256_si128(bytes), _mm256_extracti128_si256(bytes, 1));
#else
  const ByteVec rounded = __builtin_convertvector((IntVec)(x + kRounder), ByteVec);
#endif
  memcpy(to, &rounded, kLanes);
}

// The greatest magnitude in a vector, but never so small that its inverse overflows.
OCTAVO_INLINE Vec max_magnitude(Vec x, Vec so_far = broadcast(1e-30f)) {
  return maximum(so_far, (Vec)((IntVec)x & 0x7fffffff));
}

// The same of `size` values, or NaN if any is not finite. `at(i)` gives the vector from value i on.
template <class At>
OCTAVO_INLINE float greatest_magnitude(int size, const At& at) {
  Vec magnitudes = max_magnitude(Vec{}), zeros{};
  for (int i = 0; i < size; i += kLanes) {
    magnitudes = max_magnitude(at(i), magnitudes);
    zeros += at(i) * 0;
  }
  return max_lanes(magnitudes) + sum_lanes(zeros);
}

// Keeps a vector in a register here. Integer sums are exact, so the compiler would otherwise be
// free to compute all of a unit's products before it adds any, and would run out of registers.
template <class Vector>
OCTAVO_INLINE void pin(Vector& x) {
#if defined(__x86_64__)
  asm volatile("" : "+v"(x));
#elif defined(__aarch64__)
  asm volatile("" : "+w"(x));
#endif
}

// Replaces each byte, which is below 16, with its entry in the table.
OCTAVO_INLINE IntVec look_up_bytes(const uint8_t (&table)[16], IntVec x) {
#if defined(__AVX512BW__)
  return (IntVec)_mm512_shuffle_epi8(_mm512_maskz_broadcast_i32x4(0xffff, read_as<__m128i>(table)),
                                     (__m512i)x);
#elif defined(__AVX2__)
  return (IntVec)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(read_as<__m128i>(table)),
                                     (__m256i)x);
#elif defined(__aarch64__)
  return (IntVec)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)x);
#else
  using Bytes = int8_t __attribute__((vector_size(sizeof x)));
  Bytes found = {};
  OCTAVO_UNROLL
  for (int8_t i = 0; i < 16; ++i) pin(found |= ((Bytes)x == i) & int8_t(table[i]));
  return (IntVec)found;
#endif
}

// Adds to each lane the dot product of its two 16-bit values in `a` and in `b`.
OCTAVO_INLINE IntVec dot_pairs(IntVec sums, IntVec a, IntVec b) {
#if defined(__AVX512VNNI__)
  return (IntVec)_mm512_dpwssd_epi32((__m512i)sums, (__m512i)a, (__m512i)b);
#elif defined(__AVX512BW__)
  return sums + (IntVec)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#elif defined(__AVXVNNI__)
  return (IntVec)_mm256_dpwssd_avx_epi32((__m256i)sums, (__m256i)a, (__m256i)b);
#elif defined(__AVX2__)
  return sums + (IntVec)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#else
  const auto low = [](IntVec x) { return (IntVec)((UintVec)x << 16) >> 16; };
  return sums + low(a) * low(b) + (a >> 16) * (b >> 16);
#endif
}

// The dot product of each lane's four bytes. The bytes of `a` are unsigned and below 64, or any
// signed values with kSignedBytes. The bytes of `b` are signed.
#if defined(__AVX512VNNI__) || defined(__AVXVNNI__) || defined(__ARM_FEATURE_DOTPROD)

#if defined(__ARM_FEATURE_DOTPROD)
constexpr bool kSignedBytes = true;
#else
constexpr bool kSignedBytes = false;
#endif

// One instruction adds the dot product to 32-bit sums.
template <int Bits>
struct ByteDot {
  static OCTAVO_INLINE IntVec add(IntVec sums, IntVec a, IntVec b) {
#if defined(__AVX512VNNI__)
    return (IntVec)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)a, (__m512i)b);
#elif defined(__AVXVNNI__)
    return (IntVec)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)a, (__m256i)b);
#else
    return vdotq_s32(sums, (int8x16_t)a, (int8x16_t)b);
#endif
  }

  static OCTAVO_INLINE IntVec total(IntVec sums) { return sums; }
};

#else

constexpr bool kSignedBytes = false;

// Without that instruction, the products first go to 16-bit sums. With codes of up to 4 bits, eight
// such sums can be added before they are widened: 8 * 2 * 15 * 127 is below 2 ** 15.
template <int Bits>
struct ByteDot {
  static OCTAVO_INLINE IntVec add(IntVec sums, IntVec a, IntVec b) {
#if defined(__AVX512BW__)
    const Int16Vec pairs = (Int16Vec)_mm512_maddubs_epi16((__m512i)a, (__m512i)b);
#elif defined(__AVX2__)
    const Int16Vec pairs = (Int16Vec)_mm256_maddubs_epi16((__m256i)a, (__m256i)b);
#else
    const Int16Vec b_even = (Int16Vec)((UintVec)b << 8) >> 8;
    const Int16Vec pairs = ((Int16Vec)a & 0xff) * b_even + ((Int16Vec)a >> 8) * ((Int16Vec)b >> 8);
#endif
    return Bits <= 4 ? (IntVec)((Int16Vec)sums + pairs) : widen(sums, (IntVec)pairs);
  }

  static OCTAVO_INLINE IntVec total(IntVec sums) {
    return Bits <= 4 ? widen(IntVec{}, sums) : sums;
  }

  static OCTAVO_INLINE IntVec widen(IntVec sums, IntVec pairs) {
    return dot_pairs(sums, pairs, IntVec{} + 0x10001);
  }
};

#endif

}  // namespace
}  // namespace octavo
