// A fused multiply-add on four lanes, for the generic kernels. It has the bits of the instruction on any processor.
#pragma once

#include <cstdint>

#if defined(__SSE2__)
#include <emmintrin.h>
#endif

namespace lockstep {

using FourFloats = float __attribute__((vector_size(16)));

// `fmaf` is exact everywhere. It is one instruction where the target has that, and otherwise a slow call.
inline FourFloats fuse_each(FourFloats a, FourFloats b, FourFloats c) {
  for (int lane = 0; lane < 4; ++lane) c[lane] = __builtin_fmaf(a[lane], b[lane], c[lane]);
  return c;
}

#if defined(__SSE2__)
__attribute__((noinline, cold)) inline FourFloats fuse_rarely(FourFloats a, FourFloats b, FourFloats c) {
  return fuse_each(a, b, c);
}

// The product is exact in float64, but the sum is then rounded twice. That can differ from rounding once only if the
// first rounding lands halfway between two floats, or among the subnormal ones.
inline __attribute__((always_inline)) FourFloats fuse(FourFloats a, FourFloats b, FourFloats c) {
  const auto low = [](FourFloats x) { return _mm_cvtps_pd(x); };
  const auto high = [](FourFloats x) { return _mm_cvtps_pd(_mm_movehl_ps(x, x)); };
  const __m128d first = low(a) * low(b) + low(c), second = high(a) * high(b) + high(c);
  using FourWords = uint32_t __attribute__((vector_size(16)));
  const FourWords tails = FourWords(_mm_shuffle_ps(__m128(first), __m128(second), 0x88));
  const FourWords heads = FourWords(_mm_shuffle_ps(__m128(first), __m128(second), 0xDD));
  const auto is_halfway = tails << 3 == 0x80000000, is_subnormal = (heads << 1) - 1 < 0x38100000u << 1;
  if (_mm_movemask_ps(__m128(is_halfway | is_subnormal))) return fuse_rarely(a, b, c);
  return _mm_movelh_ps(_mm_cvtpd_ps(first), _mm_cvtpd_ps(second));
}
#else
inline FourFloats fuse(FourFloats a, FourFloats b, FourFloats c) { return fuse_each(a, b, c); }
#endif

}  // namespace lockstep
