// How each kind of quantised weight is stored and multiplied.
//
// Inputs come in units of 32, and units in chunks. Each row is quantised alone, so a row's results
// do not depend on the batch. A unit's dot product takes `kSteps` steps. Each step multiplies a
// vector of weights, with one output in each lane, by one 32-bit word of the inputs. A format has:
//
//   kSharesScale                 whether the first unit's scale is that of its whole chunk
//   prepare(x, count, units)     converts a chunk of inputs
//   weights(codes, step, v)      reads the weights of one step, for vector v of a panel
//   add(step, sums, weights, x)  runs a step
//   total(sums)                  gives the sums as floats
//   codes_at(codes, input, v)    reads one input's codes, for an embedding lookup
#pragma once

#include "float16.h"
#include "integers.h"
#include "quantized_scales.h"
#include "tile.h"

namespace octavo {
namespace {

// The units in a chunk.
template <class Format>
constexpr int kChunk = 128 / Format::kSteps;

// One unit of a row's inputs. It has the same sub-groups as the weights.
template <int Steps, int SubGroups>
struct InputUnit {
  float words[Steps];  // raw bits, typed as floats because one load can broadcast only a float
  float scale;
  // The sums of the inputs' codes, for the weights' zero points and mins. A scale that is not
  // shared is multiplied in beforehand, and so is minus the zero point of symmetric weights.
  float sums[SubGroups];
};

// Rounds 32 inputs, times `inverse`, to integers. Any sum with a non-finite input is NaN.
template <class Integer, bool NeedsSums, class Value, int Steps, int SubGroups>
OCTAVO_INLINE void round_unit(const Value* x, float inverse, InputUnit<Steps, SubGroups>& unit) {
  Vec sums[SubGroups] = {};
  OCTAVO_UNROLL
  for (int i = 0; i < kUnit; i += kLanes) {
    const Vec scaled = load(x + i) * inverse;
    store(reinterpret_cast<Integer*>(unit.words) + i, scaled);
    sums[i * SubGroups / kUnit] += scaled + kRounder - kRounder;
  }
  for (int i = 0; i < SubGroups && NeedsSums; ++i)
    unit.sums[i] =
        reduce_lanes(sums[i], [](auto a, auto b) { return a + b; });  // exact in any order
}

// Codes of 2 to 6 bits, times 8-bit inputs. A unit's codes are [Bits][2 vectors], of the words that
// `bit_planes` in quantized.py makes: first the low plane's, and then the high plane's.
template <int Bits>
struct NarrowFormat {
  static constexpr int kBits = Bits;
  static constexpr int kSteps = kUnit / 4;
  static constexpr int kSubGroups = kUnit / sub_group_size(Bits);
  static constexpr bool kSharesScale = false;
  using Unit = InputUnit<kSteps, kSubGroups>;

  // The scales come first, in a loop of their own, so that the units' latencies overlap.
  template <bool Symmetric, class Value>
  static OCTAVO_INLINE void prepare(const Value* x, int count, Unit* units) {
    float inverses[kChunk<NarrowFormat>];
    for (int u = 0; u < count; ++u) {
      Vec magnitudes = max_magnitude(load(x + u * kUnit));
      for (int i = kLanes; i < kUnit; i += kLanes)
        magnitudes = max_magnitude(load(x + u * kUnit + i), magnitudes);
      const float greatest = max_lanes(magnitudes);
      inverses[u] = 127 / greatest;
      units[u].scale = greatest / 127;
    }
    for (int u = 0; u < count; ++u) {
      round_unit<int8_t, true>(x + u * kUnit, inverses[u], units[u]);
      for (float& sum : units[u].sums) sum *= units[u].scale * (Symmetric ? -middle_code(Bits) : 1);
    }
  }

  static OCTAVO_INLINE IntVec weights(const char* codes, int step, int v) {
    constexpr int kLow = Bits < 4 ? 2 : 4;
    const IntVec low = plane<kLow, 0>(codes, step, v);
    if constexpr (Bits == kLow)
      return low;
    else
      return low | plane<Bits - kLow, kLow>(codes + kLow * 2 * sizeof(Vec), step, v);
  }

