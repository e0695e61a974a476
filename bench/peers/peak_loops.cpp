// The most multiply-adds that a core can do, in loops that touch no memory. It is built with the flags of one of
// Lockstep's instruction sets. Every factor is 1, so the sum that a loop returns is the number of products that it took.

#include <cstdint>

#if defined(__AVX2__)
#include <immintrin.h>
#define IN_A_REGISTER "+v"
#elif defined(__aarch64__)
#include <arm_neon.h>
#define IN_A_REGISTER "+w"
#else
#error "There is no peak loop for this instruction set."
#endif

// There are enough independent sums to hide an instruction's latency, and few enough to stay in registers.
#if defined(__AVX512F__)
constexpr int kBytes = 64, kSums = 24;
#elif defined(__AVX2__)
constexpr int kBytes = 32, kSums = 12;
#else
constexpr int kBytes = 16, kSums = 24;
#endif

using Floats = float __attribute__((vector_size(kBytes)));
using Ints = std::int32_t __attribute__((vector_size(kBytes)));

inline Floats multiply_add(Floats sum, Floats left, Floats right) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(left, right, sum);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(left, right, sum);
#else
  return vfmaq_f32(sum, left, right);
#endif
}

// Each lane of `left` and `right` holds four bytes, and their dot product is added to that lane of `sum`.
inline Ints multiply_add(Ints sum, Ints left, Ints right) {
#if defined(__AVX512VNNI__)
  return Ints(_mm512_dpbusd_epi32(__m512i(sum), __m512i(left), __m512i(right)));
#elif defined(__AVXVNNI__)
  return Ints(_mm256_dpbusd_avx_epi32(__m256i(sum), __m256i(left), __m256i(right)));
#elif defined(__AVX2__)
  return sum + Ints(_mm256_madd_epi16(_mm256_maddubs_epi16(__m256i(left), __m256i(right)), _mm256_set1_epi16(1)));
#elif defined(__ARM_FEATURE_DOTPROD)
  return vdotq_s32(sum, int8x16_t(left), int8x16_t(right));
#else
  const int16x8_t low = vmull_s8(vget_low_s8(int8x16_t(left)), vget_low_s8(int8x16_t(right)));
  return vpadalq_s16(sum, vmlal_high_s8(low, int8x16_t(left), int8x16_t(right)));
#endif
}

template <typename Vector>
std::uint64_t count_products(Vector ones, int steps) {
  asm volatile("" : IN_A_REGISTER(ones));  // This hides the value, or the compiler would leave out the products.
  Vector sums[kSums] = {}, left = ones;
  for (int step = 0; step < steps; ++step) {
#pragma GCC unroll 24
    for (Vector& sum : sums) {
      sum = multiply_add(sum, left, ones);
      // The compiler must assume that this changes both, so it can neither reuse a product nor put off a sum.
      asm volatile("" : IN_A_REGISTER(left), IN_A_REGISTER(sum));
    }
  }
  Vector total = {};
#pragma GCC unroll 24
  for (const Vector& sum : sums) total += sum;
  std::uint64_t count = 0;
  for (int lane = 0; lane < kBytes / 4; ++lane) count += std::uint64_t(total[lane]);
  return count;
}

extern "C" int lanes_in_a_step() { return kSums * kBytes / 4; }
extern "C" std::uint64_t float32_products(int steps) { return count_products(Floats{} + 1, steps); }
extern "C" std::uint64_t int8_products(int steps) { return count_products(Ints{} + 0x01010101, steps); }
