// The product of rows with one packed strip. An output sums its columns from first to last, and then its outliers.
#pragma once

#include "packing.h"
#include "products.h"

namespace lockstep {

class PackedProduct {
 public:
  // `sums` holds `rows` rows of zeros, `kSumsStride` apart.
  PackedProduct(const Matrix& matrix, int64_t strip, const float* x, int64_t rows, float* sums)
      : strip_(matrix, strip),
        highs_(load_table(strip_.codebook.highs)),
        x_(x),
        rows_(rows),
        columns_(matrix.columns),
        sums_(sums) {}

  void run() const {
    prefetch(&strip_.codebook, 2 * sizeof(Codebook));
    if (rows_ <= kFewRows) with_rows<kFewRows>(rows_, [&](auto rows) { widen_in_registers<rows>(); });
    else widen_in_cache();
    for (const Outlier& outlier : strip_.outliers)
      for (int64_t row = 0; row < rows_ && outlier.is_inside(columns_); ++row)
        sums_[row * kSumsStride + outlier.output] += x_[row * columns_ + outlier.column] * widen(outlier.value);
  }

 private:
  static constexpr int kFewRows = 4;  // For more, it is quicker to widen the weights once and keep them.
  static constexpr int kMostRows = DenseProduct<float>::kMostRows, kTileWidth = 3 * kLanes;
  static constexpr int kChunk = 8;  // Blocks that are widened at once: 12 KB, which stay in the first cache.

  // Calls `use(column, vector, weights)` with all of a block as float32. A vector's columns come in order.
  template <class Use>
  LOCKSTEP_INLINE static void widen_block(const Block& block, Words highs, const Use& use) {
    LOCKSTEP_UNROLL
    for (int half = 0; half < 2; ++half) {
      LOCKSTEP_UNROLL
      for (int vector = 0; vector < kStripVectors; ++vector) {
        const Words high = look_up_bytes(highs, read<Words>(block.codes + vector * kLanes) >> 4 * half & 0x0F0F0F0F);
        const Words low = read<Words>(block.lows[half] + vector * kLanes);
        LOCKSTEP_UNROLL
        for (int column = 0; column < 4; ++column) {
          const Words pair = zip_bytes(low, high, column / 2);
          use(4 * half + column, vector, Floats(column % 2 ? pair & 0xFFFF0000 : pair << 16));
        }
      }
    }
  }

  // Where reading is after `offset` bytes. It goes on in the next strip, beyond this one's empty quarter.
  LOCKSTEP_INLINE int64_t past_gap(int64_t offset) const {
    const int64_t used = strip_.blocks.size_bytes() + strip_.outliers.size_bytes() + 63;
    return offset < used ? offset : offset - used / 64 * 64 + columns_ * kStrip * int64_t(sizeof(BFloat));
  }

  template <int Rows>
  void widen_in_registers() const {
    Floats sums[Rows][kStripVectors] = {};
    for (size_t index = 0; index < strip_.blocks.size(); ++index) {
      LOCKSTEP_UNROLL
      for (size_t line = 0; line < sizeof(Block); line += 64)
        prefetch(strip_.blocks.data(), past_gap(index * sizeof(Block) + kStreamAhead + line));
      const float* x = x_ + index * Block::kColumns;
      const auto add = [&](int column, int vector, Floats weights) __attribute__((always_inline)) {
        LOCKSTEP_UNROLL
        for (int row = 0; row < Rows; ++row)
          sums[row][vector] = fma(splat(x[row * columns_ + column]), weights, sums[row][vector]);
      };
      widen_block(strip_.blocks[index], highs_, add);
    }
    store_tile(sums, sums_, kSumsStride);
  }

  void widen_in_cache() const {
    alignas(64) float wide[kChunk * Block::kColumns][kStrip];
    const Words highs = highs_;  // A copy, which the stores cannot alias.
    const int64_t tiles = divide_up(rows_, kMostRows) * kStrip / kTileWidth;
    for (size_t start = 0; start < strip_.blocks.size(); start += kChunk) {
      const auto chunk = strip_.blocks.subspan(start, std::min<size_t>(kChunk, strip_.blocks.size() - start));
      for (size_t index = 0; index < chunk.size(); ++index)
        widen_block(chunk[index], highs, [&](int column, int vector, Floats weights) {
          store(wide[index * Block::kColumns + column] + vector * kLanes, weights);
        });
      // Each tile prefetches its share of the next chunk.
      int64_t line = (start + chunk.size()) * sizeof(Block);
      const int64_t end = line + kChunk * sizeof(Block), share = divide_up((end - line) / 64, tiles);
      for (int64_t row = 0; row < rows_; row += kMostRows)
        for (int output = 0; output < kStrip; output += kTileWidth) {
          for (int i = 0; i < share && line < end; ++i, line += 64) prefetch(strip_.blocks.data(), past_gap(line));
          with_rows<kMostRows>(rows_ - row, [&](auto rows) {
            add_tile<rows>(x_ + row * columns_ + start * Block::kColumns, wide[0] + output,
                           chunk.size() * Block::kColumns, sums_ + row * kSumsStride + output);
          });
        }
    }
  }

  template <int Rows>
  LOCKSTEP_INLINE void add_tile(const float* x, const float* weights, int64_t depth, float* out) const {
    const float* columns[] = {weights, weights + kLanes, weights + 2 * kLanes};
    Floats sums[Rows][3];
    load_tile(sums, out, kSumsStride);
    accumulate(sums, x, columns_, columns, kStrip, depth);
    store_tile(sums, out, kSumsStride);
  }

  const PackedStrip strip_;
  const Words highs_;
  const float* x_;
  int64_t rows_, columns_;
  float* sums_;
};

}  // namespace lockstep
