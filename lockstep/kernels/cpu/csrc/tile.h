// The inner loop of `linear` and `attention`: a few rows times a few vectors of outputs, held in registers.
//
// Each output has one accumulator and sums its terms from first to last. So its bits depend neither on the
// tile's shape nor on the rows that share it, and that is what makes a batched result equal a lone one.
#pragma once

#include <type_traits>

#include "kernels.h"
#include "vector.h"

namespace lockstep {

constexpr int kStripVectors = kStrip / kLanes;
constexpr int kSumsStride = 64;  // A product writes rows this far apart. Gating needs whole vector pairs.

template <int Bytes = 64>
LOCKSTEP_INLINE void prefetch(const void* base, int64_t offset) {
  LOCKSTEP_UNROLL
  for (int line = 0; line < Bytes; line += 64)
    __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + offset + line));
}

LOCKSTEP_INLINE void prefetch_range(const void* start, int64_t bytes) {
  for (int64_t offset = 0; offset < bytes; offset += 64) prefetch(start, offset);
}

// A tile of `Ints` keeps its 32-bit factors and sums in the place of floats.
template <class Vector>
LOCKSTEP_INLINE Vector broadcast(const float* source) {
  if constexpr (std::is_same_v<Vector, Floats>) return splat(*source);
  else return read<int32_t>(source) + Ints{};
}

// sums[row][vector] += x[row * step] * vector_at(vector). The factors that are fewer are the ones held in registers.
template <int Rows, int Vectors, class Vector, class Load>
LOCKSTEP_INLINE void add_products(Vector (&sums)[Rows][Vectors], const float* x, int64_t step, const Load& vector_at) {
  constexpr bool kHoldsRows = Rows < Vectors;
  constexpr int kHeld = kHoldsRows ? Rows : Vectors, kPassing = kHoldsRows ? Vectors : Rows;
  const auto factor = [&](bool is_row, int i) LOCKSTEP_ALWAYS {
    return in_register(is_row ? broadcast<Vector>(x + i * step) : vector_at(i));
  };
  Vector held[kHeld];
  LOCKSTEP_UNROLL
  for (int i = 0; i < kHeld; ++i) held[i] = factor(kHoldsRows, i);
  LOCKSTEP_UNROLL
  for (int j = 0; j < kPassing; ++j) {
    const Vector passing = factor(!kHoldsRows, j);
    LOCKSTEP_UNROLL
    for (int i = 0; i < kHeld; ++i) {
      Vector& sum = sums[kHoldsRows ? i : j][kHoldsRows ? j : i];
      sum = fma(held[i], passing, sum);
    }
  }
}

template <int Rows, int Vectors>
LOCKSTEP_INLINE void load_tile(Floats (&sums)[Rows][Vectors], const float* source, int64_t stride) {
  LOCKSTEP_UNROLL
  for (int row = 0; row < Rows; ++row) {
    LOCKSTEP_UNROLL
    for (int vector = 0; vector < Vectors; ++vector) sums[row][vector] = load(source + row * stride + vector * kLanes);
  }
}

template <int Rows, int Vectors>
LOCKSTEP_INLINE void store_tile(const Floats (&sums)[Rows][Vectors], float* out, int64_t stride) {
  LOCKSTEP_UNROLL
  for (int row = 0; row < Rows; ++row) {
    LOCKSTEP_UNROLL
    for (int vector = 0; vector < Vectors; ++vector) store(out + row * stride + vector * kLanes, sums[row][vector]);
  }
}

// Calls `body` with `rows`, from 1 to Most, as a compile-time constant.
template <int Most, class Body>
LOCKSTEP_INLINE void with_rows(int64_t rows, const Body& body) {
  if constexpr (Most > 1) {
    if (rows < Most) return with_rows<Most - 1>(rows, body);
  }
  body(std::integral_constant<int, Most>{});
}

}  // namespace lockstep
