// Attends one block of queries to one span of keys: scores, then weights, then weighted values.
#pragma once

#include "products.h"
#include "queries.h"
#include "route.h"
#include "softmax.h"

namespace lockstep {

// What a span gives for each row of a block. Rows of values are as wide as a head in the cache.
struct Parts {
  Partial* partials;
  float* values;
};

template <class Number>
class SpanAttender {
 public:
  SpanAttender(const Attention& op, const Pages<Number>& pages, const Queries<Number>& queries)
      : op_(op), pages_(pages), queries_(queries), group_(group_of(op)) {}

  void attend(const Block& block, int64_t head, int64_t span, Parts parts) const {
    const int64_t first_row = block.rows().begin, rows = block.rows().size(), base = span * kSpan, width = pages_.width;
    std::fill_n(parts.partials, rows, Partial{});
    Extent scoring[kMostTiles], averaging[kMostTiles];
    size_t count = 0;
    for (const Tile& tile : block.tiles) {
      const Range keys = in_span(tile.keys, base) & Range{0, kSpan};
      if (keys.is_empty()) continue;
      const Range own{tile.rows.begin - first_row, tile.rows.end - first_row}, pages = keys.in_units_of(kPage);
      scoring[count] = {own, {pages.begin * kPage, pages.end * kPage}, {0, divide_up(op_.size, kPacked)}};
      averaging[count++] = {own, {0, width}, keys.in_units_of(kPacked)};
    }
    if (!count) return;

    const int64_t token = first_row / group_;
    Route<Number> route(pages_, op_.places[token].table, head, span, block.keys.in_units_of(kPage));
    const bool* mask = op_.mask ? op_.mask + token * op_.mask_width + base : nullptr;  // Then there is one token.
    thread_local Scratch<float> room;
    float *scores = room.reserve(rows * (kScoresStride + 1)), *units = scores + rows * kScoresStride;

    multiply({queries_.at(head, first_row), queries_.stride, scores, kScoresStride},
             typename Route<Number>::Keys{route}, {scoring, count});
    // Each row prefetches its part of the softmax's share, in one pass over its weights or in two.
    const int64_t pace = divide_up(route.during_softmax_of_a_page(), rows * (kIsInt8 ? 2 : 1));
    const auto meanwhile = [&]() LOCKSTEP_ALWAYS { route.ahead.advance(pace); };
    for (const Extent& extent : std::span(scoring, count))
      for (int64_t row = extent.rows.begin; row < extent.rows.end; ++row) {
        float* own = scores + row * kScoresStride;
        const float scale = op_.scale * queries_.scale(head, first_row + row);
        const Range visible = in_span(keys_seen_by(op_, (first_row + row) / group_), base);
        const auto score_at = [&](int64_t key) LOCKSTEP_ALWAYS {
          if constexpr (kIsInt8) return to_floats(read<Ints>(own + key)) * scale * route.key_scales(key);
          else return load(own + key) * scale;
        };
        parts.partials[row] = weigh(own, extent.columns, visible, mask, op_.softcap, score_at, meanwhile);
        if constexpr (kIsInt8) units[row] = round_weights(own, extent.columns, route, meanwhile);
      }
    multiply({scores, kScoresStride, parts.values, width}, typename Route<Number>::Values{route, mask},
             {averaging, count});

    for (const Extent& extent : std::span(averaging, count)) {
      if constexpr (kIsInt8) scale_sums(extent.rows, units, parts.values);
      else if (is_spoilt(extent.rows, first_row, parts)) attend_alone(extent.rows, first_row, head, span, parts);
    }
  }

 private:
  static constexpr bool kIsInt8 = Pages<Number>::kIsInt8;
  static constexpr int kPacked = Pages<Number>::kPacked;
  static constexpr int kScoresStride = kSpan + kPage;  // A power of two would put all rows in a few sets of a cache.

  static Range in_span(Range keys, int64_t base) { return {keys.begin - base, keys.end - base}; }

  // Replaces a row's weights with 16-bit levels that take in the values' scales, and returns what one level is worth.
  static float round_weights(float* weights, Range keys, const Route<Number>& route, const auto& meanwhile) {
    for (int64_t key = keys.begin; key < keys.end; key += kLanes) {
      if (key % kPage == 0) meanwhile();
      const Floats weight = load(weights + key);  // The scale of a hidden value could be anything.
      store(weights + key, weight > 0 ? weight * route.value_scales(key) : Floats{});
    }
    int16_t* levels = reinterpret_cast<int16_t*>(weights) + keys.begin;
    return round_to_levels(weights + keys.begin, keys.size(), most_short(kSpan), levels);
  }

  void scale_sums(Range rows, const float* units, float* values) const {
    for (int64_t row = rows.begin, width = pages_.width; row < rows.end; ++row)
      for (float* sums = values + row * width; sums < values + (row + 1) * width; sums += kLanes)
        store(sums, to_floats(read<Ints>(sums)) * units[row]);
  }

  // Tokens that share a tile hide each other's values by a weight of 0, which does not hide NaN or infinity.
  bool is_spoilt(Range rows, int64_t first_row, Parts parts) const {
    if ((first_row + rows.begin) % group_ + rows.size() <= group_) return false;
    const float* values = parts.values + rows.begin * pages_.width;
    return std::isnan(sum_of(0, op_.size, [&](int64_t i) { return load_some(values + i, op_.size - i) * 0; }));
  }

  void attend_alone(Range rows, int64_t first_row, int64_t head, int64_t span, Parts parts) const {
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const Tile alone{{first_row + row, first_row + row + 1}, keys_seen_by(op_, (first_row + row) / group_)};
      attend({{&alone, 1}, alone.keys}, head, span, {parts.partials + row, parts.values + row * pages_.width});
    }
  }

  const Attention& op_;
  const Pages<Number>& pages_;
  const Queries<Number>& queries_;
  const int64_t group_;
};

}  // namespace lockstep
