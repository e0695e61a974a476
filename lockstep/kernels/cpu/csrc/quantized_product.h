// The product of rounded rows with one strip of quantised weights.
//
// Sums within a group are exact integers, and groups are added in float32 from first to last. So the bits depend
// neither on the shape of a tile nor on whether the weights were decoded beforehand.
#pragma once

#include <algorithm>

#include "decoders.h"
#include "scratch.h"

namespace lockstep {

constexpr int kQuantizedRows = 4;  // So many rows are in a whole tile.

// One panel at a time keeps the streams whole, but a panel of one vector gives several rows too little to share.
constexpr int panels_in_tile(int rows) { return rows > 1 && kPanelVectors == 1 ? kStripPanels : 1; }

// Adds one group to the sums of `Rows` rows, whose groups lie `stride` apart.
template <class Group, class Decoder, int Rows, int Vectors, class Before>
LOCKSTEP_INLINE void add_group(Floats (&sums)[Rows][Vectors], const Group* inputs, int64_t stride,
                               const Decoder* panels, int64_t group, Before before) {
  Ints totals[Rows][Vectors];
  LOCKSTEP_UNROLL
  for (int part = 0; part < Group::kParts; ++part) {
    Ints dots[Rows][Vectors];
    LOCKSTEP_UNROLL
    for (int i = 0; i < Rows * Vectors; ++i)
      dots[i / Vectors][i % Vectors] = inputs[i / Vectors * stride].begin_part(part);
    LOCKSTEP_UNROLL
    for (int word = part * Group::kPartWords; word < (part + 1) * Group::kPartWords; ++word) {
      before(group, word);
      Words levels[Vectors];
      LOCKSTEP_UNROLL
      for (int vector = 0; vector < Vectors; ++vector)
        levels[vector] = panels[vector / kPanelVectors].levels(group, word, vector % kPanelVectors);
      LOCKSTEP_UNROLL
      for (int i = 0; i < Rows * Vectors; ++i) {
        const int row = i / Vectors, vector = i % Vectors;
        dots[row][vector] = inputs[row * stride].add_word(dots[row][vector], levels[vector], word);
      }
    }
    LOCKSTEP_UNROLL
    for (int i = 0; i < Rows * Vectors; ++i) {
      Ints& total = totals[i / Vectors][i % Vectors];
      total = in_register(Group::end_part(dots[i / Vectors][i % Vectors]) + (part ? total : Ints{}));
    }
  }
  LOCKSTEP_UNROLL
  for (int vector = 0; vector < Vectors; ++vector) {
    const Decoder& panel = panels[vector / kPanelVectors];
    const Floats scale = panel.scale(group, vector % kPanelVectors);
    LOCKSTEP_UNROLL
    for (int row = 0; row < Rows; ++row) {
      const Group& input = inputs[row * stride];
      Floats& sum = sums[row][vector];
      sum = fma(to_floats(totals[row][vector]), scale * input.scale, sum);
      if constexpr (Group::kFloors) sum = fma(-panel.floor(group, vector % kPanelVectors), splat(input.total[0]), sum);
    }
  }
}

// Multiplies `Rows` rows with the panels of a tile, and calls `before(group, word)` on the way.
template <int Rows, class Group, class Decoder, class Before>
LOCKSTEP_INLINE void multiply_tile(const Group* x, int64_t groups, const Decoder* panels, float* out, Before before) {
  Floats sums[Rows][panels_in_tile(Rows) * kPanelVectors] = {};
  for (int64_t group = 0; group < groups; ++group) add_group(sums, x + group, groups, panels, group, before);
  store_tile(sums, out, kSumsStride);
}

// Formats with the same kind of group share this one. It fetches `next`, a line for each group and plane.
template <class Group>
[[gnu::noinline]] void multiply_decoded(const Group* x, int64_t groups, const Decoded<Group>* decoded, float* out,
                                        const char* next, int64_t plane_bytes) {
  DecodedPanel<Group> panels[panels_in_tile(kQuantizedRows)];
  for (size_t i = 0; i < std::size(panels); ++i) panels[i] = {decoded + i * groups};
  multiply_tile<kQuantizedRows>(x, groups, panels, out, [&](int64_t group, int word) LOCKSTEP_ALWAYS {
    if (word < kPlanes) prefetch(next, word * plane_bytes + group * 64);
  });
}

template <Format F>
struct QuantizedProduct {
  using Input = GroupOf<F>;
  static constexpr Scheme kScheme = scheme_of(F);
  static int64_t inputs_in(int64_t columns) { return kScheme.groups(columns); }

