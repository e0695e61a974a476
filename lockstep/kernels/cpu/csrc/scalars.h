// Logarithms, sines and cosines. The last bit of the C library's depends on its version and on the CPU.
//
// These are series in float64, accurate to about 1e-14, whose callers round them to float32.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <numbers>

namespace lockstep {

// log((1 + s) / (1 - s)) = 2 (s + s^3 / 3 + s^5 / 5 + ...), for |s| up to 0.18.
inline double log_of_ratio(double s) {
  double series = 0;
  _Pragma("GCC unroll 9")
  for (int power = 17; power > 0; power -= 2) series = series * (s * s) + 2.0 / power;
  return series * s;
}

// For a positive, normal `x`. It is split into a power of two and a factor between 0.707 and 1.414.
inline double log(double x) {
  const int64_t bits = std::bit_cast<int64_t>(x);
  const int64_t power = (bits - std::bit_cast<int64_t>(std::numbers::sqrt2 / 2)) >> 52;
  const double factor = std::bit_cast<double>(bits - power * (int64_t{1} << 52));
  return power * std::numbers::ln2 + log_of_ratio((factor - 1) / (factor + 1));
}

// log(1 + x), for `x` above -1.
inline double log1p(double x) { return std::abs(x) < 0.25 ? log_of_ratio(x / (2 + x)) : log(1 + x); }

struct Turn {
  double cos, sin;
};

// The accuracy holds for angles up to 2^28.
inline Turn turn_by(double angle) {
  constexpr double kRounder = 0x1.8p52;  // Adding this leaves the nearest integer in the low bits of the sum.
  const double rounded = angle * (2 / std::numbers::pi) + kRounder, quarters = rounded - kRounder;
  // These are three parts of pi / 2. The first two are short enough for their products to be exact.
  const double rest = angle - quarters * 0x1.921fb5p0 - quarters * 0x1.110b46p-26 - quarters * 0x1.1a62633145c07p-54;
  double cos = 1, sin = 1;
  _Pragma("GCC unroll 7")
  for (int n = 14; n > 0; n -= 2) {
    cos = 1 - cos * (rest * rest * (1.0 / (n * (n - 1))));
    sin = 1 - sin * (rest * rest * (1.0 / (n * (n + 1))));
  }
  sin *= rest;
  const uint64_t quarter = std::bit_cast<uint64_t>(rounded);
  const Turn turn = quarter & 1 ? Turn{-sin, cos} : Turn{cos, sin};
  return quarter & 2 ? Turn{-turn.cos, -turn.sin} : turn;
}

}  // namespace lockstep
