// The rotation of formats/rotation.py, with its bits.
#pragma once

#include "schemes.h"
#include "vector.h"

namespace lockstep {

constexpr int kRotationVectors = kRotation / kLanes;

// The signs, over the square root of 64.
constexpr std::array<float, kRotation> kRotationFactors = [] {
  std::array<float, kRotation> factors;
  for (int i = 0; i < kRotation; ++i) factors[i] = 0x243F6A8885A308D3 >> i & 1 ? -0.125f : 0.125f;
  return factors;
}();

// The Hadamard transform. Each round replaces two values that lie `Apart` with their sum and their difference.
template <int Apart = 1>
LOCKSTEP_INLINE void mix(Floats (&x)[kRotationVectors]) {
  LOCKSTEP_UNROLL
  for (int i = 0; i < kRotationVectors; ++i) {
    if constexpr (Apart < kLanes) {
      x[i] = fma(x[i], (lane_numbers() & Apart) != 0 ? splat(-1) : splat(1), swap_lanes<Apart>(x[i]));
    } else if (constexpr int kOther = Apart / kLanes; !(i & kOther)) {
      const Floats first = x[i], second = x[i | kOther];
      x[i] = first + second, x[i | kOther] = first - second;
    }
  }
  if constexpr (2 * Apart < kRotation) mix<2 * Apart>(x);
}

// Rotates 64 values, or undoes that. The two places may be the same.
template <bool Back = false>
LOCKSTEP_INLINE void rotate(const float* values, float* out) {
  const auto factors = [](int i) { return load(kRotationFactors.data() + i * kLanes); };
  Floats x[kRotationVectors];
  LOCKSTEP_UNROLL
  for (int i = 0; i < kRotationVectors; ++i) x[i] = load(values + i * kLanes) * (Back ? splat(1) : factors(i));
  mix(x);
  LOCKSTEP_UNROLL
  for (int i = 0; i < kRotationVectors; ++i) store(out + i * kLanes, x[i] * (Back ? factors(i) : splat(1)));
}

// A row of `size` values, padded and rotated as the format asks. `room` has space for that, and may be `x` itself.
inline const float* as_stored(const float* x, int64_t size, const Scheme& scheme, float* room) {
  const int64_t padded = scheme.padded(size);
  if (padded > size) {
    std::fill(x == room ? room + size : std::copy_n(x, size, room), room + padded, 0.f);
    x = room;
  }
  if (!scheme.rotated) return x;
  for (int64_t i = 0; i < padded; i += kRotation) rotate(x + i, room + i);
  return room;
}

}  // namespace lockstep
