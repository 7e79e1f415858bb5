// Activation functions.
#pragma once

#include "kernels.h"
#include "simd.h"

namespace octavo {
namespace {

constexpr float kClampLimit = 7;  // of Activation::clamped_silu

OCTAVO_INLINE Vec sigmoid(Vec x) { return 1.0f / (1.0f + vector_exp(-x)); }

OCTAVO_INLINE Vec activate(Activation activation, Vec x) {
  switch (activation) {
    case Activation::none:
      break;
    case Activation::relu:
      return maximum(x, Vec{});
    case Activation::silu:
      return x / (1.0f + vector_exp(-x));
    case Activation::gelu:
      for (int lane = 0; lane < kLanes; ++lane)
        x[lane] *= 0.5f + 0.5f * erff(x[lane] * 0.70710678f);
      break;
    case Activation::gelu_tanh:  // (1 + tanh u) / 2 is the sigmoid of 2u
      return x / (1.0f + vector_exp(-1.59576912f * (x + 0.044715f * x * x * x)));
    case Activation::sigmoid:
      return sigmoid(x);
    case Activation::tanh:
      return 2.0f * sigmoid(2.0f * x) - 1.0f;
    case Activation::clamped_silu:
      x = minimum(x, broadcast(kClampLimit));
      return x / (1.0f + vector_exp(-1.702f * x));
  }
  return x;
}

// The activated gate, times the up projection.
OCTAVO_INLINE Vec activate(Activation activation, Vec gate, Vec up) {
  if (activation == Activation::clamped_silu)
    up = minimum(maximum(up, broadcast(-kClampLimit)), broadcast(kClampLimit)) + 1.0f;
  return activate(activation, gate) * up;
}

}  // namespace
}  // namespace octavo
