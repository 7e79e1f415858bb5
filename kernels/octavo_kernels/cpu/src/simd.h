// The vector type, and the few operations that differ between instruction sets.
#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "thread_pool.h"

#define OCTAVO_NOINLINE __attribute__((noinline))
#define OCTAVO_INLINE inline __attribute__((always_inline))
// A loop over an array of vectors must be unrolled whole, or the array goes to the stack.
#define OCTAVO_UNROLL _Pragma("GCC unroll 32")

namespace octavo {
namespace {

// The floats in a vector register, and the number of such registers.
#if defined(__AVX512F__)
constexpr int kLanes = 16;
constexpr int kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
constexpr int kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4;
constexpr int kRegisters = 32;
#else
constexpr int kLanes = 4;
constexpr int kRegisters = 16;
#endif

#if defined(__AVX2__) || defined(__aarch64__)
constexpr bool kHasFma = true;
#else
constexpr bool kHasFma = false;
#endif

// One SIMD register of floats, and the same register as integers.
using Vec = float __attribute__((vector_size(kLanes * 4)));
using UintVec = uint32_t __attribute__((vector_size(kLanes * 4)));
using IntVec = int32_t __attribute__((vector_size(kLanes * 4)));
// Half a register: one 16-bit value for each lane.
using ShortVec = uint16_t __attribute__((vector_size(kLanes * 2)));

// std::min and std::max for scalars and vectors. If `a` is NaN, they return it.
template <class T>
constexpr OCTAVO_INLINE T minimum(T a, T b) {
  return b < a ? b : a;
}

template <class T>
constexpr OCTAVO_INLINE T maximum(T a, T b) {
  return b > a ? b : a;
}

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
constexpr int round_up(int a, int b) { return ceil_div(a, b) * b; }

// One of this thread's scratch buffers, as an array.
template <class T>
OCTAVO_INLINE T* scratch(Scratch buffer, size_t count) {
  return static_cast<T*>(thread_scratch(buffer, count * sizeof(T)));
}

// Reads unaligned memory as a `To`.
template <class To>
OCTAVO_INLINE To read_as(const void* from) {
  To to;
  memcpy(&to, from, sizeof to);
  return to;
}

OCTAVO_INLINE Vec broadcast(float x) { return x - Vec{}; }

// 0, 1, 2 and so on.
OCTAVO_INLINE IntVec lane_numbers() {
  constexpr int32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return read_as<IntVec>(kNumbers);
}

OCTAVO_INLINE Vec load(const float* from) { return read_as<Vec>(from); }

// An unaligned store. It avoids memcpy, which may alias anything and so forces reloads.
OCTAVO_INLINE void store(float* to, Vec x) {
  typedef float Unaligned __attribute__((vector_size(kLanes * 4), aligned(4)));
  *reinterpret_cast<Unaligned*>(to) = x;
}

// A partial load and store for the end of a row. They touch only the first `count` floats.
OCTAVO_INLINE Vec load(const float* from, int count, float fill) {
  if (count >= kLanes) return load(from);
  Vec x = broadcast(fill);
  for (int lane = 0; lane < count; ++lane) x[lane] = from[lane];
  return x;
}

OCTAVO_INLINE void store(float* to, Vec x, int count) {
  if (count >= kLanes) return store(to, x);
  for (int lane = 0; lane < count; ++lane) to[lane] = x[lane];
}

// a * b + c, fused where the instruction set has FMA.
OCTAVO_INLINE Vec multiply_add(Vec a, Vec b, Vec c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// Combines a vector's lanes, half with half. `combine` takes vectors of any width, and floats.
template <class Combine>
OCTAVO_INLINE float reduce_lanes(Vec x, const Combine& combine) {
#if defined(__AVX2__)
#if defined(__AVX512F__)
  const __m256 eight =
      combine(_mm512_maskz_extractf32x8_ps(0xff, x, 0), _mm512_maskz_extractf32x8_ps(0xff, x, 1));
#else
  const __m256 eight = x;
#endif
  const __m128 four = combine(_mm256_castps256_ps128(eight), _mm256_extractf128_ps(eight, 1));
  const __m128 two = combine(four, _mm_movehl_ps(four, four));
  return combine(two, _mm_movehdup_ps(two))[0];
#else
  return combine(combine(float(x[0]), float(x[2])), combine(float(x[1]), float(x[3])));
#endif
}

OCTAVO_INLINE float sum_lanes(Vec x) {
  float sum = x[0];
  for (int lane = 1; lane < kLanes; ++lane) sum += x[lane];
  return sum;
}

OCTAVO_INLINE float max_lanes(Vec x) {
  return reduce_lanes(x, [](auto a, auto b) { return a > b ? a : b; });
}

// exp(x), within a few units in the last place. Exactly 0 below -87.
OCTAVO_INLINE Vec vector_exp(Vec x) {
  constexpr float kRoundingBias = 0x1.8p23f;  // adding it leaves an integer in the low bits
  x = minimum(x, broadcast(88.0f));
  const Vec shifted = multiply_add(x, broadcast(1.44269504f), broadcast(kRoundingBias));
  const Vec exponent = shifted - kRoundingBias;
  // Subtracts exponent * ln 2, with ln 2 in two parts so that the first product is exact.
  Vec remainder = multiply_add(exponent, broadcast(-0.693359375f), x);
  remainder = multiply_add(exponent, broadcast(2.12194440e-4f), remainder);
  constexpr float kTaylor[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f};
  Vec series = broadcast(1.0f / 5040);
  OCTAVO_UNROLL
  for (float term : kTaylor) series = multiply_add(series, remainder, broadcast(term));
  const Vec power = (Vec)(((UintVec)shifted + 127) << 23);
  return x < -87.0f ? Vec{} : series * power;
}

// 2 to the power of x, for x up to 127. Exactly 1 at 0, and exactly 0 below -125. A polynomial of
// `Degree` 6 is as accurate as float32, and one of 3 is within 1e-4: 40 times finer than bfloat16.
template <int Degree>
OCTAVO_INLINE Vec vector_exp2(Vec x) {
  static_assert(Degree == 3 || Degree == 6);
#if defined(__AVX512F__)
  const Vec remainder = _mm512_maskz_reduce_ps(0xffff, x, _MM_FROUND_TO_NEAREST_INT);
#else
  constexpr float kRoundingBias = 0x1.8p23f + 127;  // adding it leaves an exponent in the low bits
  const Vec shifted = x + kRoundingBias;
  const Vec remainder = x - (shifted - kRoundingBias);
#endif
  // Minimax fits from -0.5 to 0.5, with the highest power first.
  constexpr float kCubic[] = {0.0550089292f, 0.242210969f, 0.693282902f, 1};
  constexpr float kSextic[] = {
      0.00015353362f, 0.0013398875f, 0.00961843692f, 0.0555033237f, 0.240226477f, 0.693147182f, 1};
  const float* terms = Degree == 3 ? kCubic : kSextic;
  Vec series = broadcast(terms[0]);
  OCTAVO_UNROLL
  for (int i = 1; i <= Degree; ++i) series = multiply_add(series, remainder, broadcast(terms[i]));
#if defined(__AVX512F__)
  const __mmask16 is_nonzero = _mm512_cmp_ps_mask(x, broadcast(-125), _CMP_NLT_UQ);
  return _mm512_maskz_scalef_ps(is_nonzero, series, x - remainder);
#else
  return x < -125.0f ? Vec{} : series * (Vec)((UintVec)shifted << 23);
#endif
}

// An integer as a type, like std::integral_constant.
template <int N>
struct Constant {
  static constexpr int value = N;
};

// Calls body(Constant<n>{}), which turns a run-time n from 1 to Max into a template argument.
template <int Max, class Body>
OCTAVO_INLINE void dispatch_constant(int n, const Body& body) {
  if constexpr (Max > 0) {
    if (n == Max) return body(Constant<Max>{});
    dispatch_constant<Max - 1>(n, body);
  }
}

}  // namespace
}  // namespace octavo
