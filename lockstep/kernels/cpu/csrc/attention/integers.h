// The arithmetic of an int8 cache. Queries and softmax weights are rounded to 16 bits to meet its bytes.
//
// A lane holds two 16-bit levels, so that one step of a product adds two terms. The sums are exact.
#pragma once

#include <algorithm>

#include "../functions.h"

namespace lockstep {

// Two levels that belong in one lane.
struct BytePair {
  int8_t levels[2];
};

LOCKSTEP_INLINE Ints load(const BytePair* source) {
#if defined(LOCKSTEP_AVX512)
  return Ints(_mm512_cvtepi8_epi16(read<__m256i>(source)));
#elif defined(LOCKSTEP_AVX2)
  return Ints(_mm256_cvtepi8_epi16(read<__m128i>(source)));
#else
  using Narrow = int8_t __attribute__((vector_size(2 * kLanes)));
  using Widened = int16_t __attribute__((vector_size(4 * kLanes)));
  return Ints(__builtin_convertvector(read<Narrow>(source), Widened));
#endif
}

// The largest 16-bit level with which a sum of `count` products with bytes fits 32 bits.
constexpr int most_short(int64_t count) { return std::min<int64_t>(INT16_MAX, INT32_MAX / (128 * count)); }

// Rounds whole vectors of `x` to levels from `-most` to `most`. It returns their scale, which is NaN unless all of `x`
// is finite. `levels` may be where `x` is.
template <class Level>
LOCKSTEP_INLINE float round_to_levels(const float* x, int64_t count, int most, Level* levels) {
  Ints magnitudes{};  // As integers, they keep their order, and NaN is above infinity.
  for (int64_t i = 0; i < count; i += kLanes) {
    const Ints own = Ints(abs(load(x + i)));
    magnitudes = own > magnitudes ? own : magnitudes;
  }
  const float scale = max_lane(min(Floats(magnitudes), splat(kInfinity))) / most, factor = 1 / std::max(scale, 1e-30f);
  for (int64_t i = 0; i < count; i += kLanes) {
    const Ints rounded = Ints(load(x + i) * factor + kRounder);
    if constexpr (sizeof(Level) == 1) store_bytes(levels + i, rounded);
    else write(levels + i, __builtin_convertvector(rounded, Shorts));
  }
  return scale < kInfinity ? scale : std::numeric_limits<float>::quiet_NaN();
}

}  // namespace lockstep