  static OCTAVO_INLINE IntVec add(int, IntVec sums, IntVec weights, IntVec x) {
    return ByteDot<Bits>::add(sums, weights, x);
  }

  static OCTAVO_INLINE Vec total(IntVec sums) { return to_floats(ByteDot<Bits>::total(sums)); }

  static Vec codes_at(const char* codes, int input, int v) {
    return to_floats(weights(codes, input / 4, v) >> input % 4 * 8 & 0xff);
  }

 private:
  // A step's `Width` bits of each code, moved to bit `To` of its byte.
  template <int Width, int To>
  static OCTAVO_INLINE IntVec plane(const char* codes, int step, int v) {
    const UintVec words = read_as<UintVec>(codes + (step * Width / 8 * 2 + v) * sizeof(Vec));
    const int from = step * Width % 8;
    const UintVec moved = from > To ? words >> (from - To) : words << (To - from);
    return (IntVec)(moved & 0x01010101u * (((1 << Width) - 1) << To));
  }
};

// FP4 (E2M1) codes, stored as other codes of 4 bits are. Twice a code's value is an integer, so a
// table turns a code into a symmetric one of 5 bits.
struct Float4Format : NarrowFormat<4> {
  template <bool Symmetric, class Value>
  static OCTAVO_INLINE void prepare(const Value* x, int count, Unit* units) {
    NarrowFormat::prepare<Symmetric>(x, count, units);
    // The sums stay, since the middle code doubles too.
    for (int u = 0; u < count; ++u) units[u].scale /= 2;
  }

  static OCTAVO_INLINE IntVec weights(const char* codes, int step, int v) {
    constexpr uint8_t kCodes[] = {16, 17, 18, 19, 20, 22, 24, 28, 16, 15, 14, 13, 12, 10, 8, 4};
    return look_up_bytes(kCodes, NarrowFormat::weights(codes, step, v));
  }

  static OCTAVO_INLINE IntVec add(int, IntVec sums, IntVec weights, IntVec x) {
    return ByteDot<5>::add(sums, weights, x);
  }

  static OCTAVO_INLINE Vec total(IntVec sums) { return to_floats(sums); }

  static Vec codes_at(const char* codes, int input, int v) {
    return to_floats(weights(codes, input / 4, v) >> input % 4 * 8 & 0xff) / 2;
  }
};

// 8-bit codes, times 16-bit inputs: 8-bit inputs would add more error than the weights do. A unit's
// codes are signed, and lie as [32 / kDepth][2 vectors][kDepth].
//
// Arm multiplies bytes faster than 16-bit values. So on Arm the first eight steps take the inputs'
// high bytes, and the other eight take their low bytes.
struct ByteFormat {
  static constexpr int kBits = 8;
  static constexpr int kSteps = kUnit / 2;
  static constexpr int kSubGroups = 1;
  static constexpr int kDepth = kSignedBytes ? 4 : 2;
  static constexpr bool kSharesScale = true;  // which saves a multiplication for each unit
  struct Unit : InputUnit<kSteps, kSubGroups> {
    float pair_correction;  // raw bits, for winograd.h
  };

  // An input that is not finite makes the scale NaN.
  template <bool Symmetric, class Value>
  static OCTAVO_INLINE void prepare(const Value* x, int count, Unit* units) {
    constexpr float kLimit = 127 * 256;
    const float greatest = greatest_magnitude(count * kUnit, [x](int i) { return load(x + i); });
    units->scale = greatest / kLimit;
    for (int u = 0; u < count; ++u) {
      round_unit<int16_t, !Symmetric>(x + u * kUnit, kLimit / greatest, units[u]);
      if (!kSignedBytes) continue;
      int16_t codes[kUnit];
      memcpy(codes, units[u].words, sizeof codes);
      int8_t bytes[2][kUnit];
      for (int i = 0; i < kUnit; ++i) {
        bytes[0][i] = (codes[i] + 128) >> 8;
        bytes[1][i] = int8_t(codes[i]);
      }
      memcpy(units[u].words, bytes, sizeof bytes);
    }
  }

