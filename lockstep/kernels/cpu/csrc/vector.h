// A thin vector type over AVX-512, AVX2 and NEON, with plain loops for anything else.
//
// The build turns off contraction, so a multiply and an add fuse only where `fma` says so. Every function
// here works lane by lane, which makes a value's bits independent of its neighbours and of the instruction set.
// The exception is `fold`: a sum of floats must reach it through reductions.h.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <cstring>
#include <limits>
#include <utility>

#if defined(__FAST_MATH__) || defined(__ASSOCIATIVE_MATH__) || defined(__RECIPROCAL_MATH__) || __FINITE_MATH_ONLY__
#error "-ffast-math and its parts would change the kernels' results"
#endif

#if defined(LOCKSTEP_GENERIC)
#include "fused.h"
#elif defined(__AVX512F__) && defined(__AVX512BW__) && defined(__AVX512DQ__) && defined(__AVX512VNNI__)
#define LOCKSTEP_AVX512
#include <immintrin.h>
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#define LOCKSTEP_AVX2
#include <immintrin.h>
#elif defined(__aarch64__)
#define LOCKSTEP_NEON
#include <arm_neon.h>
#else
#include "fused.h"
#endif

#define LOCKSTEP_ALWAYS __attribute__((always_inline))
#define LOCKSTEP_INLINE inline LOCKSTEP_ALWAYS
#define LOCKSTEP_UNROLL _Pragma("GCC unroll 16")

namespace lockstep {

#if defined(LOCKSTEP_AVX512)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(LOCKSTEP_AVX2)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(LOCKSTEP_NEON)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

constexpr float kInfinity = std::numeric_limits<float>::infinity();

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Pairs = uint64_t __attribute__((vector_size(4 * kLanes)));
using Bytes = uint8_t __attribute__((vector_size(4 * kLanes)));
using Shorts = uint16_t __attribute__((vector_size(2 * kLanes)));

struct Half { uint16_t bits; };
struct BFloat { uint16_t bits; };

template <class Value>
LOCKSTEP_INLINE Value read(const void* source) {
  Value value;
  std::memcpy(&value, source, sizeof value);
  return value;
}

template <class Value>
LOCKSTEP_INLINE void write(void* target, Value value) { std::memcpy(target, &value, sizeof value); }

// Makes the compiler hold `x` in a register here. Otherwise it may load it again for every use, or regroup a chain
// of integer additions until it runs out of registers.
template <class Vector>
LOCKSTEP_INLINE Vector in_register(Vector x) {
#if defined(LOCKSTEP_AVX512) || defined(LOCKSTEP_AVX2)
  asm("" : "+v"(x));
#endif
  return x;
}

// Makes the compiler compute `x` before the prefetches that follow. Otherwise it bunches all of a loop's at its top,
// where they stall it.
template <class Vector>
LOCKSTEP_INLINE Vector in_order(Vector x) {
#if defined(LOCKSTEP_AVX512) || defined(LOCKSTEP_AVX2)
  asm volatile("" : "+v"(x));
#endif
  return x;
}

LOCKSTEP_INLINE Floats splat(float x) { return x - Floats{}; }
LOCKSTEP_INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }
LOCKSTEP_INLINE Floats abs(Floats x) { return Floats(Words(x) & 0x7FFFFFFF); }
LOCKSTEP_INLINE Floats max(Floats a, Floats b) { return a > b ? a : b; }  // `b` if either is NaN.
LOCKSTEP_INLINE Floats min(Floats a, Floats b) { return a < b ? a : b; }

LOCKSTEP_INLINE Ints lane_numbers() {
  constexpr int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return read<Ints>(numbers);
}

LOCKSTEP_INLINE Floats fma(Floats a, Floats b, Floats c) {
#if defined(LOCKSTEP_AVX512)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(LOCKSTEP_AVX2)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(LOCKSTEP_NEON)
  return vfmaq_f32(c, a, b);
#else
  return fuse(a, b, c);
#endif
}

