// The two products of attention: queries times keys, and softmax weights times values.
//
// Each sum has one accumulator and takes its terms from first to last, so the way through a product changes no bit.
// A few tiles read the pages directly. For many, a panel is widened once, and stays in the L1 cache while they pass.
#pragma once

#include "../tile.h"
#include "integers.h"
#include "plan.h"

namespace lockstep {

// These can be tuned.
constexpr int kPanelBytes = 16 << 10;
constexpr int kTilesWorthWidening = 3;

constexpr int kPageVectors = kPage / kLanes;
constexpr int kTileVectors = std::max(kRegisters / 8, kPageVectors);

// A tile of few rows is wider, so that it too has enough sums to add to while others are in flight.
// Without VNNI, integers need one register more than floats do, for each product on its way to its sum.
template <class Vector>
constexpr int vectors_for(int rows) {
  if (rows == 1) return std::min(8, 64 / kLanes);
  return rows <= (std::is_same_v<Vector, Floats> ? 3 : 2) ? 4 : kTileVectors;
}

// The rows that a product multiplies, and the rows of its sums. Both start with those of a block's first tile.
// With an int8 cache, they hold 32-bit integers in the place of floats.
struct Operands {
  const float* x;
  int64_t x_stride;
  float* out;
  int64_t out_stride;

  Operands from(int64_t row, int64_t column) const {
    return {x + row * x_stride, x_stride, out + row * out_stride + column, out_stride};
  }
};

// Sums `terms` for one tile and one strip of columns. If it `resumes`, earlier terms are in the output already.
//
// A source is a matrix whose `walk<Vectors>(column, terms, visit)` calls `visit(term, vector_at)` for each term.
template <int Rows, int Vectors, class Source>
[[gnu::noinline]] void multiply_tile(const Operands& given, const Source source, int64_t column, Range terms,
                                     bool resumes) {
  using Vector = typename Source::Vector;
  const Operands operands = given;  // The compiler knows that no store changes a copy.
  Vector sums[Rows][Vectors];
  LOCKSTEP_UNROLL
  for (int row = 0; row < Rows; ++row) {
    LOCKSTEP_UNROLL
    for (int i = 0; i < Vectors; ++i)
      sums[row][i] = resumes ? read<Vector>(operands.out + row * operands.out_stride + i * kLanes) : Vector{};
  }
  source.template walk<Vectors>(column, terms, [&](int64_t term, auto vector_at) LOCKSTEP_ALWAYS {
    add_products(sums, operands.x + term, operands.x_stride, vector_at);
  });
  LOCKSTEP_UNROLL
  for (int row = 0; row < Rows; ++row) {
    LOCKSTEP_UNROLL
    for (int i = 0; i < Vectors; ++i) write(operands.out + row * operands.out_stride + i * kLanes, sums[row][i]);
  }
}

// The widened terms of one strip, from term `first` on.
template <class V>
struct Panel {
  using Vector = V;
  const Vector* vectors;
  int64_t first;

  template <int Vectors, class Visit>
  LOCKSTEP_INLINE void walk(int64_t, Range terms, const Visit& visit) const {
    const Vector* row = vectors + (terms.begin - first) * Vectors;
    for (int64_t term = terms.begin; term < terms.end; ++term, row += Vectors)
      visit(term, [row](int i) LOCKSTEP_ALWAYS { return row[i]; });
  }
};

// Covers `columns`, a multiple of 16, with strips of `Vectors`, and what is left with narrower ones.
template <int Vectors, class Body>
LOCKSTEP_INLINE void for_each_strip(Range columns, const Body& body) {
  int64_t column = columns.begin;
  for (; column + Vectors * kLanes <= columns.end; column += Vectors * kLanes)
    body.template operator()<Vectors>(column);
  if constexpr (Vectors > kPageVectors) for_each_strip<Vectors / 2>({column, columns.end}, body);
}

// The part of a product that one tile needs.
struct Extent {
  Range rows, columns, terms;
};

template <class Source>
void multiply_in_panels(const Operands& operands, const Source& source, std::span<const Extent> extents) {
  using Vector = typename Source::Vector;
  Range columns = extents[0].columns, terms = extents[0].terms;
  for (const Extent& extent : extents) columns = columns | extent.columns, terms = terms | extent.terms;
  Vector panel[kPanelBytes / sizeof(Vector)];
  for_each_strip<kTileVectors>(columns, [&]<int Vectors>(int64_t column) {
    constexpr int kTerms = kPanelBytes / sizeof(Vector) / Vectors;
    for (int64_t first = terms.begin; first < terms.end; first += kTerms) {
      const Range held = terms & Range{first, first + kTerms};
      source.template walk<Vectors>(column, held, [&](int64_t term, auto vector_at) LOCKSTEP_ALWAYS {
        LOCKSTEP_UNROLL
        for (int i = 0; i < Vectors; ++i) panel[(term - first) * Vectors + i] = vector_at(i);
      });
      for (const Extent& extent : extents) {
        const Range own = extent.terms & held;
        if (own.is_empty() || (extent.columns & Range{column, column + Vectors * kLanes}).is_empty()) continue;
        with_rows<kTileRows>(extent.rows.size(), [&](auto rows) {
          multiply_tile<rows, Vectors>(operands.from(extent.rows.begin, column), Panel<Vector>{panel, first}, column,
                                       own, own.begin > extent.terms.begin);
        });
      }
    }
  });
}

template <class Source>
void multiply(const Operands& operands, const Source& source, std::span<const Extent> extents) {
  if (extents.size() >= kTilesWorthWidening) return multiply_in_panels(operands, source, extents);
  for (const Extent& extent : extents)
    with_rows<kTileRows>(extent.rows.size(), [&]<int Rows>(std::integral_constant<int, Rows>) {
      for_each_strip<vectors_for<typename Source::Vector>(Rows)>(extent.columns, [&]<int Vectors>(int64_t column) {
        multiply_tile<Rows, Vectors>(operands.from(extent.rows.begin, column), source, column, extent.terms, false);
      });
    });
}

}  // namespace lockstep
