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

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

using Vec = float __attribute__((vector_size(kLanes * 4)));
using Bits = uint32_t __attribute__((vector_size(kLanes * 4)));
using IntVec = int32_t __attribute__((vector_size(kLanes * 4)));
enum class Half : uint16_t {};
enum class BFloat : uint16_t {};

template <class T>
OCTAVO_INLINE T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
OCTAVO_INLINE T greater(T a, T b) {
  return b > a ? b : a;
}

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
constexpr int round_up(int a, int b) { return ceil_div(a, b) * b; }

template <class To>
OCTAVO_INLINE To read_as(const void* from) {
  To to;
  memcpy(&to, from, sizeof to);
  return to;
}

OCTAVO_INLINE Vec splat(float x) { return x - Vec{}; }
OCTAVO_INLINE Vec load(const float* from) { return read_as<Vec>(from); }

// Not memcpy, after which the compiler must assume that anything at all has changed.
OCTAVO_INLINE void store(float* to, Vec x) {
  typedef float Unaligned __attribute__((vector_size(kLanes * 4), aligned(4)));
  *reinterpret_cast<Unaligned*>(to) = x;
}

// For the end of a row: touches only the first `count` lanes.
OCTAVO_INLINE Vec load(const float* from, int count, float fill) {
  if (count >= kLanes) return load(from);
  Vec x = splat(fill);
  for (int lane = 0; lane < count; ++lane) x[lane] = from[lane];
  return x;
}

OCTAVO_INLINE void store(float* to, Vec x, int count) {
  if (count >= kLanes) return store(to, x);
  for (int lane = 0; lane < count; ++lane) to[lane] = x[lane];
}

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

OCTAVO_INLINE Vec load(const Half* from) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, read_as<__m256i>(from));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(read_as<__m128i>(from));
#elif defined(__aarch64__)
  return vcvt_f32_f16(read_as<float16x4_t>(from));
#else
  using Halves = uint16_t __attribute__((vector_size(kLanes * 2)));
  const Bits half = __builtin_convertvector(read_as<Halves>(from), Bits);
  const Bits magnitude = half & 0x7fff;
  const Bits finite = (Bits)((Vec)(magnitude << 13) * 0x1p112f);  // moves the exponent's bias
  return (Vec)(finite | ((Bits)(magnitude >= 0x7c00) & 0x7f800000) | (half ^ magnitude) << 16);
#endif
}

OCTAVO_INLINE void narrow(float x, float* to) { *to = x; }

OCTAVO_INLINE void narrow(float x, Half* to) {
#if defined(__AVX2__)
  *to = Half(_cvtss_sh(x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__aarch64__)
  const __fp16 half = x;
  *to = read_as<Half>(&half);
#else
  const uint32_t sign = read_as<uint32_t>(&x) >> 16 & 0x8000;
  const float size = fabsf(x);
  uint32_t half = size != size ? 0x7e00 : 0x7c00;
  if (size < 0x1p-14f) {
    half = lrintf(size * 0x1p24f);
  } else if (size < 65520.0f) {
    const uint32_t bits = read_as<uint32_t>(&size) - (112u << 23);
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
  float most = x[0];
  for (int lane = 1; lane < kLanes; ++lane) most = greater<float>(most, x[lane]);
  return most;
}

// Good to float32's last digit or two, and exactly 0 below -87, so masked scores add nothing.
OCTAVO_INLINE Vec exponential(Vec x) {
  constexpr float kRounder = 0x1.8p23f;  // adding it leaves an integer in the low bits
  x = lesser(x, splat(88.0f));
  const Vec shifted = multiply_add(x, splat(1.44269504f), splat(kRounder));
  const Vec twos = shifted - kRounder;
  Vec rest = multiply_add(twos, splat(-0.693359375f), x);  // ln 2 in two parts, the first exact
  rest = multiply_add(twos, splat(2.12194440e-4f), rest);
  constexpr float kTaylor[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f};
  Vec series = splat(1.0f / 5040);
  OCTAVO_UNROLL
  for (float term : kTaylor) series = multiply_add(series, rest, splat(term));
  const Vec power = (Vec)(((Bits)shifted + 127) << 23);
  return x < -87.0f ? Vec{} : series * power;
}

// Calls body(Constant<n>{}), to make a run-time n from 1 to Most a template argument.
template <int N>
struct Constant {
  static constexpr int value = N;
};

template <int Most, class Body>
OCTAVO_INLINE void with_constant(int n, const Body& body) {
  if (n == Most) return body(Constant<Most>{});
  if constexpr (Most > 1) with_constant<Most - 1>(n, body);
}

}  // namespace
}  // namespace octavo
