// The product of rounded rows with one strip of quantised weights.
//
// Sums within a group are exact integers, and groups are added in float32 from first to last. So the bits depend
// neither on the shape of a tile nor on whether the weights were decoded beforehand.
#pragma once

#include <algorithm>

#include "chunks.h"
#include "decoders.h"
#include "errands.h"
#include "rotation.h"

namespace lockstep {

constexpr int kQuantizedRows = 4;  // So many rows are in a whole tile.

// One panel at a time keeps the streams whole, but a panel of one vector gives several rows too little to share.
constexpr int panels_in_tile(int rows) { return rows > 1 && kPanelVectors == 1 ? kStripPanels : 1; }

// A chunk has so many groups. Decoded, a strip's chunk stays in the first cache.
template <class Group>
constexpr int kChunkGroups = 512 / Group::kSize;

// The shape of a tile on decoded weights. With flips, a word of a row takes two loads, while the instruction that flips
// the weights loads them for nothing. So one row then goes over the whole strip.
template <class Group>
constexpr int kDecodedRows = Group::kFlips ? 1 : kQuantizedRows;
template <class Group>
constexpr int kDecodedPanels = Group::kFlips ? kStripPanels : panels_in_tile(kQuantizedRows);

// Adds one group to the sums of `Rows` rows.
template <class Group, class Decoder, int Rows, int Vectors, class Before>
LOCKSTEP_INLINE void add_group(Floats (&sums)[Rows][Vectors], const Group* inputs, const Decoder* panels, int64_t group,
                               Before before) {
  constexpr int kStride = kChunkGroups<Group>;
  Ints totals[Rows][Vectors];
  LOCKSTEP_UNROLL
  for (int part = 0; part < Group::kParts; ++part) {
    Ints dots[Rows][Vectors];
    LOCKSTEP_UNROLL
    for (int i = 0; i < Rows * Vectors; ++i)
      dots[i / Vectors][i % Vectors] = inputs[i / Vectors * kStride].begin_part(part);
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
        dots[row][vector] = inputs[row * kStride].add_word(dots[row][vector], levels[vector], word);
        // Short sums of several rows are bound by arithmetic, and do better in the compiler's own order.
        if (Rows == 1 || !Group::kShortSums) dots[row][vector] = in_order(dots[row][vector]);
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
      const Group& input = inputs[row * kStride];
      Floats& sum = sums[row][vector];
      sum = fma(to_floats(totals[row][vector]), scale * input.scale, sum);
      if constexpr (Group::kFloors) sum = fma(-panel.floor(group, vector % kPanelVectors), splat(input.total[0]), sum);
    }
  }
}

// Adds `count` decoded groups to a whole tile of sums, and meanwhile fetches the inputs of the rows that follow.
// Formats with the same kind of group share this function.
template <class Group>
[[gnu::noinline]] void add_decoded(const Group* x, int count, const Decoded<Group> (*decoded)[kChunkGroups<Group>],
                                   bool continues, float* out) {
  constexpr int kPanels = kDecodedPanels<Group>, kBytes = kDecodedRows<Group> * sizeof(Group);
  const Group* ahead = x + kQuantizedRows * kChunkGroups<Group>;
  DecodedPanel<Group> panels[kPanels];
  for (int i = 0; i < kPanels; ++i) panels[i] = {decoded[i]};
  Floats sums[kDecodedRows<Group>][kPanels * kPanelVectors] = {};
  if (continues) load_tile(sums, out, kSumsStride);
  for (int64_t group = 0; group < count; ++group)
    add_group(sums, x + group, panels, group, [&](int64_t, int word) LOCKSTEP_ALWAYS {
      if (word * 64 < kBytes) prefetch(ahead, group * kBytes + word * 64);
    });
  store_tile(sums, out, kSumsStride);
}

template <Format F>
struct QuantizedProduct {
  using Input = GroupOf<F>;
  static constexpr Scheme kScheme = scheme_of(F);
  static constexpr int kChunk = kChunkGroups<Input>, kTileRows = kQuantizedRows;
  static constexpr int kStripsPerThread = 8;  // With fewer, single panels spread the work more evenly.
  using Rows = Chunks<Input, kChunk>;

  const Matrix& matrix;
  const Rows x;
  Errands* errands;  // It may be null.

  static int64_t inputs_in(int64_t columns) { return kScheme.groups(columns); }

  // Makes a row of `x` from `values`. `room` has space for a padded row, and may be where they are.
  static void take_row(const float* values, const Matrix& matrix, float* room, const Rows& x, int64_t row) {
    round_row<Input>(as_stored(values, matrix.columns, kScheme, room), offset_of(kScheme), x.part(row, 1));
  }

