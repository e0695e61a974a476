// Turns a token's projections into queries that are ready for a product, and into its key and value in the cache.
#pragma once

#include "../rotation.h"
#include "../tile.h"
#include "pages.h"
#include "plan.h"

namespace lockstep {

// Each key head has a row for each of its queries, token after token: row r is query r % group of token r / group.
// For an int8 cache a row holds 16-bit levels, and then their scale.
template <class Number>
class Queries {
 public:
  Queries(const Attention& op, const Pages<Number>& pages)
      : stride(kIsInt8 ? pages.width / 2 + 1 : op.size), op_(op), pages_(pages) {
    thread_local Scratch<float> room;
    rows_ = room.reserve(op.tokens * op.queries * stride);
  }

  const int64_t stride;

  float* at(int64_t head, int64_t row) const { return rows_ + (head * op_.tokens * group_of(op_) + row) * stride; }
  float scale(int64_t head, int64_t row) const { return kIsInt8 ? at(head, row)[stride - 1] : 1; }

  // A head's projections lie far from those of the next token, where the hardware does not look for them.
  LOCKSTEP_INLINE void prefetch_projections(int64_t token, int64_t head) const {
    const int64_t size = op_.size, group = group_of(op_);
    prefetch_range(heads_of(token) + head * group * size, group * size * sizeof(float));
    for (int64_t part = 0; part < 2 * op_.writes; ++part)
      prefetch_range(heads_of(token) + (op_.queries + part * op_.kv_heads + head) * size, size * sizeof(float));
  }

  // Readies one token's queries for a key head, and writes its key and value.
  void prepare(int64_t token, int64_t head) const {
    const int64_t size = op_.size, width = pages_.width, group = group_of(op_);
    const float* heads = heads_of(token);
    thread_local Scratch<float> room;
    float *key = room.reserve(2 * width), *value = key + width;
    std::fill(key + size, key + width, 0.f);
    for (int64_t query = 0; query < group; ++query) {
      float *row = at(head, token * group + query), *x = kIsInt8 ? key : row;
      normalize_and_turn(heads + (head * group + query) * size, op_.query_norm, token, x);
      if (op_.query_scales)
        for (float& channel : std::span(x, size)) channel *= op_.query_scales[token];
      if constexpr (kIsInt8) {
        spread_outliers(x);
        row[stride - 1] = round_to_levels(x, width, most_short(width), reinterpret_cast<int16_t*>(row));
      }
    }
    if (!op_.writes) return;
    normalize_and_turn(heads + (op_.queries + head) * size, op_.key_norm, token, key);
    if constexpr (kIsInt8) spread_outliers(key);
    std::fill(std::copy_n(heads + (op_.queries + op_.kv_heads + head) * size, size, value), value + width, 0.f);
    pages_.write_token(op_.places[token], head, key, value);
  }

 private:
  static constexpr bool kIsInt8 = Pages<Number>::kIsInt8;

  const float* heads_of(int64_t token) const {
    return op_.qkv + token * (op_.queries + 2 * op_.kv_heads * op_.writes) * op_.size;
  }

  // Applies the norm and rope.
  void normalize_and_turn(const float* x, const Norm& norm, int64_t token, float* out) const {
    if (norm.weight) normalize_row(x, op_.size, norm, out);
    else std::copy_n(x, op_.size, out);
    const int64_t half = op_.frequencies;
    for (int64_t i = 0; i < half; i += kLanes) {
      const float* rotation = op_.rotation + token * 2 * half + i;
      const Floats cos = load_some(rotation, half - i), sin = load_some(rotation + half, half - i);
      const Floats first = load_some(out + i, half - i), second = load_some(out + half + i, half - i);
      store_some(out + i, half - i, first * cos - second * sin);
      store_some(out + half + i, half - i, second * cos + first * sin);
    }
  }

  void spread_outliers(float* x) const {
    for (int64_t i = 0; i + kRotation <= op_.size; i += kRotation) rotate(x + i, x + i);
  }

  const Attention& op_;
  const Pages<Number>& pages_;
  float* rows_;
};

}  // namespace lockstep