  static OCTAVO_INLINE IntVec weights(const char* codes, int step, int v) {
    const char* from = codes + (step % (kUnit / kDepth) * 2 + v) * kLanes * kDepth;
    if (kSignedBytes) return read_as<IntVec>(from);
#if defined(__AVX512BW__)
    return (IntVec)_mm512_cvtepi8_epi16(read_as<__m256i>(from));
#elif defined(__AVX2__)
    return (IntVec)_mm256_cvtepi8_epi16(read_as<__m128i>(from));
#else
    using Pairs = int8_t __attribute__((vector_size(kLanes * 2)));
    return (IntVec) __builtin_convertvector(read_as<Pairs>(from), Int16Vec);
#endif
  }

  static OCTAVO_INLINE IntVec add(int step, IntVec sums, IntVec weights, IntVec x) {
    if (!kSignedBytes) return dot_pairs(sums, weights, x);
    return ByteDot<8>::add(step == kSteps / 2 ? sums * 256 : sums, weights, x);
  }

  static OCTAVO_INLINE Vec total(IntVec sums) { return to_floats(sums); }

  static Vec codes_at(const char* codes, int input, int v) {
    const int8_t* from = reinterpret_cast<const int8_t*>(codes) + input % kDepth;
    from += (input / kDepth * 2 + v) * kLanes * kDepth;
    Vec found;
    for (int lane = 0; lane < kLanes; ++lane) found[lane] = from[lane * kDepth];
    return found;
  }
};

// FP8 (E4M3) codes, times float32 inputs. A unit's codes are [32][2 vectors].
struct Float8Format {
  static constexpr int kBits = 8;
  static constexpr int kSteps = kUnit;
  static constexpr int kSubGroups = 1;
  static constexpr bool kSharesScale = true;
  using Unit = InputUnit<kSteps, kSubGroups>;

  template <bool, class Value>
  static OCTAVO_INLINE void prepare(const Value* x, int count, Unit* units) {
    units->scale = kFactor;
    for (int i = 0; i < count * kUnit; i += kLanes)
      store(units[i / kUnit].words + i % kUnit, load(x + i));
  }

  // Moves a code's bits to their places in a float16, which gives the code's value / kFactor.
  static OCTAVO_INLINE IntVec weights(const char* codes, int step, int v) {
    const char* from = codes + (step * 2 + v) * kLanes;
#if defined(__AVX512F__)
    const ShortVec wide = (ShortVec)_mm256_cvtepi8_epi16(read_as<__m128i>(from));
#elif defined(__AVX2__)
    const ShortVec wide =
        (ShortVec)_mm_cvtepi8_epi16(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(from)));
#else
    const ShortVec wide = __builtin_convertvector(read_as<ByteVec>(from), ShortVec);
#endif
    const ShortVec halves = wide << 7 & 0xbf80;
    return (IntVec)from_halves(halves);
  }

  static OCTAVO_INLINE IntVec add(int, IntVec sums, IntVec weights, IntVec x) {
    return (IntVec)multiply_add((Vec)weights, (Vec)x, (Vec)sums);
  }

  static OCTAVO_INLINE Vec total(IntVec sums) { return (Vec)sums; }

  static Vec codes_at(const char* codes, int input, int v) {
    return (Vec)weights(codes, input, v) * kFactor;
  }

 private:
  static constexpr float kFactor = 256;
};

// Calls body(format) with a value of the matrix's format.
template <class Body>
OCTAVO_INLINE void dispatch_format(const QuantizedMatrix& matrix, const Body& body) {
  if (matrix.is_float) return matrix.bits == 8 ? body(Float8Format{}) : body(Float4Format{});
  if (matrix.bits == 8) return body(ByteFormat{});
  dispatch_constant<5>(matrix.bits - 1, [&](auto n) { body(NarrowFormat<n.value + 1>{}); });
}

}  // namespace
}  // namespace octavo
