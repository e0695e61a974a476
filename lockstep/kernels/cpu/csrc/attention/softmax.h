// A softmax in parts: each span gets one of its own, and they are merged from first to last.
#pragma once

#include "../functions.h"
#include "plan.h"

namespace lockstep {

// A softmax over some keys, not yet divided by its sum. Its weighted values are kept beside it.
struct Partial {
  float peak = -kInfinity, sum = 0;
};

// Replaces the scores of whole pages, `keys`, with their exponentials, taken relative to the highest.
// `score_at(key)` gives a vector of them, before any cap. Those outside `visible`, or false in `mask`, get 0.
// `meanwhile()` is called once for each page, to prefetch.
template <class Score, class Meanwhile>
LOCKSTEP_INLINE Partial weigh(float* weights, Range keys, Range visible, const bool* mask, float cap,
                              const Score& score_at, const Meanwhile& meanwhile) {
  Wide peaks(-kInfinity);
  const auto keep = [&](Floats highest, int64_t key, Floats score) LOCKSTEP_ALWAYS {
    store(weights + key, score);
    return max(score, highest);
  };
  if (!cap && !mask && visible.begin <= keys.begin && visible.end >= keys.end) {
    for (int64_t page = keys.begin; page < keys.end; page += kPage)
      peaks = std::move(peaks).update(0, kPage, [&](Floats highest, int64_t i) LOCKSTEP_ALWAYS {
        return keep(highest, page + i, score_at(page + i));
      });
  } else {
    const int begin = std::clamp<int64_t>(visible.begin, 0, kSpan), end = std::clamp<int64_t>(visible.end, 0, kSpan);
    peaks = std::move(peaks).update(keys.begin, keys.end, [&](Floats highest, int key) LOCKSTEP_ALWAYS {
      Ints is_seen = (lane_numbers() + key >= begin) & (lane_numbers() + key < end);
      for (int lane = 0; mask && lane < std::min(kLanes, end - key); ++lane)
        if (!mask[key + lane]) is_seen[lane] = 0;
      const Floats score = cap ? softcap(score_at(key), cap) : score_at(key);
      return keep(highest, key, is_seen ? score : splat(-kInfinity));
    });
  }
  const float peak = max_lane(peaks.maxima()), shift = peak == -kInfinity ? 0 : peak;
  Wide sums(0.f);
  for (float* page = weights + keys.begin; page < weights + keys.end; page += kPage) {
    meanwhile();
    sums = std::move(sums).update(0, kPage, [&](Floats sum, int64_t i) LOCKSTEP_ALWAYS {
      const Floats weight = exp(load(page + i) - shift);
      store(page + i, weight);
      return sum + weight;
    });
  }
  return {peak, sums.sum()};
}

// `part_values` are whole vectors.
inline void merge(Partial& total, float* total_values, const Partial& part, const float* part_values, int64_t size) {
  if (part.sum == 0) return;
  if (total.sum == 0) {
    total = part;
    return void(std::copy_n(part_values, size, total_values));
  }
  const float peak = std::max(total.peak, part.peak);
  const Floats factors = exp(Floats{total.peak - peak, part.peak - peak});
  total = {peak, total.sum * factors[0] + part.sum * factors[1]};
  for (int64_t i = 0; i < size; i += kLanes) {
    const Floats merged = load_some(total_values + i, size - i) * factors[0] + load(part_values + i) * factors[1];
    store_some(total_values + i, size - i, merged);
  }
}

// Ends a row's softmax. A sink is one more score in its sum, and has no value.
inline void divide(const Partial& total, float* values, int64_t size, const float* sink) {
  const float sum = sink ? total.sum + exp(splat(*sink - total.peak))[0] : total.sum;
  for (int64_t i = 0; i < size; i += kLanes)
    store_some(values + i, size - i, total.sum == 0 ? Floats{} : load_some(values + i, size - i) / sum);
}

}  // namespace lockstep
