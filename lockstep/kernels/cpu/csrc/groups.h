// Activations rounded to int8 in groups, and their exact dot products with the levels of quantised weights.
//
// A product is given each level as an unsigned byte, by adding the format's offset. The group makes up for that.
#pragma once

#include <algorithm>
#include <array>

#include "chunks.h"
#include "functions.h"

namespace lockstep {

#if defined(LOCKSTEP_AVX512) || (defined(LOCKSTEP_AVX2) && defined(__AVXVNNI__))
#define LOCKSTEP_VNNI
#elif defined(LOCKSTEP_AVX2)
#define LOCKSTEP_PAIRED_SUMS
#endif

// True if a format's levels are too far apart for short sums. They then have the offset 128.
constexpr bool is_wide(const Scheme& scheme) { return scheme.most - scheme.least >= 64; }
constexpr int offset_of(const Scheme& scheme) { return is_wide(scheme) ? 128 : -scheme.least; }

#if defined(LOCKSTEP_PAIRED_SUMS)
// Without VNNI, x86 multiplies unsigned bytes with signed ones, and adds pairs of the products in 16 bits.
using PairSums = uint16_t __attribute__((vector_size(4 * kLanes)));

LOCKSTEP_INLINE PairSums multiply_pairs(Words unsigned_bytes, Words signed_bytes) {
  return PairSums(_mm256_maddubs_epi16(__m256i(unsigned_bytes), __m256i(signed_bytes)));
}

LOCKSTEP_INLINE Ints add_pairs(PairSums sums) { return Ints(_mm256_madd_epi16(__m256i(sums), _mm256_set1_epi16(1))); }

// So many words of products fit 16 bits. A sum starts at its correction, and may wrap around on the way.
constexpr int words_in_part(const Scheme& scheme) {
  return is_wide(scheme) ? scheme.group / 4 : std::max(scheme.most, -scheme.least) <= 16 ? 8 : 4;
}
#else
constexpr int words_in_part(const Scheme& scheme) { return scheme.group / 4; }
#endif

// `Size` activations. Each lane's dot product is taken in parts, which are begun, given their words, and ended.
template <int Size, int PartWords, bool Wide, bool Floors>
struct Group {
  static constexpr int kSize = Size, kPartWords = PartWords, kParts = Size / 4 / PartWords;
  static constexpr bool kFloors = Floors;
#if defined(LOCKSTEP_PAIRED_SUMS)
  // Two wide levels can overflow a pair's sum. So there the activation is the unsigned side. Where it is negative the
  // level's bits are flipped, since x * level = |x| * ~level + |x|.
  static constexpr bool kShortSums = !Wide, kFlips = Wide, kKeepsOffset = !Wide;
#elif defined(LOCKSTEP_VNNI)
  static constexpr bool kShortSums = false, kFlips = false, kKeepsOffset = true;
#else
  static constexpr bool kShortSums = false, kFlips = false, kKeepsOffset = !Wide;
#endif

  uint32_t words[Size / 4];
  [[no_unique_address]] std::array<uint32_t, kFlips ? Size / 4 : 0> flips;
  uint32_t corrections[kParts];  // They make up for the offset, or for the flips. For short sums, each has two halves.
  float scale;
  [[no_unique_address]] std::array<float, Floors> total;  // The sum of the rounded values.

  LOCKSTEP_INLINE Ints begin_part(int part) const { return Ints(corrections[part] + Words{}); }

