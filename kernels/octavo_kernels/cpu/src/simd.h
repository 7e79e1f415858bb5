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

#define OCTAVO_INLINE inline __attribute__((always_inline))
#define OCTAVO_UNROLL _Pragma("GCC unroll 16")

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

// One SIMD register of floats, and the same register as integers.
using Vec = float __attribute__((vector_size(kLanes * 4)));
using UintVec = uint32_t __attribute__((vector_size(kLanes * 4)));
using IntVec = int32_t __attribute__((vector_size(kLanes * 4)));
// The bits of a float16 and of a bfloat16.
enum class Half : uint16_t {};
enum class BFloat16 : uint16_t {};

// std::min and std::max for scalars and vectors. A NaN in `a` is returned.
template <class T>
OCTAVO_INLINE T minimum(T a, T b) {
  return b < a ? b : a;
}

template <class T>
OCTAVO_INLINE T maximum(T a, T b) {
  return b > a ? b : a;
}

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
constexpr int round_up(int a, int b) { return ceil_div(a, b) * b; }

// Reads unaligned memory as a `To`.
template <class To>
OCTAVO_INLINE To read_as(const void* from) {
  To to;
  memcpy(&to, from, sizeof to);
  return to;
}

OCTAVO_INLINE Vec broadcast(float x) { return x - Vec{}; }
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

// Loads float16 values as float32.
OCTAVO_INLINE Vec load(const Half* from) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, read_as<__m256i>(from));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(read_as<__m128i>(from));
#elif defined(__aarch64__)
  return vcvt_f32_f16(read_as<float16x4_t>(from));
#else
  using Halves = uint16_t __attribute__((vector_size(kLanes * 2)));
  const UintVec half = __builtin_convertvector(read_as<Halves>(from), UintVec);
  const UintVec magnitude = half & 0x7fff;
  const UintVec finite = (UintVec)((Vec)(magnitude << 13) * 0x1p112f);  // rebiases the exponent
  return (Vec)(finite | ((UintVec)(magnitude >= 0x7c00) & 0x7f800000) | (half ^ magnitude) << 16);
#endif
}

// Stores one value in the KV cache's type, rounded to nearest.
OCTAVO_INLINE void store_as(float x, float* to) { *to = x; }

OCTAVO_INLINE void store_as(float x, Half* to) {
#if defined(__AVX2__)
  *to = Half(_cvtss_sh(x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__aarch64__)
  const __fp16 half = x;
  *to = read_as<Half>(&half);
#else
  const uint32_t sign = read_as<uint32_t>(&x) >> 16 & 0x8000;
  const float magnitude = fabsf(x);
  uint32_t half = magnitude != magnitude ? 0x7e00 : 0x7c00;  // NaN or infinity
  if (magnitude < 0x1p-14f) {                                // subnormal
    half = lrintf(magnitude * 0x1p24f);
  } else if (magnitude < 65520.0f) {
    const uint32_t bits = read_as<uint32_t>(&magnitude) - (112u << 23);
    half = (bits + 0xfff + (bits >> 13 & 1)) >> 13;  // ties go to even
  }
  *to = Half(sign | half);
#endif
}

OCTAVO_INLINE float sum_lanes(Vec x) {
  float sum = x[0];
  for (int lane = 1; lane < kLanes; ++lane) sum += x[lane];
  return sum;
}

OCTAVO_INLINE float max_lanes(Vec x) {
  float result = x[0];
  for (int lane = 1; lane < kLanes; ++lane) result = maximum<float>(result, x[lane]);
  return result;
}

// exp(x), within a few units in the last place. Exactly 0 below -87, so masked scores weigh 0.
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

// An integer as a type, like std::integral_constant.
template <int N>
struct Constant {
  static constexpr int value = N;
};

// Calls body(Constant<n>{}), which turns a run-time n from 1 to Max into a template argument.
template <int Max, class Body>
OCTAVO_INLINE void dispatch_constant(int n, const Body& body) {
  if (n == Max) return body(Constant<Max>{});
  if constexpr (Max > 1) dispatch_constant<Max - 1>(n, body);
}

}  // namespace
}  // namespace octavo
