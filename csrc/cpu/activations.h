// exp, sigmoid and tanh of vectors, to a few units in the last place. NaN stays NaN.
#pragma once

#include <algorithm>
#include <cmath>
#include <numbers>

#include "simd.h"

namespace fastdims {

FASTDIMS_INLINE Vector clamp(Vector x, float limit) {
  return minimum(splat(limit), maximum(splat(-limit), x));
}

// exp(x) = power * (1 + excess)
struct Exponential {
  Vector power, excess;
};

// For x from -88 to 88. Below -87.7 the power is exactly 0.
FASTDIMS_INLINE Exponential split_exp(Vector x) {
  // Adding 1.5 * 2^23 rounds to an integer, and leaves it in the low bits, with a float's exponent bias.
  constexpr float kRounder = 0x1.8p23f + 127, kLog2E = 1.44269504f;
  constexpr float kLn2High = 0x1.62e4p-1f, kLn2Low = 1.42860682e-6f;
  Vector shifted = x * kLog2E + kRounder, exponent = shifted - kRounder;
  Vector r = x - exponent * kLn2High - exponent * kLn2Low;
  Vector taylor = ((((r * (1.f / 720) + 1.f / 120) * r + 1.f / 24) * r + 1.f / 6) * r + 0.5f) * r + 1;
  return {.power = Vector(Bits(shifted) << 23), .excess = taylor * r};
}

// For x up to 88, which a softmax ensures by subtracting its maximum.
FASTDIMS_INLINE Vector exp(Vector x) {
  auto [power, excess] = split_exp(maximum(splat(-88), x));
  return power * excess + power;
}

FASTDIMS_INLINE Vector sigmoid(Vector x) { return 1 / (1 + exp(minimum(splat(88), -x))); }
FASTDIMS_INLINE float sigmoid(float x) { return sigmoid(splat(x))[0]; }

// By way of exp(2x) - 1, which keeps its precision near 0.
FASTDIMS_INLINE Vector tanh(Vector x) {
  auto [power, excess] = split_exp(clamp(x + x, 20));
  Vector less_one = power * excess + (power - 1);
  return less_one / (less_one + 2);
}

inline float log_sigmoid(float x) { return std::min(x, 0.f) - std::log1p(std::exp(-std::abs(x))); }

inline float log_add_exp(float a, float b) {
  return a == b ? a + std::numbers::ln2_v<float> : std::max(a, b) + std::log1p(std::exp(-std::abs(a - b)));
}

}  // namespace fastdims
