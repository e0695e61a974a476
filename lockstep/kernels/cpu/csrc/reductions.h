// Sums and maxima over a row, in the same order on every CPU.
//
// Whatever the width of a vector, a row is dealt to 16 lanes, and those are then combined by halves:
//
//     lanes     x0 + x16 + x32 ...    x1 + x17 + x33 ...    ...    x15 + x31 + x47 ...
//     result    lane i + lane (i + 8), then i + (i + 4), then i + (i + 2), then lane 0 + lane 1
#pragma once

#include "vector.h"

namespace lockstep {

constexpr int kWidth = 16, kWideVectors = kWidth / kLanes;

struct Wide {
  Floats vectors[kWideVectors];

  LOCKSTEP_INLINE explicit Wide(float start) {
    LOCKSTEP_UNROLL
    for (Floats& lanes : vectors) lanes = splat(start);
  }

  LOCKSTEP_INLINE explicit Wide(const float* source) {
    LOCKSTEP_UNROLL
    for (int vector = 0; vector < kWideVectors; ++vector) vectors[vector] = load(source + vector * kLanes);
  }

  LOCKSTEP_INLINE void store_to(float* target) const {
    LOCKSTEP_UNROLL
    for (int vector = 0; vector < kWideVectors; ++vector) store(target + vector * kLanes, vectors[vector]);
  }

  // Replaces the lanes with `step(lanes, i)` for each vector of a row, where `i` is the index of its first value.
  // `begin` is a multiple of 16. The last vector may reach past `end`, but none starts there.
  template <class Step>
  LOCKSTEP_INLINE Wide update(int64_t begin, int64_t end, const Step& step) && {
    for (int64_t i = begin; i < end; i += kWidth) {
      LOCKSTEP_UNROLL
      for (int vector = 0; vector < kWideVectors; ++vector)
        if (i + vector * kLanes < end) vectors[vector] = step(vectors[vector], i + vector * kLanes);
    }
    return *this;
  }

  template <class Combine>
  LOCKSTEP_INLINE Floats to_vector(const Combine& combine) const {
    if constexpr (kWideVectors == 1) return vectors[0];
    else if constexpr (kWideVectors == 2) return combine(vectors[0], vectors[kWideVectors - 1]);
    else return combine(combine(vectors[0], vectors[kWideVectors / 2]),
                        combine(vectors[kWideVectors / 4], vectors[kWideVectors - 1]));
  }

  LOCKSTEP_INLINE float sum() const { return sum_lanes(to_vector([](Floats a, Floats b) { return a + b; })); }
  LOCKSTEP_INLINE Floats maxima() const { return to_vector([](Floats a, Floats b) { return max(a, b); }); }
};

// The sum of `term(i)` over the vectors from `begin` to `end`. Lanes past `end` must be 0.
template <class Term>
LOCKSTEP_INLINE float sum_of(int64_t begin, int64_t end, const Term& term) {
  return Wide(0.f).update(begin, end, [&](Floats sums, int64_t i) { return sums + term(i); }).sum();
}

}  // namespace lockstep
