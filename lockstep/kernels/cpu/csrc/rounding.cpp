// `quantize`, with the bits of its reference in formats/rounding.py.

#include <algorithm>

#include "functions.h"
#include "team.h"

namespace lockstep {
namespace {

constexpr int kGroupVectors = kGroup / kLanes;

Half to_half(float x) {
  Half halves[kLanes];
  store(halves, splat(x));
  return halves[0];
}

float as_half_holds_it(float x) {
  Half halves[kLanes];
  store(halves, splat(x));
  return load(halves)[0];
}

// The sum of `term(vector)` over a group, by halves. It starts at -0, since adding that changes no number.
template <class Term>
LOCKSTEP_INLINE float total(const Term& term) {
  return Wide(-0.f).update(0, kGroup, [&](Floats sums, int64_t i) { return sums + term(i / kLanes); }).sum();
}

class Search {
 public:
  Search(const float* values, int64_t count, int bits) : offset_(1 << (bits - 1)) {
    for (int i = 0; i < kGroup; i += kLanes)
      values_[i / kLanes] = i < count ? load_some(values + i, count - i) : Floats{};
  }

  // NaN if no candidate has a finite error.
  float best_scale(const float* extreme_levels, int64_t candidates) {
    Floats most = values_[0], negated = -values_[0];
    for (const Floats x : values_) most = max(x, most), negated = max(-x, negated);
    const float extreme = max_lane(most) > max_lane(negated) ? max_lane(most) : -max_lane(negated);
    float best = std::numeric_limits<float>::quiet_NaN(), least_error = kInfinity;
    for (int64_t candidate = 0; candidate < candidates; ++candidate) {
      round_to(extreme / -extreme_levels[candidate]);
      const float squares = total([&](int i) { return levels_[i] * levels_[i]; });
      const float fit = total([&](int i) { return values_[i] * levels_[i]; }) / std::max(squares, 1.f);
      const float scale = as_half_holds_it(fit);
      const float error = total([&](int i) {
        const Floats miss = levels_[i] * scale - values_[i];
        return miss * miss;
      });
      if (error < least_error) best = scale, least_error = error;
    }
    return best;
  }

  void write_codes(float scale, uint8_t (&codes)[kGroup]) {
    round_to(scale);
    for (int i = 0; i < kGroupVectors; ++i) store_bytes(codes + i * kLanes, Ints(levels_[i] + (offset_ + kRounder)));
  }

 private:
  LOCKSTEP_INLINE void round_to(float scale) {
    LOCKSTEP_UNROLL
    for (int i = 0; i < kGroupVectors; ++i) {
      const Floats ratio = values_[i] / scale, number = ratio == ratio ? ratio : Floats{};
      levels_[i] = min(max(number, splat(-offset_)), splat(offset_ - 1)) + kRounder - kRounder;
    }
  }

  const float offset_;
  Floats values_[kGroupVectors], levels_[kGroupVectors];
};

}  // namespace

void quantize(const Quantization& op) {
  const int64_t groups = divide_up(op.columns, kGroup), bytes = kGroup * op.bits / 8;
  parallel_for(op.rows, [&](int64_t row) {
    for (int64_t group = 0; group < groups; ++group) {
      Search search(op.values + row * op.columns + group * kGroup, op.columns - group * kGroup, op.bits);
      const float scale = search.best_scale(op.extreme_levels, op.candidates);
      uint8_t codes[kGroup];
      search.write_codes(scale, codes);
      for (int i = 0; op.bits == 4 && i < kGroup / 2; ++i) codes[i] |= codes[kGroup / 2 + i] << 4;
      std::copy_n(codes, bytes, op.codes + (row * groups + group) * bytes);
      op.scales[row * groups + group] = to_half(scale).bits;
    }
  });
}

}  // namespace lockstep
