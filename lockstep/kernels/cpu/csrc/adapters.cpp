#include "adapters.h"

#include <algorithm>
#include <vector>

#include "functions.h"
#include "scratch.h"
#include "team.h"
#include "tile.h"

namespace lockstep {
namespace {

constexpr int kVectors = kPanel / kLanes;
constexpr int kBytesAhead = 2048;
constexpr int64_t kMostWeightsToOutlast = 4 << 20;  // A larger matrix would push the next A out of the caches again.

template <class Body>
LOCKSTEP_INLINE void with_number(const Term& term, const Body& body) {
  if (Format(term.format) == Format::kFloat) body(float{});
  else if (Format(term.format) == Format::kBFloat) body(BFloat{});
  else body(Half{});
}

// Multiplies rows by one panel, `[depth, 16]`. With a step of 2, even and odd lanes take their factors in turn.
template <int Rows, int Step, bool Streams = false, class Number>
LOCKSTEP_INLINE void multiply(const float* x, int64_t stride, const Number* panel, int64_t depth, float* out,
                              int64_t out_stride) {
  Floats sums[Rows][kVectors] = {};
  for (int64_t k = 0; k < depth; ++k, panel += kPanel, x += Step) {
    if constexpr (Streams) prefetch(panel, kBytesAhead);
    Floats weights[kVectors];
    LOCKSTEP_UNROLL
    for (int vector = 0; vector < kVectors; ++vector) weights[vector] = load(panel + vector * kLanes);
    LOCKSTEP_UNROLL
    for (int row = 0; row < Rows; ++row) {
      const float* own = x + row * stride;
      const Floats factor = Step == 1 ? splat(*own) : Floats(read<uint64_t>(own) + Pairs{});
      LOCKSTEP_UNROLL
      for (int vector = 0; vector < kVectors; ++vector)
        sums[row][vector] = fma(factor, weights[vector], sums[row][vector]);
    }
  }
  store_tile(sums, out, out_stride);
}

}  // namespace

Updates::Updates(const Adapters& adapters, int64_t rows, const Matrix& matrix) : outputs_(matrix.rows) {
  if (!adapters.slots) return;
  thread_local std::vector<std::pair<int64_t, int64_t>> by_slot;
  thread_local std::vector<Tile> tiles;
  thread_local Scratch<float> hidden;
  thread_local std::vector<Range> next_reads;
  by_slot.clear(), tiles.clear(), next_reads.clear();
  for (int64_t row = 0; row < rows; ++row)
    if (adapters.slots[row] >= 0) by_slot.emplace_back(adapters.slots[row], row);
  std::sort(by_slot.begin(), by_slot.end());
  int64_t size = 0;
  for (size_t begin = 0, end = 0; begin < by_slot.size(); begin = end) {
    while (end < by_slot.size() && by_slot[end].first == by_slot[begin].first) ++end;
    for (const Term& term : adapters.terms_of(by_slot[begin].first))
      for (size_t next = begin; term.rank && next < end;) {
        Tile& tile = tiles.emplace_back(Tile{term, adapters.weights + term.offset, {}, 0, next == begin, nullptr});
        while (tile.count < kTileRows && next < end) tile.rows[tile.count++] = by_slot[next++].second;
        size += tile.count * term.hidden();
      }
    if (!adapters.has_next || matrix.rows * matrix.columns > kMostWeightsToOutlast) continue;
    // These terms have not been checked, so the arithmetic on them is unsigned.
    for (const Term& next : std::span(adapters.terms_of(by_slot[begin].first).data() + adapters.count, adapters.count))
      if (const uint64_t hidden = uint64_t(next.rank) * next.step)
        next_reads.push_back({uintptr_t(adapters.weights) + next.offset, hidden * next.inputs * next.number_bytes()});
  }
  float* room = hidden.reserve(size);
  for (Tile& tile : tiles) tile.hidden = std::exchange(room, room + tile.count * tile.term.hidden());
  tiles_ = tiles, next_reads_ = next_reads;
}

void Updates::shrink(const float* x, const Norm& norm) const {
  parallel_for(tiles_.size(), [&](int64_t item) {
    thread_local Scratch<float> room;
    const Tile& tile = tiles_[item];
    prefetch_range(tile.data, kBytesAhead);
    const int64_t width = tile.term.hidden(), columns = tile.term.inputs;
    float* inputs = room.reserve(kTileRows * columns);
    for (int row = 0; row < tile.count; ++row) {
      const float* values = x + tile.rows[row] * columns;
      if (norm.weight) normalize_row(values, columns, norm, inputs + row * columns);
      else std::copy_n(values, columns, inputs + row * columns);
    }
    const float* scales = reinterpret_cast<const float*>(tile.data);
    with_number(tile.term, [&]<class Number>(Number) {
      with_rows<kTileRows>(tile.count, [&](auto count) {
        for (int64_t first = 0; first < width; first += kPanel) {
          const Number* panel = reinterpret_cast<const Number*>(scales + width) + first * columns;
          multiply<count, 1, true>(inputs, columns, panel, columns, tile.hidden + first, width);
        }
      });
    });
    for (int row = 0; row < tile.count; ++row)
      for (int64_t i = 0; i < width; ++i) tile.hidden[row * width + i] *= scales[i];
  });
}

void Updates::look_up(const int64_t* ids) const {
  for (const Tile& tile : tiles_)
    with_number(tile.term, [&]<class Number>(Number) {
      const int64_t width = tile.term.hidden(), columns = tile.term.inputs;
      const float* scales = reinterpret_cast<const float*>(tile.data);
      const Number* a = reinterpret_cast<const Number*>(scales + width);
      for (int row = 0; row < tile.count; ++row)
        for (int64_t i = 0; i < width; i += kLanes) {
          const Number* values = a + (i / kPanel * columns + ids[tile.rows[row]]) * kPanel + i % kPanel;
          store(tile.hidden + row * width + i, load(values) * load(scales + i));
        }
    });
}

// Calls `body(tile, first, end, b)` for each tile that adds to the piece, with those panels and their part of B.
template <class Body>
LOCKSTEP_INLINE void Updates::for_each_overlap(const Piece& piece, const Body& body) const {
  for (const Tile& tile : tiles_) {
    const Term& term = tile.term;
    const int64_t first = std::max(term.first_panel, piece.first_output / kPanel);
    const int64_t end = std::min(term.first_panel + term.panels, (piece.first_output + piece.outputs) / kPanel);
    if (first >= end || tile.rows[tile.count - 1] < piece.first_row || tile.rows[0] >= piece.first_row + piece.rows)
      continue;
    body(tile, first, end, tile.data + term.bytes_before(first - term.first_panel));
  }
}

void Updates::list_reads(const Piece& piece, Errands& errands) const {
  for (const auto [start, bytes] : piece.first_row ? std::span<const Range>() : next_reads_) {
    const uint64_t per_output = bytes / outputs_ + 1;
    errands.add(start + piece.first_output * per_output, piece.outputs * per_output);
  }
  for_each_overlap(piece, [&](const Tile& tile, int64_t first, int64_t end, const char* b) {
    if (tile.is_first) errands.add(uintptr_t(b), (end - first) * tile.term.rank * kPanel * tile.term.number_bytes());
  });
}

void Updates::add(const Piece& piece, float* sums, int64_t stride) const {
  for_each_overlap(piece, [&](const Tile& tile, int64_t first, int64_t end, const char* b) {
    const int64_t rank = tile.term.rank, width = tile.term.hidden();
    with_number(tile.term, [&]<class Number>(Number) {
      with_rows<kTileRows>(tile.count, [&](auto count) {
        const Number* weights = reinterpret_cast<const Number*>(b);
        for (int64_t panel = first; panel < end; ++panel, weights += rank * kPanel) {
          alignas(64) float update[count][kPanel];
          if (tile.term.step == 1) multiply<count, 1>(tile.hidden, width, weights, rank, update[0], kPanel);
          else multiply<count, 2>(tile.hidden, width, weights, rank, update[0], kPanel);
          for (int i = 0; i < count; ++i) {
            const int64_t row = tile.rows[i] - piece.first_row;
            if (row < 0 || row >= piece.rows) continue;
            float* target = sums + row * stride + panel * kPanel - piece.first_output;
            for (int j = 0; j < kPanel; j += kLanes) store(target + j, load(target + j) + load(update[i] + j));
          }
        }
      });
    });
  });
}

void adapt_embeddings(const Adapters& adapters, const Matrix& matrix, std::span<const int64_t> ids, float scale,
                      float* out) {
  const int64_t rows = ids.size(), width = divide_up(matrix.columns, kPanel) * kPanel;
  const Updates updates(adapters, rows, matrix);
  if (!updates) return;
  std::vector<float> sums(rows * width);
  updates.look_up(ids.data());
  updates.add({0, width, 0, rows}, sums.data(), width);
  for (int64_t row = 0; row < rows; ++row)
    for (int64_t column = 0; adapters.slots[row] >= 0 && column < matrix.columns; ++column)
      out[row * matrix.columns + column] += sums[row * width + column] * scale;
}

}  // namespace lockstep