// Each lane of `a` and `b` holds two 16-bit integers. This adds both of their products to that lane of `sums`.
LOCKSTEP_INLINE Ints fma(Ints a, Ints b, Ints sums) {
#if defined(LOCKSTEP_AVX512)
  return Ints(_mm512_dpwssd_epi32(__m512i(sums), __m512i(a), __m512i(b)));
#elif defined(LOCKSTEP_AVX2) && defined(__AVXVNNI__)
  return Ints(_mm256_dpwssd_avx_epi32(__m256i(sums), __m256i(a), __m256i(b)));
#elif defined(LOCKSTEP_AVX2)
  return in_register(sums + Ints(_mm256_madd_epi16(__m256i(a), __m256i(b))));
#elif defined(LOCKSTEP_NEON)
  const int16x8_t left = int16x8_t(a), right = int16x8_t(b);
  return vaddq_s32(sums, vpaddq_s32(vmull_s16(vget_low_s16(left), vget_low_s16(right)), vmull_high_s16(left, right)));
#else
  const auto low = [](Ints x) { return Ints(Words(x) << 16) >> 16; };
  return sums + low(a) * low(b) + (a >> 16) * (b >> 16);
#endif
}

// Bit i is set where a[i] >= b[i].
LOCKSTEP_INLINE unsigned lanes_at_least(Floats a, Floats b) {
#if defined(LOCKSTEP_AVX512)
  return _mm512_cmp_ps_mask(a, b, _CMP_GE_OQ);
#elif defined(LOCKSTEP_AVX2)
  return _mm256_movemask_ps(Floats(a >= b));
#else
  const Ints bits = (a >= b) & Ints{1, 2, 4, 8};
  return bits[0] | bits[1] | bits[2] | bits[3];
#endif
}

// Combines the lanes pairwise, always in the same tree.
template <class Combine>
LOCKSTEP_INLINE float fold(Floats x, Combine combine) {
#if defined(LOCKSTEP_AVX512)
  x = combine(x, _mm512_shuffle_f32x4(x, x, 0x4E));
  x = combine(x, _mm512_shuffle_f32x4(x, x, 0xB1));
  x = combine(x, _mm512_permute_ps(x, 0x4E));
  return combine(x, _mm512_permute_ps(x, 0xB1))[0];
#elif defined(LOCKSTEP_AVX2)
  x = combine(x, _mm256_permute2f128_ps(x, x, 1));
  x = combine(x, _mm256_permute_ps(x, 0x4E));
  return combine(x, _mm256_permute_ps(x, 0xB1))[0];
#else
  x = combine(x, Floats{x[2], x[3], x[0], x[1]});
  return combine(x, splat(x[1]))[0];
#endif
}

LOCKSTEP_INLINE float sum_lanes(Floats x) { return fold(x, [](Floats a, Floats b) { return a + b; }); }
LOCKSTEP_INLINE float max_lane(Floats x) { return fold(x, [](Floats a, Floats b) { return max(a, b); }); }

// Lanes `first`, `first + 2`, ... of `low` followed by `high`.
LOCKSTEP_INLINE Floats alternate_lanes(Floats low, Floats high, int first) {
#if defined(__clang__)
  Floats result;
  for (int lane = 0; lane < kLanes; ++lane)
    result[lane] = (2 * lane < kLanes ? low : high)[(2 * lane + first) % kLanes];
  return result;
#else
  return __builtin_shuffle(low, high, lane_numbers() * 2 + first);
#endif
}

// Exchanges the lanes whose numbers differ in the bit `Apart`.
template <int Apart>
LOCKSTEP_INLINE Floats swap_lanes(Floats x) {
#if defined(__clang__)
  return [x]<int... Lane>(std::integer_sequence<int, Lane...>) {
    return __builtin_shufflevector(x, x, (Lane ^ Apart)...);
  }(std::make_integer_sequence<int, kLanes>{});
#else
  return __builtin_shuffle(x, lane_numbers() ^ Apart);
#endif
}

