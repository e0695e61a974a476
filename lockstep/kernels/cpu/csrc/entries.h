// A row of logits, and the passes over it that sampling is made of.
//
// A row is cut at fixed places into segments, whose results are combined from first to last. One thread may do
// them all or a team may share them: the bits are the same.
#pragma once

#include <algorithm>
#include <functional>
#include <numeric>

#include "kernels.h"
#include "reductions.h"
#include "scratch.h"
#include "team.h"

namespace lockstep {

constexpr int64_t kRun = 32 * kWidth, kSegment = 8192;

struct Entries {
  const float* logits;
  const float* weights;  // exp((logit - peak) / T). If null, each counts as 1.
  int64_t count;
  const float* maxima = nullptr;  // If not null, each run's largest logit in each of 16 lanes.
  bool is_shared = false;         // Whether the team is free to help.

  Floats logits_at(int64_t i) const { return load_some(logits + i, count - i, -kInfinity); }
  Floats weights_at(int64_t i) const { return weights ? load_some(weights + i, count - i) : splat(1); }

  // Calls `body(start, stop)` for the runs from `begin` to `end`, but for those known to lie below `floor`.
  template <class Body>
  LOCKSTEP_INLINE void for_each_run(int64_t begin, int64_t end, float floor, const Body& body) const {
    for (int64_t start = begin; start < end; start += kRun)
      if (!maxima || lanes_at_least(Wide(maxima + start / kRun * kWidth).maxima(), splat(floor)))
        body(start, std::min(end, start + kRun));
  }

  // Calls `body(begin, end)` for each segment.
  template <class Body>
  void for_each_segment(const Body& body, int64_t size = kSegment) const {
    const auto segment = [&](int64_t i) { body(i * size, std::min(count, (i + 1) * size)); };
    if (is_shared) parallel_for(divide_up(count, size), segment);
    else for (int64_t i = 0; i * size < count; ++i) segment(i);
  }

  // Folds `part(begin, end)` of each segment into `total`. Only a fold that rounds nothing may choose their `size`.
  template <class Result, class Part, class Combine>
  Result reduce(Result total, const Part& part, const Combine& combine, int64_t size = kSegment) const {
    thread_local Scratch<Result> scratch;
    const int64_t segments = divide_up(count, size);
    Result* results = scratch.reserve(segments);
    for_each_segment([&](int64_t begin, int64_t end) { results[begin / size] = part(begin, end); }, size);
    return std::accumulate(results, results + segments, total, combine);
  }

  // Sums `term(entries, i)`, which is 0 below `floor`, over the vectors: a run in float32, and the runs in float64.
  template <class Term>
  double sum(float floor, const Term& term) const {
    const auto part = [&](int64_t begin, int64_t end) {
      const Entries entries = *this;  // Copies, which the term's stores cannot alias.
      const Term own = term;
      double total = 0;
      entries.for_each_run(begin, end, floor, [&](int64_t start, int64_t stop) {
        total += sum_of(start, stop, [&](int64_t i) { return own(entries, i); });
      });
      return total;
    };
    return reduce(0.0, part, std::plus{});
  }

  double weight_from(float cutoff) const {
    return sum(cutoff, [cutoff](const Entries& entries, int64_t i) {
      return entries.logits_at(i) >= cutoff ? entries.weights_at(i) : Floats{};
    });
  }
};

}  // namespace lockstep