  // The rows from `first` on, which is the start of a panel.
  static Matrix part_of(const Matrix& stack, int64_t first, int64_t rows) {
    return PanelDecoder<F>(stack, first / kPanel).as_start_of(stack, rows);
  }

  static int64_t plane_bytes(const Matrix& matrix) { return quantized_planes(matrix, kScheme).plane_bytes(); }
  static bool can_split_strips(const Matrix&, int rows) { return rows < kRowsToDecode && panels_in_tile(rows) == 1; }

  // Sums the `count` outputs from `first` on: a strip or, if strips can be split, a panel.
  void multiply(int64_t first, int count, float* sums) const {
    const int64_t panel = first / kPanel, panels = divide_up(std::min<int64_t>(count, matrix.rows - first), kPanel);
    const int64_t decoded_rows = x.rows < kRowsToDecode ? 0 : x.rows - x.rows % kDecodedRows<Input>;
    if (decoded_rows) decode_in_cache(panel, panels, decoded_rows, sums);
    // The first tile streams the panels in, and the later ones fetch those that follow.
    for (int64_t row = decoded_rows; row < x.rows; row += kTileRows) {
      const int64_t ahead = row ? panels * quantized_planes(matrix, kScheme).panel_bytes() : kStreamAhead;
      with_rows<kTileRows>(x.rows - row, [&](auto rows) {
        for (int i = 0; i < panels; i += panels_in_tile(rows))
          decode_in_registers<rows>(panel + i, x.part(row, rows), ahead, sums + row * kSumsStride + i * kPanel);
      });
    }
  }

 private:
  static constexpr int kRowsToDecode = 20;

  // Past the end the last panel repeats, and its sums are dropped.
  PanelDecoder<F> decoder(int64_t panel) const { return {matrix, std::min(panel, (matrix.rows - 1) / kPanel)}; }

  template <int Count>
  void decode_in_registers(int64_t first_panel, const Rows inputs, int64_t ahead, float* out) const {
    constexpr int kPanels = panels_in_tile(Count);
    PanelDecoder<F> panels[kPanels];
    LOCKSTEP_UNROLL
    for (int i = 0; i < kPanels; ++i) panels[i] = decoder(first_panel + i);
    Floats sums[Count][kPanels * kPanelVectors] = {};
    const Input* input = inputs.data;  // Stepping this is quicker than `at`, whose sum would end up in every address.
    for (int64_t group = 0; group < inputs.width; input += ++group % kChunk ? 1 : inputs.stride + 1 - kChunk) {
      if (Count == kTileRows && errands) errands->run();
      add_group(sums, input, panels, group, [&](int64_t, int word) LOCKSTEP_ALWAYS {
        LOCKSTEP_UNROLL
        for (const PanelDecoder<F>& panel : panels) panel.prefetch_word(group, word, ahead);
      });
    }
    store_tile(sums, out, kSumsStride);
  }

  void decode_in_cache(int64_t first_panel, int panels, int64_t rows, float* sums) const {
    constexpr int kRows = kDecodedRows<Input>, kPanels = kDecodedPanels<Input>, kGroups = kStripPanels * kChunk;
    Decoded<Input> decoded[kStripPanels][kChunk];
    PanelDecoder<F> decoders[2 * kStripPanels];  // The next strip's are only for prefetching.
    for (int i = 0; i < 2 * kStripPanels; ++i) decoders[i] = decoder(first_panel + i);
    // Each tile prefetches so many of the next chunk's groups.
    const int64_t share = divide_up(kGroups, rows / kRows * kStripPanels / kPanels);
    for (int64_t start = 0; start < x.width; start += kChunk) {
      const int count = x.length_from(start);
      for (int i = 0; i < kStripPanels; ++i)
        for (int group = 0; group < count; ++group) decode_group(decoders[i], start + group, decoded[i][group]);
      const bool is_last = start + count == x.width;
      const PanelDecoder<F>* next = decoders + is_last * kStripPanels;
      int fetched = 0;
      for (int64_t row = 0; row < rows; row += kRows)
        for (int i = 0; i < panels; i += kPanels) {
          for (int j = 0; j < share && fetched < kGroups; ++j, ++fetched)
            next[fetched / kChunk].prefetch_group((is_last ? 0 : start + count) + fetched % kChunk);
          add_decoded(x.at(row, start), count, decoded + i, start > 0, sums + row * kSumsStride + i * kPanel);
        }
    }
  }
};

}  // namespace lockstep
