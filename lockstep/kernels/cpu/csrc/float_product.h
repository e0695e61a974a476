// The product of rows with one strip of floating-point weights, plain or packed, in float32.
#pragma once

#include "chunks.h"
#include "errands.h"
#include "readers.h"

namespace lockstep {

// An output sums its columns from first to last and then, if its strip is packed, its outliers. Their places hold 0,
// so an infinite input there gives NaN in place of infinity.
template <class Number>
struct FloatProduct {
  static constexpr int kChunk = 96;   // So many columns are widened at once, and stay in the first cache.
  static constexpr int kFewRows = 4;  // For more, it is quicker to widen the weights once and keep them.
  static constexpr int kTileRows = kRegisters / 4;
  static constexpr int kStripsPerThread = 1;  // With fewer, threads share strips, which breaks up their streams.
  using Input = float;
  using Rows = Chunks<Input, kChunk>;

  const Matrix& matrix;
  const Rows x;
  Errands* errands;  // It may be null.

  static int64_t inputs_in(int64_t columns) { return columns; }

  // Makes a row of `x` from `values`. `room` has space for a padded row, and may be where they are.
  static void take_row(const float* values, const Matrix&, float* /*room*/, const Rows& x, int64_t row) {
    x.fill(row, [&](int64_t start) { return values + start; });
  }

  // The rows from `first` on, which is the start of a strip.
  static Matrix part_of(Matrix stack, int64_t first, int64_t rows) {
    stack.data = dense_planes<Number>(stack).panel(first / kStrip);
    if (stack.codebooks) stack.codebooks += first / kStrip;
    stack.rows = rows;
    return stack;
  }

  static int64_t plane_bytes(const Matrix& matrix) { return dense_planes<Number>(matrix).plane_bytes(); }
  static bool can_split_strips(const Matrix& matrix, int64_t rows) {
    return rows <= kFewRows && matrix.columns % kOctet == 0;
  }

  // Sums the `count` outputs from `first` on: a strip or, if strips can be split, a panel.
  void multiply(int64_t first, int count, float* sums) const {
    if (count == kStrip) multiply<kStrip>(first / kStrip, 0, sums);
    else multiply<kPanel>(first / kStrip, first % kStrip, sums);
  }

 private:
  static constexpr int kTileVectors = 3, kTileWidth = kTileVectors * kLanes, kChunkOctets = kChunk / kOctet;

  template <int Outputs>
  void multiply(int64_t strip, int first, float* sums) const {
    if constexpr (std::is_same_v<Number, BFloat>) {
      if (is_packed(matrix, strip)) return multiply_packed<Outputs>(PackedStrip(matrix, strip), first, sums);
    }
    sum_columns(PlainReader<Number, Outputs>(matrix, strip, first), sums);
  }

  template <int Outputs>
  void multiply_packed(const PackedStrip& strip, int first, float* sums) const {
    prefetch(&strip.codebook, 2 * sizeof(Codebook));
    prefetch_range(strip.outliers.data(), strip.outliers.size_bytes());
    sum_columns(PackedReader<Outputs>(strip, first), sums);
    for (const Outlier outlier : strip.outliers) {
      if (!outlier.is_inside(matrix.columns) || outlier.output < first || outlier.output >= first + Outputs) continue;
      for (int64_t row = 0; row < x.rows; ++row)
        sums[row * kSumsStride + outlier.output - first] += *x.at(row, outlier.column) * widen(outlier.value);
    }
  }

  template <class Reader>
  void sum_columns(const Reader& reader, float* sums) const {
    if constexpr (Reader::kVectors == kStripVectors) {
      if (!can_split_strips(matrix, x.rows)) return widen_in_cache(reader, sums);
    }
    with_rows<kFewRows>(x.rows, [&](auto count) { widen_in_registers<count>(reader, sums); });
  }

  template <int Count, class Reader>
  void widen_in_registers(const Reader reader, float* out) const {
    Floats sums[Count][Reader::kVectors] = {};
    for (int64_t octet = 0, octets = matrix.columns / kOctet; octet < octets; ++octet) {
      reader.prefetch_octet(octet + divide_up(kStreamAhead, Reader::kOctetBytes));
      const float* factors = x.at(0, octet * kOctet);
      reader.widen_octet(octet, [&](int column, int vector, Floats weights) LOCKSTEP_ALWAYS {
        LOCKSTEP_UNROLL
        for (int row = 0; row < Count; ++row)
          sums[row][vector] = fma(splat(factors[row * kChunk + column]), weights, sums[row][vector]);
      });
    }
    store_tile(sums, out, kSumsStride);
  }

  template <class Reader>
  void widen_in_cache(const Reader reader, float* sums) const {
    constexpr int kTiles = kStrip / kTileWidth;
    alignas(64) float wide[kTiles][kChunk][kTileWidth];
    // Each tile prefetches this much of the next chunk.
    const int64_t share = divide_up(kChunkOctets, divide_up(x.rows, kTileRows) * kTiles);
    for (int64_t start = 0; start < x.width; start += kChunk) {
      const int depth = x.length_from(start), octets = divide_up(depth, kOctet);
      for (int octet = 0; octet < octets; ++octet) {
        if (errands) errands->run();
        reader.widen_octet(start / kOctet + octet, [&](int column, int vector, Floats weights) LOCKSTEP_ALWAYS {
          store(wide[vector / kTileVectors][octet * kOctet + column] + vector % kTileVectors * kLanes, weights);
        });
      }
      int fetched = 0;
      for (int64_t row = 0; row < x.rows; row += kTileRows)
        for (int tile = 0; tile < kTiles; ++tile) {
          for (int i = 0; i < share && fetched < kChunkOctets; ++i)
            reader.prefetch_octet(start / kOctet + octets + fetched++);
          float* out = sums + row * kSumsStride + tile * kTileWidth;
          with_rows<kTileRows>(x.rows - row, [&](auto count) {
            add_tile<count>(x.at(row, start), wide[tile][0], depth, start > 0, out);
          });
        }
    }
  }

  // Meanwhile it fetches the inputs of the rows that follow.
  template <int Count>
  LOCKSTEP_INLINE static void add_tile(const float* x, const float* weights, int depth, bool continues, float* out) {
    Floats sums[Count][kTileVectors] = {};
    if (continues) load_tile(sums, out, kSumsStride);
    for (int64_t k = 0; k < depth; ++k) {  // Unrolled, this loop would make GCC spill the sums.
      prefetch(x, (kChunk + k) * Count * sizeof(float));
      add_products(sums, x + k, kChunk,
                   [&](int vector) LOCKSTEP_ALWAYS { return load(weights + k * kTileWidth + vector * kLanes); });
    }
    store_tile(sums, out, kSumsStride);
  }
};

}  // namespace lockstep
