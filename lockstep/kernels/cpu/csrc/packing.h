// bfloat16 weights in 12 bits each, with nothing lost. Decoding is bound by memory, and reads a quarter less.
//
// A weight's high byte is its sign and most of its exponent, and among trained weights that takes few values.
// A packed strip keeps the low bytes in two planes, and in a third a 4-bit code for each high byte. The few weights
// whose high byte has no code are 0 there, and are listed in the fourth plane, which is otherwise never read.
//
// A strip is packed where it lies. So shapes never depend on the values, weights can be updated in place, and a
// strip with too many outliers simply stays as it is.
#pragma once

#include <algorithm>
#include <span>

#include "planes.h"

namespace lockstep {

// Four columns of a strip, at a byte for each weight, in the order that `zip_bytes` spreads over the lanes.
struct Quad {
  uint8_t bytes[4 * kStrip];

  static constexpr int place(int output, int column) {
    return output / 4 * 16 + column / 2 * 8 + output % 4 * 2 + column % 2;
  }

  const uint8_t* from(int output) const { return bytes + place(output, 0); }
};

struct Outlier {
  uint32_t column;
  uint16_t output;
  BFloat value;

  bool is_inside(int64_t columns) const { return column < columns && output < kStrip; }
};

// One weight in 64, which costs 1 of the 4 bits saved.
constexpr int64_t most_outliers(int64_t columns) { return columns * kStrip / 64; }

inline bool is_packed(const Matrix& matrix, int64_t strip) {
  return matrix.codebooks && matrix.codebooks[strip].is_used;
}

// The matrix has whole octets. Whatever a codebook and its strip hold, reading through this stays inside the strip.
struct PackedStrip {
  const Codebook& codebook;
  int64_t columns;
  const Quad *lows[2], *codes;  // For each octet, two quads of low bytes, and one whose nibbles are their codes.
  std::span<const Outlier> outliers;

  PackedStrip(const Matrix& matrix, int64_t strip) : codebook(matrix.codebooks[strip]), columns(matrix.columns) {
    const auto planes = dense_planes<BFloat>(matrix);
    const auto plane = [&](int number) -> const void* { return planes.panel(strip) + planes.offset(0, number); };
    for (int half = 0; half < 2; ++half) lows[half] = static_cast<const Quad*>(plane(half));
    codes = static_cast<const Quad*>(plane(2));
    outliers = {static_cast<const Outlier*>(plane(3)), std::min<size_t>(codebook.outliers, most_outliers(columns))};
  }

  // Writes one output's weights.
  void unpack_output(int output, BFloat* weights) const;
};

}  // namespace lockstep
