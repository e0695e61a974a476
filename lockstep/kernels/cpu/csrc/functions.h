// Transcendental functions and row norms. There is one of each, so every caller gets the same bits.
#pragma once

#include <cmath>

#include "kernels.h"
#include "vector.h"

namespace lockstep {

// Adding this to a small float rounds it to the nearest integer, which lands in the low bits of the sum.
constexpr float kRounder = 0x1.8p23f;

// Within 2 ulp. Gives 0 below -87, saturates above 88 and keeps NaN.
LOCKSTEP_INLINE Floats exp(Floats x) {
  const Floats clamped = min(splat(88), max(splat(-87), x));
  const Floats rounded = fma(clamped, splat(1.44269504f), splat(kRounder)), power = rounded - kRounder;
  const Floats rest = fma(power, splat(2.12194440e-4f), fma(power, splat(-0.693359375f), clamped));  // ln 2, split
  Floats series = splat(1.f / 5040);
  LOCKSTEP_UNROLL
  for (float term : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) series = fma(series, rest, splat(term));
  return x < -87.f ? Floats{} : series * Floats((Words(rounded) + 127) << 23);
}

LOCKSTEP_INLINE Floats softcap(Floats x, float cap) { return cap - 2 * cap / (exp(x * (2 / cap)) + 1); }

LOCKSTEP_INLINE Floats activate(Floats x, Activation activation) {
  switch (activation) {
    case Activation::kGelu:
      for (int lane = 0; lane < kLanes; ++lane) x[lane] *= 0.5f * std::erfc(x[lane] * -0.70710678f);
      return x;
    case Activation::kGeluTanh:  // (1 + tanh(u)) / 2 is the sigmoid of 2u.
      return x / (1 + exp(x * fma(x * x, splat(-0.0713548163f), splat(-1.59576912f))));
    case Activation::kRelu:
      return max(Floats{}, x);
    case Activation::kSilu:
      return x / (1 + exp(-x));
    default:
      return x;
  }
}

inline void normalize_row(const float* x, int64_t size, const Norm& norm, float* out) {
  float mean = 0;
  if (norm.bias) {
    Floats sums{};
    for (int64_t i = 0; i < size; i += kLanes) sums += load_some(x + i, size - i);
    mean = sum_lanes(sums) / size;
  }
  Floats squares{};
  for (int64_t i = 0; i < size; i += kLanes) {
    const Floats centered = load_some(x + i, size - i, mean) - mean;
    squares = fma(centered, centered, squares);
  }
  const float scale = 1 / std::sqrt(sum_lanes(squares) / size + norm.eps);
  for (int64_t i = 0; i < size; i += kLanes) {
    Floats y = (load_some(x + i, size - i) - mean) * scale * load_some(norm.weight + i, size - i);
    if (norm.bias) y += load_some(norm.bias + i, size - i);
    store_some(out + i, size - i, y);
  }
}

}  // namespace lockstep
