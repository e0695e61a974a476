// `quantize`, with the bits of its reference in formats/rounding.py. Each lane tries one scale for a group.

#include <algorithm>

#include "functions.h"
#include "rotation.h"
#include "scratch.h"
#include "team.h"

namespace lockstep {
namespace {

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

// How well some levels fit a group's values: the sums of value * level, and of level * level.
struct Fit {
  Floats products, squares;
};

template <Format F>
class Search {
  static constexpr Scheme kScheme = scheme_of(F);
  static constexpr int kSize = kScheme.group;
  static constexpr bool kHasTable = kScheme.has_table();

 public:
  explicit Search(const float* values) : values_(values) {}

  // The value that is furthest from 0.
  float extreme() const {
    Floats most = load(values_), negated = -most;
    for (int i = 0; i < kSize; i += kLanes)
      most = max(load(values_ + i), most), negated = max(-load(values_ + i), negated);
    const Floats above = splat(max_lane(most)), below = splat(max_lane(negated));
    const Floats further = above > below ? above : -below;
    return further[0];
  }

  // NaN if the values are not all finite. The choice is made without branches, which no processor could predict.
  float best_scale(float extreme, const float* extreme_levels) const {
    float best = std::numeric_limits<float>::quiet_NaN(), best_gain = -1;
    for (int first = 0; first < kCandidates; first += kLanes) {
      const Fit fit = fit_of<1>(0, load_some(extreme_levels + first, kCandidates - first) / extreme);
      const Floats scales = fit.products / max(fit.squares, splat(1)), gains = scales * fit.products;
      const Floats known = lane_numbers() < kCandidates - first ? max(gains, splat(-1)) : splat(-1);
      if (const float gain = max_lane(known); gain > best_gain)
        best = scales[std::countr_zero(lanes_at_least(known, splat(gain)))], best_gain = gain;
    }
    return as_half_holds_it(best);
  }

  void write_codes(float scale, uint8_t* packed) const {
    uint32_t words[kSize / 4];
    for (int i = 0; i < kSize; i += kLanes) store_bytes(words + i / 4, nearest_code(load(values_ + i) / scale));
    for (int i = 0; i < kSize * kScheme.bits / kCodeRun; ++i) {
      uint32_t word = words[i];
      if constexpr (kScheme.bits == 6)
        word = words[i / 3 * 4 + i % 3] | (words[i / 3 * 4 + 3] << (6 - i % 3 * 2) & 0xC0C0C0C0);
      if constexpr (kScheme.bits == 4) word = words[i / 4 * 8 + i % 4] | words[i / 4 * 8 + i % 4 + 4] << 4;
      write(packed + 4 * i, word);
    }
  }

 private:
  // Both tables count from the least level. Entry i of the second is twice the point at which code i begins.
  static constexpr auto kTables = [] {
    std::array<std::array<uint8_t, 16>, 2> tables{};
    for (int code = 1; kHasTable && code < 16; ++code) {
      tables[0][code] = kScheme.levels[code] - kScheme.least;
      tables[1][code] = tables[0][code] + tables[0][code - 1];
    }
    return tables;
  }();

  LOCKSTEP_INLINE static Floats look_up(int table, Ints codes) {
    return to_floats(Ints(look_up_bytes(load_table(kTables[table].data()), Words(codes))));
  }

  // NaN counts as the least level. It arises only where the scale is 0 or is refused.
  LOCKSTEP_INLINE static Floats nearest_integer(Floats ratio) {
    return min(max(ratio, splat(kScheme.least)), splat(kScheme.most)) + kRounder - kRounder;
  }

  LOCKSTEP_INLINE static Ints nearest_code(Floats ratio) {
    if constexpr (!kHasTable) return Ints(nearest_integer(ratio) + (kRounder - kScheme.least)) & 255;
    const Floats doubled = (ratio - float(kScheme.least)) * 2;
    Ints code{};
    LOCKSTEP_UNROLL
    for (int bit = 8; bit; bit /= 2) code |= (doubled >= look_up(1, code | bit)) & bit;
    return code;
  }

  // The fit of values `first`, `first + Stride` and so on. They are added by halves.
  template <int Stride>
  LOCKSTEP_INLINE Fit fit_of(int first, Floats factors) const {
    if constexpr (Stride == kSize) {
      const Floats ratio = values_[first] * factors;
      const Floats level = kHasTable ? look_up(0, nearest_code(ratio)) + float(kScheme.least) : nearest_integer(ratio);
      return {level * values_[first], level * level};
    } else {
      const Fit even = fit_of<2 * Stride>(first, factors), odd = fit_of<2 * Stride>(first + Stride, factors);
      return {in_register(even.products + odd.products), in_register(even.squares + odd.squares)};
    }
  }

  const float* values_;
};

template <Format F>
void quantize_as(const Quantization& op) {
  constexpr Scheme kScheme = scheme_of(F);
  const int64_t groups = kScheme.groups(op.columns), bytes = kScheme.group * kScheme.bits / 8;
  for_each_row(op.rows, op.columns, [&](int64_t row) {
    thread_local Scratch<float> room, row_scales;
    const float* values =
        as_stored(op.values + row * op.columns, op.columns, kScheme, room.reserve(kScheme.padded(op.columns)));
    // Each step ends in a long chain of operations, so it is taken for all the groups before the next.
    const auto search = [&](int64_t group) { return Search<F>(values + group * kScheme.group); };
    float* scales = row_scales.reserve(groups);
    for (int64_t group = 0; group < groups; ++group) scales[group] = search(group).extreme();
    for (int64_t group = 0; group < groups; ++group)
      scales[group] = search(group).best_scale(scales[group], op.extreme_levels);
    for (int64_t group = 0; group < groups; ++group) {
      search(group).write_codes(scales[group], op.codes + (row * groups + group) * bytes);
      op.scales[row * groups + group] = to_half(scales[group]).bits;
    }
  });
}

}  // namespace

void quantize(const Quantization& op) {
  with_quantized(op.format, [&]<Format F> {
    if constexpr (can_round_to(F)) quantize_as<F>(op);
  });
}

}  // namespace lockstep