// The 64-bit products of the low words of `pairs` with `factor`.
LOCKSTEP_INLINE Pairs multiply_low_words(Pairs pairs, uint32_t factor) {
#if defined(LOCKSTEP_AVX512)
  return Pairs(_mm512_mul_epu32(__m512i(pairs), _mm512_set1_epi64(factor)));
#elif defined(LOCKSTEP_AVX2)
  return Pairs(_mm256_mul_epu32(__m256i(pairs), _mm256_set1_epi64x(factor)));
#else
  return (pairs & 0xFFFFFFFF) * factor;
#endif
}

// Loading widens to float32, exactly.

LOCKSTEP_INLINE Floats load(const float* source) { return read<Floats>(source); }

LOCKSTEP_INLINE Words load_shorts(const void* source) {
#if defined(LOCKSTEP_AVX512)
  return Words(_mm512_cvtepu16_epi32(read<__m256i>(source)));
#elif defined(LOCKSTEP_AVX2)
  return Words(_mm256_cvtepu16_epi32(read<__m128i>(source)));
#else
  return __builtin_convertvector(read<Shorts>(source), Words);
#endif
}

LOCKSTEP_INLINE Ints load_bytes(const int8_t* source) {
#if defined(LOCKSTEP_AVX512)
  return Ints(_mm512_cvtepi8_epi32(read<__m128i>(source)));
#elif defined(LOCKSTEP_AVX2)
  return Ints(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(read<int64_t>(source))));
#else
  return Ints{source[0], source[1], source[2], source[3]};
#endif
}

LOCKSTEP_INLINE float widen(BFloat x) { return std::bit_cast<float>(uint32_t(x.bits) << 16); }
LOCKSTEP_INLINE Floats load(const BFloat* source) { return Floats(load_shorts(source) << 16); }

LOCKSTEP_INLINE Floats load(const Half* source) {
#if defined(LOCKSTEP_AVX512)
  return _mm512_cvtph_ps(read<__m256i>(source));
#elif defined(LOCKSTEP_AVX2)
  return _mm256_cvtph_ps(read<__m128i>(source));
#elif defined(LOCKSTEP_NEON)
  return vcvt_f32_f16(read<float16x4_t>(source));
#else
  const Words bits = load_shorts(source), magnitude = (bits & 0x7FFF) << 13;
  const Words finite = Words(Floats(magnitude) * 0x1p112f);
  return Floats((magnitude >= 0x0F800000 ? magnitude | 0x7F800000 : finite) | (bits & 0x8000) << 16);
#endif
}

// Storing rounds to nearest even.

LOCKSTEP_INLINE void store(float* target, Floats x) { write(target, x); }

LOCKSTEP_INLINE void store(BFloat* target, Floats x) {
  const Words bits = Words(x), rounded = bits + 0x7FFF + (bits >> 16 & 1);
  write(target, __builtin_convertvector((x == x ? rounded : Words{} + 0x7FC00000) >> 16, Shorts));
}