  const Matrix& matrix;
  const Input* x;
  int64_t rows, groups = inputs_in(matrix.columns);
  Planes<uint32_t, kPanel> planes = quantized_planes(matrix, kScheme);

  // The rows from `first` on, which is the start of a panel.
  static Matrix part_of(const Matrix& stack, int64_t first, int64_t rows) {
    return PanelDecoder<F>(stack, first / kPanel).as_start_of(stack, rows);
  }

  int64_t plane_bytes() const { return planes.plane_bytes(); }

  void multiply(int64_t strip, float* sums) const {
    const int64_t decoded_rows = rows < kRowsToDecode ? 0 : rows / kQuantizedRows * kQuantizedRows;
    if (decoded_rows) decode_and_multiply(strip, decoded_rows, sums);
    // The first tile streams the strip in, and the later ones fetch the next strip.
    for (int64_t row = decoded_rows; row < rows; row += kQuantizedRows) {
      const int64_t ahead = row ? kStripPanels * planes.panel_bytes() : kStreamAhead;
      with_rows<kQuantizedRows>(rows - row, [&](auto count) { tile<count>(strip, row, ahead, sums); });
    }
  }

 private:
  static constexpr int kRowsToDecode = 20;

  // Past the end the last panel repeats, and its sums are dropped.
  PanelDecoder<F> decoder(int64_t panel) const { return {matrix, std::min(panel, (matrix.rows - 1) / kPanel)}; }

  template <int Rows>
  void tile(int64_t strip, int64_t row, int64_t ahead, float* sums) const {
    constexpr int kPanels = panels_in_tile(Rows);
    for (int first = 0; first < kStripPanels && strip * kStrip + first * kPanel < matrix.rows; first += kPanels) {
      PanelDecoder<F> panels[kPanels];
      LOCKSTEP_UNROLL
      for (int i = 0; i < kPanels; ++i) panels[i] = decoder(strip * kStripPanels + first + i);
      float* out = sums + row * kSumsStride + first * kPanel;
      multiply_tile<Rows>(x + row * groups, groups, panels, out, [&](int64_t group, int word) LOCKSTEP_ALWAYS {
        LOCKSTEP_UNROLL
        for (const PanelDecoder<F>& panel : panels) panel.prefetch_word(group, word, ahead);
      });
    }
  }

  void decode_and_multiply(int64_t strip, int64_t count, float* sums) const {
    thread_local Scratch<Decoded<Input>> scratch;
    Decoded<Input>* decoded = scratch.reserve(kStripPanels * groups);
    const int panels = std::min<int64_t>(kStripPanels, divide_up(matrix.rows - strip * kStrip, kPanel));
    constexpr int kPanels = panels_in_tile(kQuantizedRows);
    for (int i = 0; i < std::max(panels, kPanels); ++i) {
      const PanelDecoder<F> panel = decoder(strip * kStripPanels + i);
      for (int64_t group = 0; group < groups; ++group) decode_group(panel, group, decoded[i * groups + group]);
    }
    // Meanwhile the tiles fetch the next strip, piece by piece.
    const char* next = reinterpret_cast<const char*>(planes.panel((strip + 1) * kStripPanels));
    const int64_t last_piece = kStripPanels * planes.panel_bytes() - groups * 64;
    for (int64_t row = 0, piece = 0; row < count; row += kQuantizedRows) {
      for (int i = 0; i < panels; i += kPanels, piece = std::min(piece + groups * 64, last_piece))
        multiply_decoded(x + row * groups, groups, decoded + i * groups, sums + row * kSumsStride + i * kPanel,
                         next + piece, plane_bytes());
    }
  }
};

}  // namespace lockstep