  // Adds to each lane the dot product of its four levels with four activations.
  LOCKSTEP_INLINE Ints add_word(Ints dots, Words levels, int word) const {
    const Words x = words[word] + Words{};
#if defined(LOCKSTEP_PAIRED_SUMS)
    if constexpr (kShortSums) return Ints(in_register(PairSums(dots) + multiply_pairs(levels, x)));
    else return in_register(dots + add_pairs(multiply_pairs(x, levels ^ flips[word])));
#elif defined(LOCKSTEP_AVX512)
    return Ints(_mm512_dpbusd_epi32(__m512i(dots), __m512i(levels), __m512i(x)));
#elif defined(LOCKSTEP_VNNI)
    return Ints(_mm256_dpbusd_avx_epi32(__m256i(dots), __m256i(levels), __m256i(x)));
#else
    if constexpr (!kKeepsOffset) levels ^= 0x80808080;
#if defined(LOCKSTEP_NEON) && defined(__ARM_FEATURE_DOTPROD)
    return vdotq_s32(dots, int8x16_t(levels), int8x16_t(x));
#elif defined(LOCKSTEP_NEON)
    const int8x16_t left = int8x16_t(levels), right = int8x16_t(x);
    const int16x8_t low = vmull_s8(vget_low_s8(left), vget_low_s8(right)), high = vmull_high_s8(left, right);
    return dots + vpaddq_s32(vpaddlq_s16(low), vpaddlq_s16(high));
#else
    for (int shift = 0; shift < 32; shift += 8) dots += (Ints(levels << shift) >> 24) * (Ints(x << shift) >> 24);
    return dots;
#endif
#endif
  }

  LOCKSTEP_INLINE static Ints end_part(Ints dots) {
#if defined(LOCKSTEP_PAIRED_SUMS)
    if constexpr (kShortSums) return add_pairs(PairSums(dots));
#endif
    return dots;
  }

  // Rounds `x` to the scale, which is set already. All the sums are of small integers, so their order does not matter.
  LOCKSTEP_INLINE void round(const float* x, int offset) {
    const float divisor = std::max(scale, 1e-30f);
    Floats sums[kParts] = {};
    LOCKSTEP_UNROLL
    for (int i = 0; i < Size; i += kLanes) {
      const Floats shifted = load(x + i) / divisor + kRounder, levels = shifted - kRounder;
      store_bytes(words + i / 4, Ints(kFlips ? abs(levels) + kRounder : shifted));
      if constexpr (kFlips) store_bytes(flips.data() + i / 4, (levels < 0) ^ 0x80);
      sums[i / 4 / PartWords] += kFlips ? max(Floats{}, -levels) : levels;
    }
    Floats all = sums[0];
    LOCKSTEP_UNROLL
    for (int part = 1; part < kParts; ++part) all += sums[part];
    const float sum = sum_lanes(all);
    if (std::isnan(sum)) scale = sum;  // Integers cannot carry a NaN, so the scale does.
    if constexpr (Floors) total[0] = sum * scale;
    if constexpr (!kShortSums) {
      corrections[0] = std::isnan(sum) ? 0 : int(sum) * (kFlips ? 1 : kKeepsOffset ? -offset : 0);
    } else {
      LOCKSTEP_UNROLL
      for (int part = 0; part < kParts; ++part) {
        // Lanes 0 and 2 get the sums of each word's first two and last two values.
        Floats pairs = sums[part] + swap_lanes<kLanes / 2>(sums[part]);
        pairs = fma(pairs + swap_lanes<1>(pairs), splat(-offset), splat(kRounder));
        corrections[part] = ((Words(pairs) & 0xFFFF) | Words(swap_lanes<2>(pairs)) << 16)[0];
      }
    }
  }
};

template <Format F>
using GroupOf = Group<scheme_of(F).group, words_in_part(scheme_of(F)), is_wide(scheme_of(F)),
                      scheme_of(F).scaling == Scaling::kFloors>;

// Finding all the scales first keeps the two chains of lane reductions short enough to overlap.
template <class Group, int Length>
[[gnu::noinline]] void round_row(const float* x, int offset, const Chunks<Group, Length> row) {
  for (int64_t group = 0; group < row.width; ++group) {
    Floats largest{};
    LOCKSTEP_UNROLL
    for (int i = 0; i < Group::kSize; i += kLanes) largest = max(largest, abs(load(x + group * Group::kSize + i)));
    row.at(0, group)->scale = max_lane(largest) / 127;
  }
  for (int64_t group = 0; group < row.width; ++group) row.at(0, group)->round(x + group * Group::kSize, offset);
}

}  // namespace lockstep
