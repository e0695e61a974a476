#include "packing.h"

#include <array>
#include <iterator>
#include <numeric>
#include <vector>

#include "team.h"

namespace lockstep {
namespace {

constexpr int kColumnsPerCount = 4;  // Counting every fourth column finds the common high bytes as well.

// Code 0 is always the high byte 0, so that an outlier's place can hold 0.
Codebook choose_codes(const BFloat* weights, int64_t columns) {
  std::array<int64_t, 256> counts{};
  for (int64_t column = 0; column < columns; column += kColumnsPerCount)
    for (int output = 0; output < kStrip; ++output) ++counts[weights[column * kStrip + output].bits >> 8];
  std::array<uint8_t, 256> bytes;
  std::iota(bytes.begin(), bytes.end(), 0);
  std::stable_sort(bytes.begin() + 1, bytes.end(), [&](uint8_t a, uint8_t b) { return counts[a] > counts[b]; });
  Codebook codebook{};
  std::copy_n(bytes.begin(), std::size(codebook.highs), codebook.highs);
  return codebook;
}

void pack_strip(BFloat* weights, int64_t columns, Codebook& target) {
  Codebook codebook = choose_codes(weights, columns);
  std::array<uint8_t, 256> code_of{};
  for (size_t code = 0; code < std::size(codebook.highs); ++code) code_of[codebook.highs[code]] = code;

  std::vector<Block> blocks(columns / Block::kColumns);
  std::vector<Outlier> outliers;
  for (uint32_t column = 0; column < columns; ++column) {
    Block& block = blocks[column / Block::kColumns];
    const int half = column / 4 % 2, first = Block::byte_of(0, column);
    uint8_t* codes = reinterpret_cast<uint8_t*>(block.codes) + first;
    uint8_t* lows = reinterpret_cast<uint8_t*>(block.lows[half]) + first;
    LOCKSTEP_UNROLL
    for (uint16_t output = 0; output < kStrip; ++output) {
      const BFloat weight = weights[int64_t(column) * kStrip + output];
      const uint8_t high = weight.bits >> 8, code = code_of[high];
      if (code == 0 && high != 0) {
        outliers.push_back({column, output, weight});
      } else {
        codes[Block::byte_of(output, 0)] |= code << 4 * half;
        lows[Block::byte_of(output, 0)] = weight.bits;
      }
    }
  }
  if (std::ssize(outliers) > most_outliers(columns)) return;
  Block* end = std::ranges::copy(blocks, reinterpret_cast<Block*>(weights)).out;
  std::ranges::copy(outliers, reinterpret_cast<Outlier*>(end));
  codebook.outliers = outliers.size();
  codebook.is_used = true;
  target = codebook;
}

}  // namespace

void PackedStrip::unpack_output(int output, BFloat* target, int64_t stride) const {
  const int64_t columns = blocks.size() * Block::kColumns;
  for (int64_t column = 0; column < columns; ++column) {
    const Block& block = blocks[column / Block::kColumns];
    const int half = column / 4 % 2, byte = Block::byte_of(output, column % 4);
    const int code = reinterpret_cast<const uint8_t*>(block.codes)[byte] >> 4 * half & 15;
    const int low = reinterpret_cast<const uint8_t*>(block.lows[half])[byte];
    target[column * stride].bits = codebook.highs[code] << 8 | low;
  }
  for (const Outlier& outlier : outliers)
    if (outlier.output == output && outlier.is_inside(columns)) target[outlier.column * stride] = outlier.value;
}

void pack(void* data, Codebook* codebooks, int64_t strips, int64_t columns) {
  if (columns % Block::kColumns) return;
  parallel_for(strips, [&](int64_t strip) {
    if (!codebooks[strip].is_used)
      pack_strip(static_cast<BFloat*>(data) + strip * columns * kStrip, columns, codebooks[strip]);
  });
}

void unpack(void* data, Codebook* codebooks, int64_t strips, int64_t columns) {
  const Matrix matrix{data, nullptr, codebooks, Format::kBFloat, strips * kStrip, columns};
  parallel_for(strips, [&](int64_t strip) {
    if (!is_packed(matrix, strip)) return;
    std::vector<BFloat> weights(columns * kStrip);
    for (int output = 0; output < kStrip; ++output)
      PackedStrip(matrix, strip).unpack_output(output, weights.data() + output, kStrip);
    std::ranges::copy(weights, static_cast<BFloat*>(data) + strip * columns * kStrip);
    codebooks[strip] = {};
  });
}

int64_t spare_bytes(const Codebook* codebooks, int64_t strips, int64_t columns) {
  int64_t bytes = 0;
  for (const Codebook& codebook : std::span(codebooks, strips))
    if (codebook.is_used) bytes += columns * kStrip / 2 - codebook.outliers * int64_t(sizeof(Outlier));
  return bytes;
}

}  // namespace lockstep
