// The products of a few rows with one strip of a matrix, 48 outputs, for each number format.
#pragma once

#include <algorithm>

#include "groups.h"
#include "tile.h"

namespace lockstep {

constexpr int kStripVectors = kStrip / kLanes, kPanelVectors = kPanel / kLanes;
constexpr int kSumsStride = 64;  // Of the rows that a product writes: a whole number of vector pairs, for gating.

// A single row is bound by memory. It reads fastest as one unbroken stream, prefetched this far ahead.
// The distances were the best on a Zen 5, with AVX-512, and on a Zen 3, with AVX2.
constexpr int64_t kStreamAhead = kLanes == 16 ? 6144 : 1536;

template <class Number>
struct DenseProduct {
  static constexpr int kMostRows = kRegisters / 4;
  const Matrix& matrix;
  const float* x;

  int64_t strip_bytes() const { return matrix.columns * kStrip * sizeof(Number); }

  template <int Rows>
  void tile(int64_t strip, int64_t first_row, float* out) const {
    constexpr int kVectors = Rows == 1 ? kStripVectors : 3;
    for (int first = 0; first < kStripVectors; first += kVectors) {
      const Number* columns[kVectors];
      for (int vector = 0; vector < kVectors; ++vector)
        columns[vector] =
            static_cast<const Number*>(matrix.data) + strip * matrix.columns * kStrip + (first + vector) * kLanes;
      Floats sums[Rows][kVectors] = {};
      accumulate(sums, x + first_row * matrix.columns, matrix.columns, columns, kStrip, matrix.columns,
                 Ahead{columns[0], kStreamAhead, kStrip * sizeof(Number)});
      store_tile(sums, out + first * kLanes, kSumsStride);
    }
  }
};

// Sums within a group are exact integers; groups are added in float32 from first to last.
template <int Bits>
struct QuantizedProduct {
  static constexpr int kMostRows = kRegisters == 32 ? 4 : 3;
  const Matrix& matrix;
  const Group<Bits>* x;
  int64_t groups;

  int64_t strip_bytes() const { return groups * Bits * kStrip * sizeof(uint32_t); }  // A group has `Bits` words.

  template <int Rows>
  void tile(int64_t strip, int64_t first_row, float* out) const {
    // Among many rows, two tiles are enough to fetch the next strip, and the rest are quicker without.
    if constexpr (Rows == kMostRows) {
      if (first_row >= 2 * kMostRows) return sweep<Rows, false>(strip, first_row, out);
    }
    sweep<Rows, true>(strip, first_row, out);
  }

  template <int Rows, bool Prefetches>
  void sweep(int64_t strip, int64_t first_row, float* out) const {
    constexpr int kVectors = Rows == 1 ? kPanelVectors : 3;
    for (int first = 0; first < kStripVectors; first += kVectors) {
      const uint32_t* codes[kVectors];
      const Half* scales[kVectors];
      for (int vector = 0; vector < kVectors; ++vector) {
        // Past the matrix's end the last panel repeats, and its sums are dropped.
        const int64_t output = strip * kStrip + (first + vector) * kLanes;
        const int64_t panel = std::min(output, matrix.rows - 1) / kPanel;
        codes[vector] = static_cast<const uint32_t*>(matrix.data) + panel * groups * Bits * kPanel + output % kPanel;
        scales[vector] = static_cast<const Half*>(matrix.scales) + panel * groups * kPanel + output % kPanel;
      }
      Floats sums[Rows][kVectors] = {};
      const int64_t ahead = Rows == 1 ? kStreamAhead : strip_bytes();
      for (int64_t group = 0; group < groups; ++group)
        add_group<Prefetches>(sums, x + first_row * groups + group, codes, scales, group, ahead);
      store_tile(sums, out + first * kLanes, kSumsStride);
    }
  }

  template <bool Prefetches, int Rows, int Vectors>
  LOCKSTEP_INLINE void add_group(Floats (&sums)[Rows][Vectors], const Group<Bits>* rows,
                                 const uint32_t* const* codes, const Half* const* scales, int64_t group,
                                 int64_t ahead) const {
    Ints dots[Rows][Vectors];
    LOCKSTEP_UNROLL
    for (int row = 0; row < Rows; ++row) {
      LOCKSTEP_UNROLL
      for (int vector = 0; vector < Vectors; ++vector) dots[row][vector] = rows[row * groups].begin_dots();
    }
    LOCKSTEP_UNROLL
    for (int word = 0; word < kGroup / 4; ++word) {
      Words weights[Vectors];
      LOCKSTEP_UNROLL
      for (int vector = 0; vector < Vectors; ++vector) {
        const uint32_t* source = codes[vector] + (group * Bits + word % Bits) * kPanel;
        if (Prefetches && word < Bits && vector % kPanelVectors == 0) prefetch(source, ahead);
        weights[vector] = read<Words>(source);
        if (Bits == 4) weights[vector] = weights[vector] >> (word / 4 * 4) & 0x0F0F0F0F;
      }
      LOCKSTEP_UNROLL
      for (int row = 0; row < Rows; ++row) {
        LOCKSTEP_UNROLL
        for (int vector = 0; vector < Vectors; ++vector)
          dots[row][vector] = rows[row * groups].add_word(dots[row][vector], weights[vector], word);
      }
    }
    LOCKSTEP_UNROLL
    for (int vector = 0; vector < Vectors; ++vector) {
      const Floats scale = load(scales[vector] + group * kPanel);
      if (Prefetches) prefetch(scales[vector] + group * kPanel, kStrip * groups * sizeof(Half));
      LOCKSTEP_UNROLL
      for (int row = 0; row < Rows; ++row) {
        const Group<Bits>& x = rows[row * groups];
        sums[row][vector] = fma(to_floats(x.end_dots(dots[row][vector])), scale * x.scale, sums[row][vector]);
      }
    }
  }
};

}  // namespace lockstep
