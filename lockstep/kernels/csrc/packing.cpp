#include "packing.h"

#include <array>
#include <iterator>
#include <numeric>
#include <vector>

#include "team.h"

namespace lockstep {
namespace {

// The same addresses serve for reading and for packing.
template <class Value>
Value* writable(const Value* address) { return const_cast<Value*>(address); }

// Code 0 is always the high byte 0, so that an outlier's place can hold 0.
Codebook choose_codes(std::span<const BFloat> weights) {
  std::array<int64_t, 256> counts{};
  for (const BFloat weight : weights) ++counts[weight.bits >> 8];
  std::array<uint8_t, 256> bytes;
  std::iota(bytes.begin(), bytes.end(), 0);
  std::stable_sort(bytes.begin() + 1, bytes.end(), [&](uint8_t a, uint8_t b) { return counts[a] > counts[b]; });
  Codebook codebook{};
  std::copy_n(bytes.begin(), std::size(codebook.highs), codebook.highs);
  return codebook;
}

void pack_strip(const Matrix& matrix, int64_t strip) {
  const auto planes = dense_planes<BFloat>(matrix);
  // One plane, which is every fourth column, is enough to find the common high bytes.
  Codebook codebook = choose_codes({planes.panel(strip), planes.panel(strip + 1)});
  std::array<uint8_t, 256> code_of{};
  for (size_t code = 0; code < std::size(codebook.highs); ++code) code_of[codebook.highs[code]] = code;

  const int64_t blocks = matrix.columns / kBlock;
  std::vector<Quad> lows[] = {std::vector<Quad>(blocks), std::vector<Quad>(blocks)}, codes(blocks);
  std::vector<Outlier> outliers;
  for (uint32_t column = 0; column < matrix.columns; ++column) {
    const BFloat* weights = planes.at(strip * kStrip, column);
    const int half = column / 4 % 2, first = Quad::place(0, column % 4);
    uint8_t *low = lows[half][column / kBlock].bytes + first, *nibbles = codes[column / kBlock].bytes + first;
    _Pragma("GCC unroll 48")
    for (uint16_t output = 0; output < kStrip; ++output) {
      const uint8_t high = weights[output].bits >> 8, code = code_of[high];
      if (code == 0 && high != 0) {
        outliers.push_back({column, output, weights[output]});
      } else {
        low[Quad::place(output, 0)] = weights[output].bits;
        nibbles[Quad::place(output, 0)] |= code << 4 * half;
      }
    }
  }
  if (std::ssize(outliers) > most_outliers(matrix.columns)) return;
  codebook.outliers = outliers.size();
  codebook.is_used = true;
  *writable(matrix.codebooks + strip) = codebook;
  const PackedStrip packed(matrix, strip);
  for (int half = 0; half < 2; ++half) std::ranges::copy(lows[half], writable(packed.lows[half]));
  std::ranges::copy(codes, writable(packed.codes));
  std::ranges::copy(outliers, writable(packed.outliers.data()));
}

void unpack_strip(const Matrix& matrix, int64_t strip) {
  std::vector<BFloat> weights(kStrip * matrix.columns);
  const PackedStrip packed(matrix, strip);
  for (int output = 0; output < kStrip; ++output) packed.unpack_output(output, &weights[output * matrix.columns]);
  const auto planes = dense_planes<BFloat>(matrix);
  for (int64_t column = 0; column < matrix.columns; ++column) {
    BFloat* line = writable(planes.at(strip * kStrip, column));
    for (int output = 0; output < kStrip; ++output) line[output] = weights[output * matrix.columns + column];
  }
  *writable(matrix.codebooks + strip) = {};
}

}  // namespace

void PackedStrip::unpack_output(int output, BFloat* weights) const {
  for (int64_t block = 0; block < columns / kBlock; ++block) {
    LOCKSTEP_UNROLL
    for (int column = 0; column < kBlock; ++column) {
      const int half = column / 4, place = Quad::place(output, column % 4);
      const int high = codebook.highs[codes[block].bytes[place] >> 4 * half & 15];
      weights[block * kBlock + column].bits = high << 8 | lows[half][block].bytes[place];
    }
  }
  for (const Outlier& outlier : outliers)
    if (outlier.output == output && outlier.is_inside(columns)) weights[outlier.column] = outlier.value;
}

void pack(const Matrix& matrix) {
  if (matrix.columns % kBlock) return;
  parallel_for(divide_up(matrix.rows, kStrip), [&](int64_t strip) {
    if (!is_packed(matrix, strip)) pack_strip(matrix, strip);
  });
}

void unpack(const Matrix& matrix) {
  parallel_for(divide_up(matrix.rows, kStrip), [&](int64_t strip) {
    if (is_packed(matrix, strip)) unpack_strip(matrix, strip);
  });
}

int64_t spare_bytes(const Matrix& matrix) {
  const int64_t in_plane = dense_planes<BFloat>(matrix).panel_bytes();
  int64_t bytes = 0;
  for (int64_t strip = 0; strip < divide_up(matrix.rows, kStrip); ++strip)
    if (is_packed(matrix, strip)) bytes += in_plane - PackedStrip(matrix, strip).outliers.size_bytes();
  return bytes;
}

}  // namespace lockstep
