// The rotation of formats/rotation.py, with its bits.
#pragma once

#include "schemes.h"
#include "vector.h"

namespace lockstep {

class Rotated {
 public:
  static constexpr int kVectors = kRotation / kLanes;
  Floats vectors[kVectors];

  // Rotates the first `count` values, with zeros after them.
  LOCKSTEP_INLINE Rotated(const float* values, int64_t count) {
    float padded[kRotation];
    if (count < kRotation) {
      std::fill(std::copy_n(values, count, padded), padded + kRotation, 0.f);
      values = padded;
    }
    LOCKSTEP_UNROLL
    for (int i = 0; i < kVectors; ++i) vectors[i] = load(values + i * kLanes) * load(kFactors.data() + i * kLanes);
    mix(vectors);
  }

  // Undoes the rotation of 64 values, in place.
  static void rotate_back(float* values) {
    Floats vectors[kVectors];
    for (int i = 0; i < kVectors; ++i) vectors[i] = load(values + i * kLanes);
    mix(vectors);
    for (int i = 0; i < kVectors; ++i) store(values + i * kLanes, vectors[i] * load(kFactors.data() + i * kLanes));
  }

 private:
  static constexpr std::array<float, kRotation> kFactors = [] {
    std::array<float, kRotation> factors;
    for (int i = 0; i < kRotation; ++i) factors[i] = 0x243F6A8885A308D3 >> i & 1 ? -0.125f : 0.125f;
    return factors;
  }();

  // Each round replaces two values that lie `Apart` with their sum and their difference.
  template <int Apart = 1>
  LOCKSTEP_INLINE static void mix(Floats (&x)[kVectors]) {
    LOCKSTEP_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      if constexpr (Apart < kLanes) {
        x[i] = fma(x[i], (lane_numbers() & Apart) != 0 ? splat(-1) : splat(1), swap_lanes<Apart>(x[i]));
      } else if (constexpr int kOther = Apart / kLanes; !(i & kOther)) {
        const Floats first = x[i], second = x[i | kOther];
        x[i] = first + second, x[i | kOther] = first - second;
      }
    }
    if constexpr (2 * Apart < kRotation) mix<2 * Apart>(x);
  }
};

}  // namespace lockstep
