// Activations rounded to int8 in groups of 32, and their exact dot products with the codes of quantised weights.
#pragma once

#include <algorithm>
#include <array>

#include "functions.h"

namespace lockstep {

#if defined(LOCKSTEP_AVX512) || (defined(LOCKSTEP_AVX2) && defined(__AVXVNNI__))
#define LOCKSTEP_VNNI
#elif defined(LOCKSTEP_AVX2)
#define LOCKSTEP_PAIRED_SUMS
#endif

#if defined(LOCKSTEP_PAIRED_SUMS)
// Without VNNI, x86 multiplies unsigned bytes with signed ones, and adds pairs of the products in 16 bits.
using PairSums = int16_t __attribute__((vector_size(4 * kLanes)));

LOCKSTEP_INLINE PairSums multiply_pairs(Words unsigned_bytes, Words signed_bytes) {
  return PairSums(_mm256_maddubs_epi16(__m256i(unsigned_bytes), __m256i(signed_bytes)));
}

LOCKSTEP_INLINE Ints add_pairs(PairSums sums) { return Ints(_mm256_madd_epi16(__m256i(sums), _mm256_set1_epi16(1))); }
#endif

// A weight's code is its level plus 2^(Bits - 1). Each lane's dot product is begun, given the eight words of the
// group, and ended.
template <int Bits>
struct Group {
#if defined(LOCKSTEP_PAIRED_SUMS)
  // A whole group of 4-bit products fits in 16 bits, but two 8-bit codes can overflow them. So there the activation
  // is the unsigned side. Where it is negative the level's bits are flipped, since x * level = |x| * ~level + |x|.
  static constexpr bool kShortSums = Bits == 4, kFlips = Bits == 8, kKeepsOffset = Bits == 4;
#elif defined(LOCKSTEP_VNNI)
  static constexpr bool kShortSums = false, kFlips = false, kKeepsOffset = true;
#else
  static constexpr bool kShortSums = false, kFlips = false, kKeepsOffset = Bits == 4;
#endif

  uint32_t words[kGroup / 4];
  std::array<uint32_t, kFlips ? kGroup / 4 : 0> flips;
  float scale;
  int32_t correction;  // It makes up for the codes' offset, or for the flips.

  LOCKSTEP_INLINE Ints begin_dots() const { return (kShortSums ? 0 : correction) + Ints{}; }

  // Adds to each lane the dot product of its four codes with four activations.
  LOCKSTEP_INLINE Ints add_word(Ints dots, Words codes, int word) const {
    const Words x = words[word] + Words{};
#if defined(LOCKSTEP_PAIRED_SUMS)
    if constexpr (kShortSums) return Ints(in_register(PairSums(dots) + multiply_pairs(codes, x)));
    else return in_register(dots + add_pairs(multiply_pairs(x, codes ^ flips[word])));
#elif defined(LOCKSTEP_AVX512)
    return Ints(_mm512_dpbusd_epi32(__m512i(dots), __m512i(codes), __m512i(x)));
#elif defined(LOCKSTEP_VNNI)
    return Ints(_mm256_dpbusd_avx_epi32(__m256i(dots), __m256i(codes), __m256i(x)));
#else
    if constexpr (!kKeepsOffset) codes ^= 0x80808080;
#if defined(LOCKSTEP_NEON) && defined(__ARM_FEATURE_DOTPROD)
    return vdotq_s32(dots, int8x16_t(codes), int8x16_t(x));
#elif defined(LOCKSTEP_NEON)
    const int8x16_t left = int8x16_t(codes), right = int8x16_t(x);
    const int16x8_t low = vmull_s8(vget_low_s8(left), vget_low_s8(right)), high = vmull_high_s8(left, right);
    return dots + vpaddq_s32(vpaddlq_s16(low), vpaddlq_s16(high));
#else
    for (int shift = 0; shift < 32; shift += 8) dots += (Ints(codes << shift) >> 24) * (Ints(x << shift) >> 24);
    return dots;
#endif
#endif
  }

  LOCKSTEP_INLINE Ints end_dots(Ints dots) const {
#if defined(LOCKSTEP_PAIRED_SUMS)
    if constexpr (kShortSums) return add_pairs(PairSums(dots)) + correction;
#endif
    return dots;
  }
};

// Finding all the scales first keeps the two chains of lane reductions short enough to overlap.
template <int Bits>
void round_row(const float* x, int64_t size, Group<Bits>* groups) {
  const auto vector_at = [&](int64_t i) { return i < size ? load_some(x + i, size - i) : Floats{}; };
  for (int64_t start = 0; start < size; start += kGroup) {
    Floats largest{};
    LOCKSTEP_UNROLL
    for (int i = 0; i < kGroup; i += kLanes) largest = max(largest, abs(vector_at(start + i)));
    groups[start / kGroup].scale = max_lane(largest) / 127;
  }
  for (int64_t start = 0; start < size; start += kGroup) {
    Group<Bits>& group = groups[start / kGroup];
    const float divisor = std::max(group.scale, 1e-30f);
    Floats corrections{};
    LOCKSTEP_UNROLL
    for (int i = 0; i < kGroup; i += kLanes) {
      const Floats levels = vector_at(start + i) / divisor + kRounder - kRounder;
      if constexpr (Group<Bits>::kFlips) {
        store_bytes(group.words + i / 4, Ints(abs(levels) + kRounder));
        store_bytes(group.flips.data() + i / 4, (levels < 0) ^ 0x80);
        corrections += max(Floats{}, -levels);
      } else {
        store_bytes(group.words + i / 4, Ints(levels + kRounder));
        corrections += levels * (Group<Bits>::kKeepsOffset ? -(1 << (Bits - 1)) : 0);
      }
    }
    const float correction = sum_lanes(corrections);  // These are small integers, so their order does not matter.
    if (std::isnan(correction)) group.scale = correction;  // Integers cannot carry a NaN, so the scale does.
    group.correction = std::isnan(correction) ? 0 : int32_t(correction);
  }
}

}  // namespace lockstep
