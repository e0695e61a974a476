// The products of a few rows with one strip of a matrix, 48 outputs, for each number format.
#pragma once

#include <algorithm>

#include "functions.h"
#include "tile.h"

namespace lockstep {

constexpr int kStripVectors = kStrip / kLanes, kPanelVectors = kPanel / kLanes;
constexpr int kSumsStride = 64;  // Of the rows that a product writes: a whole number of vector pairs, for gating.

// A single row is bound by memory. It reads fastest as one unbroken stream, prefetched this far ahead.
constexpr int64_t kStreamAhead = 6144;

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
                 {columns[0], kStreamAhead, kStrip * sizeof(Number)});
      store_tile(sums, out + first * kLanes, kSumsStride);
    }
  }
};

// 32 activations rounded to int8.
struct Group {
  uint32_t words[kGroup / 4];
  float scale;
  int32_t correction;  // Cancels the offset of the weights' codes.
};

// Finding all the scales first keeps the two chains of lane reductions short enough to overlap.
template <int Bits>
void round_row(const float* x, int64_t size, Group* groups) {
  const auto vector_at = [&](int64_t i) { return i < size ? load_some(x + i, size - i) : Floats{}; };
  for (int64_t start = 0; start < size; start += kGroup) {
    Floats largest{};
    LOCKSTEP_UNROLL
    for (int i = 0; i < kGroup; i += kLanes) largest = max(largest, abs(vector_at(start + i)));
    groups[start / kGroup].scale = max_lane(largest) / 127;
  }
  for (int64_t start = 0; start < size; start += kGroup) {
    Group& group = groups[start / kGroup];
    const float divisor = std::max(group.scale, 1e-30f);
    Floats total{};
    LOCKSTEP_UNROLL
    for (int i = 0; i < kGroup; i += kLanes) {
      const Floats rounded = vector_at(start + i) / divisor + kRounder;
      store_bytes(group.words + i / 4, Ints(rounded));
      total += rounded - kRounder;
    }
    const float sum = sum_lanes(total);
    if (std::isnan(sum)) group.scale = sum;  // Integers cannot carry a NaN, so the scale does.
    group.correction = kKeepsOffset<Bits> && !std::isnan(sum) ? int32_t(sum) * -(1 << (Bits - 1)) : 0;
  }
}

// Sums within a group are exact integers; groups are added in float32 from first to last.
template <int Bits>
struct QuantizedProduct {
  static constexpr int kMostRows = kRegisters == 32 ? 4 : 3;
  const Matrix& matrix;
  const Group* x;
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
  LOCKSTEP_INLINE void add_group(Floats (&sums)[Rows][Vectors], const Group* rows, const uint32_t* const* codes,
                                 const Half* const* scales, int64_t group, int64_t ahead) const {
    Ints dots[Rows][Vectors];
    LOCKSTEP_UNROLL
    for (int row = 0; row < Rows; ++row) {
      LOCKSTEP_UNROLL
      for (int vector = 0; vector < Vectors; ++vector) dots[row][vector] = rows[row * groups].correction + Ints{};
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
          dots[row][vector] = dot_bytes<Bits>(dots[row][vector], weights[vector], rows[row * groups].words[word]);
      }
    }
    LOCKSTEP_UNROLL
    for (int vector = 0; vector < Vectors; ++vector) {
      const Floats scale = load(scales[vector] + group * kPanel);
      if (Prefetches) prefetch(scales[vector] + group * kPanel, kStrip * groups * sizeof(Half));
      LOCKSTEP_UNROLL
      for (int row = 0; row < Rows; ++row)
        sums[row][vector] = fma(to_floats(dots[row][vector]), scale * rows[row * groups].scale, sums[row][vector]);
    }
  }
};

}  // namespace lockstep
