// bfloat16 weights in 12 bits each, with nothing lost. Decoding is bound by memory, and reads a quarter less.
//
// A weight's high byte is its sign and most of its exponent, and among trained weights that takes few values.
// A packed strip keeps the low bytes, and has a 4-bit code in place of each high byte. The few weights whose high
// byte has no code are 0 there, and follow in a list of outliers.
//
// A strip is packed where it lies and leaves its last quarter unread. So shapes never depend on the values, weights
// can be updated in place, and a strip with too many outliers simply stays as it is.
#pragma once

#include <algorithm>
#include <span>

#include "kernels.h"
#include "vector.h"

namespace lockstep {

// Eight columns of a strip. Word i of `lows[half]` and nibble `half` of each byte of `codes[i]` belong together.
// Each 16 bytes of them hold four columns of four outputs, in the order that `zip_bytes` spreads over the lanes.
struct Block {
  static constexpr int kColumns = 8;
  uint32_t codes[kStrip], lows[2][kStrip];

  static constexpr int byte_of(int output, int column) {
    return output / 4 * 16 + column % 4 / 2 * 8 + output % 4 * 2 + column % 2;
  }
};

struct Outlier {
  uint32_t column;
  uint16_t output;
  BFloat value;

  bool is_inside(int64_t columns) const { return column < columns && output < kStrip; }
};

// One weight in 64, which costs 1 of the 4 bits saved.
constexpr int64_t most_outliers(int64_t columns) { return columns * kStrip / 64; }

// Whatever a codebook and its strip hold, reading them through this stays inside the strip.
struct PackedStrip {
  const Codebook& codebook;
  std::span<const Block> blocks;
  std::span<const Outlier> outliers;

  PackedStrip(const Matrix& matrix, int64_t strip)
      : codebook(matrix.codebooks[strip]),
        blocks(reinterpret_cast<const Block*>(static_cast<const char*>(matrix.data) +
                                              strip * matrix.columns * kStrip * sizeof(BFloat)),
               matrix.columns / Block::kColumns),
        outliers(reinterpret_cast<const Outlier*>(blocks.data() + blocks.size()),
                 std::min<int64_t>(codebook.outliers, most_outliers(matrix.columns))) {}

  // Writes one output's weights, `stride` apart.
  void unpack_output(int output, BFloat* target, int64_t stride) const;
};

inline bool is_packed(const Matrix& matrix, int64_t strip) {
  return matrix.codebooks && matrix.codebooks[strip].is_used && matrix.columns % Block::kColumns == 0;
}

}  // namespace lockstep