LOCKSTEP_INLINE void store(Half* target, Floats x) {
#if defined(LOCKSTEP_AVX512)
  write(target, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(LOCKSTEP_AVX2)
  write(target, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(LOCKSTEP_NEON)
  write(target, vcvt_f16_f32(x));
#else
  // Adding 2^13 times the value's power of two leaves float16's mantissa in the low bits of the sum.
  const Floats magnitude = abs(x);
  const Floats shifter = max(Floats(Words(magnitude) & 0x7F800000), splat(0x1p-14f)) * 0x1p13f;
  const Words finite = Words((magnitude + shifter - shifter) * 0x1p-112f) >> 13;
  const Words special = x == x ? Words{} + 0x7C00 : Words{} + 0x7E00;
  write(target, __builtin_convertvector((magnitude < 65520.f ? finite : special) | (Words(x) >> 16 & 0x8000), Shorts));
#endif
}

// The first `count` lanes, for the end of a row. Counts above a whole vector are fine.

LOCKSTEP_INLINE Floats load_some(const float* source, int64_t count, float filler = 0) {
  if (count >= kLanes) return load(source);
#if defined(LOCKSTEP_AVX512)
  return _mm512_mask_loadu_ps(splat(filler), (1 << count) - 1, source);
#elif defined(LOCKSTEP_AVX2)
  const Ints inside = lane_numbers() < int(count);
  return inside ? Floats(_mm256_maskload_ps(source, __m256i(inside))) : splat(filler);
#else
  Floats x = splat(filler);
  for (int lane = 0; lane < count; ++lane) x[lane] = source[lane];
  return x;
#endif
}

LOCKSTEP_INLINE void store_some(float* target, int64_t count, Floats x) {
  if (count >= kLanes) return store(target, x);
#if defined(LOCKSTEP_AVX512)
  _mm512_mask_storeu_ps(target, (1 << count) - 1, x);
#else
  for (int lane = 0; lane < count; ++lane) target[lane] = x[lane];
#endif
}

// The low byte of each lane.
LOCKSTEP_INLINE void store_bytes(void* target, Ints x) {
#if defined(LOCKSTEP_AVX512)
  write(target, _mm512_cvtepi32_epi8(__m512i(x)));
#elif defined(LOCKSTEP_AVX2)
  const __m256i gathered = _mm256_shuffle_epi8(__m256i(x), _mm256_set1_epi32(0x0C080400));
  write(target, _mm256_permutevar8x32_epi32(gathered, _mm256_set1_epi64x(int64_t{4} << 32))[0]);
#else
  using LowBytes = int8_t __attribute__((vector_size(kLanes)));
  write(target, __builtin_convertvector(x, LowBytes));
#endif
}

// 16 bytes, repeated over a vector.
LOCKSTEP_INLINE Words load_table(const uint8_t* table) {
#if defined(LOCKSTEP_AVX512)
  return Words(_mm512_broadcast_i32x4(read<__m128i>(table)));
#elif defined(LOCKSTEP_AVX2)
  return Words(_mm256_broadcastsi128_si256(read<__m128i>(table)));
#else
  return read<Words>(table);
#endif
}

// Replaces each byte of `indices`, from 0 to 15, with that byte of the same 16 bytes of `table`.
LOCKSTEP_INLINE Words look_up_bytes(Words table, Words indices) {
#if defined(LOCKSTEP_AVX512)
  return Words(_mm512_shuffle_epi8(__m512i(table), __m512i(indices)));
#elif defined(LOCKSTEP_AVX2)
  return Words(_mm256_shuffle_epi8(__m256i(table), __m256i(indices)));
#elif defined(LOCKSTEP_NEON)
  return Words(vqtbl1q_u8(uint8x16_t(table), uint8x16_t(indices)));
#else
  const auto bytes = std::bit_cast<std::array<uint8_t, 16>>(table);
  const auto byte = [&](uint32_t word, int shift) { return uint32_t{bytes[word >> shift & 15]} << shift; };
  const auto look_up = [&](uint32_t word) { return byte(word, 0) | byte(word, 8) | byte(word, 16) | byte(word, 24); };
  return Words{look_up(indices[0]), look_up(indices[1]), look_up(indices[2]), look_up(indices[3])};
#endif
}

// Within each 16 bytes, takes the first or the second eight of `low` and of `high`, in turns.
LOCKSTEP_INLINE Words zip_bytes(Words low, Words high, bool second) {
#if defined(LOCKSTEP_AVX512)
  return Words(second ? _mm512_unpackhi_epi8(__m512i(low), __m512i(high))
                      : _mm512_unpacklo_epi8(__m512i(low), __m512i(high)));
#elif defined(LOCKSTEP_AVX2)
  return Words(second ? _mm256_unpackhi_epi8(__m256i(low), __m256i(high))
                      : _mm256_unpacklo_epi8(__m256i(low), __m256i(high)));
#else
  const Bytes a = Bytes(low), b = Bytes(high);
  return Words(second ? __builtin_shufflevector(a, b, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31)
                      : __builtin_shufflevector(a, b, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23));
#endif
}

}  // namespace lockstep
