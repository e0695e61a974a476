// `sample` and `resample`. They make a few vector passes over a row and never sort it.

#include <algorithm>
#include <bit>

#include "entries.h"
#include "functions.h"
#include "scalars.h"

namespace lockstep {
namespace {

constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();
constexpr float kLowest = std::numeric_limits<float>::lowest();

// Integers in the order of the floats, to bisect on.
int64_t rank_of(float x) { return x < 0 ? -std::bit_cast<int32_t>(-x) : std::bit_cast<int32_t>(std::abs(x)); }
float float_at(int64_t rank) {
  return rank < 0 ? -std::bit_cast<float>(int32_t(-rank)) : std::bit_cast<float>(int32_t(rank));
}

thread_local Scratch<float> edited_logits, row_maxima, row_weights, band_logits, band_weights;

// Copies out the entries from `low` up to but not including `high`. `entries` may be an earlier result.
Entries narrow(const Entries entries, float low, float high, float* logits, float* weights) {
  int64_t count = 0;
  entries.for_each_run(0, entries.count, low, [&](int64_t start, int64_t stop) {
    for (int64_t i = start; i < stop; i += kLanes) {
      const Floats x = entries.logits_at(i);
      for (unsigned inside = lanes_at_least(x, splat(low)) & ~lanes_at_least(x, splat(high)); inside;
           inside &= inside - 1) {
        const int64_t at = i + std::countr_zero(inside);
        if (entries.weights) weights[count] = entries.weights[at];
        logits[count++] = entries.logits[at];
      }
    }
  });
  return {logits, entries.weights ? weights : nullptr, count};
}

// The largest cutoff in [low, peak] whose entries weigh at least `target`, or `low` if there is none.
// It bisects, and every few passes drops the entries that are already decided.
float find_cutoff(Entries entries, double target, float low, float peak) {
  float *logits = band_logits.reserve(entries.count), *weights = band_weights.reserve(entries.count);
  float high = float_at(rank_of(peak) + 1), reach = 4;
  for (int pass = 1; rank_of(high) - rank_of(low) > 1; ++pass) {
    // Cutoffs lie within a few nats of the peak, so look there first. Bisecting ranks bounds the worst case.
    float middle = std::max(high - reach, low / 2 + high / 2);
    if (pass > 16 || !(middle > low && middle < high)) middle = float_at((rank_of(low) + rank_of(high)) / 2);
    if (entries.weight_from(middle) >= target) low = middle;
    else high = middle, reach *= 2;
    if (pass % 5 == 0) {
      target -= entries.weight_from(high);
      entries = narrow(entries, low, high, logits, weights);
    }
  }
  return low;
}

int64_t count_maxima(int64_t count) { return divide_up(count, kRun) * kWidth; }

// The k-th largest logit. The k-th largest of the runs' maxima is a floor that few logits reach.
float top_k_cutoff(const Entries row, int64_t k, float peak) {
  const Entries maxima{row.maxima, nullptr, count_maxima(row.count)};
  if (2 * k > maxima.count) return find_cutoff(row, k, kLowest, peak);
  const float floor = find_cutoff(maxima, k, kLowest, peak);
  return find_cutoff(narrow(row, floor, kInfinity, row_weights.reserve(row.count), nullptr), k, floor, peak);
}

// Philox4x32-10 for consecutive token ids, as uniforms. See noise.py.
LOCKSTEP_INLINE Floats uniforms(int64_t first_id, const Counters& counters) {
  Words high{}, low{};
  LOCKSTEP_UNROLL
  for (int odd = 0; odd < 2; ++odd) {  // Each word sits in the low half of a pair; the high half is ignored.
    Pairs a = Pairs(Words(lane_numbers()) + uint32_t(first_id + odd)), b = Pairs{} + uint32_t(counters.position), c{},
          d{};
    uint32_t low_key = counters.seed, high_key = uint64_t(counters.seed) >> 32;
    LOCKSTEP_UNROLL
    for (int round = 0; round < 10; ++round, low_key += 0x9E3779B9, high_key += 0xBB67AE85) {
      const Pairs first = multiply_low_words(a, 0xD2511F53), second = multiply_low_words(c, 0xCD9E8D57);
      a = second >> 32 ^ b ^ low_key;
      c = first >> 32 ^ d ^ high_key;
      b = second;
      d = first;
    }
    high |= Words(odd ? a << 32 : a & 0xFFFFFFFF);
    low |= Words(odd ? b << 32 : b & 0xFFFFFFFF);
  }
  const Floats fraction = (__builtin_convertvector(low, Floats) + 0.5f) * 0x1p-32f;
  return min((__builtin_convertvector(high, Floats) + fraction) * 0x1p-32f, splat(1 - 0x1p-24f));
}

// The kept token with the largest weight / q. Since q is at least its uniform, only a token whose weight reaches
// best * uniform can take the lead, and only those few need a logarithm.
int64_t race(const Sample& op, int64_t row, const Entries entries, float cutoff) {
  struct Lead {
    float ratio;
    int64_t token;
  };
  constexpr Lead kNobody{-1, 0};
  const auto part = [&](int64_t begin, int64_t end) {
    Lead lead = kNobody;
    entries.for_each_run(begin, end, cutoff, [&](int64_t start, int64_t stop) {
      for (int64_t i = start; i < stop; i += kLanes) {
        unsigned rivals = lanes_at_least(entries.logits_at(i), splat(cutoff));
        if (!rivals) continue;
        const Floats weights = entries.weights_at(i);
        const Floats noise = op.q ? load_some(op.q + row * op.vocab + i, op.vocab - i, 1)
                                  : uniforms(op.first_token + i, op.counters[row]);
        for (rivals &= lanes_at_least(weights, noise * (lead.ratio * 0.9999f)); rivals; rivals &= rivals - 1) {
          const int lane = std::countr_zero(rivals);
          const float ratio = weights[lane] / (op.q ? noise[lane] : float(-log1p(-noise[lane])));
          if (ratio > lead.ratio) lead = {ratio, i + lane};
        }
      }
    });
    return lead;
  };
  // Noise costs several times what any other pass does, so a large team gains from smaller segments.
  const int64_t size = entries.is_shared && team_size() * kSegment > entries.count ? kSegment / 8 : kSegment;
  return entries.reduce(kNobody, part, [](Lead a, Lead b) { return b.ratio > a.ratio ? b : a; }, size).token;
}

// Writes the runs' maxima. Returns the largest logit, or infinity if there is a NaN.
float find_maxima(const Entries row, float* maxima) {
  const auto part = [&](int64_t begin, int64_t end) {
    Floats peaks = splat(-kInfinity);
    Ints invalid{};
    row.for_each_run(begin, end, -kInfinity, [&](int64_t start, int64_t stop) {
      const Wide largest = Wide(-kInfinity).update(start, stop, [&](Floats lanes, int64_t i) {
        const Floats x = row.logits_at(i);
        invalid |= x != x;
        return max(x, lanes);
      });
      largest.store_to(maxima + start / kRun * kWidth);
      peaks = max(largest.maxima(), peaks);
    });
    return max_lane(invalid ? splat(kInfinity) : peaks) + 0.f;  // Which of -0 and 0 wins depends on the width.
  };
  return row.reduce(-kInfinity, part, [](float a, float b) { return std::max(a, b); });
}

int64_t first_at_least(const Entries row, float floor) {
  int64_t first = row.count;
  row.for_each_run(0, row.count, floor, [&](int64_t start, int64_t stop) {
    for (int64_t i = start; i < std::min(stop, first); i += kLanes)
      if (const unsigned lanes = lanes_at_least(row.logits_at(i), splat(floor))) first = i + std::countr_zero(lanes);
  });
  return first;
}

// Unless it `wants_raw`, the raw mode's results may be nonsense.
void sample_row(const Sample& op, int64_t row, bool is_shared, bool wants_raw = true) {
  Entries entries{op.logits + row * op.vocab, nullptr, op.vocab, nullptr, is_shared};
  const auto [given_temperature, top_p, min_p] = op.settings[row];
  const int64_t top_k = op.counters[row].top_k;
  float* maxima = row_maxima.reserve(count_maxima(op.vocab));
  const float peak = find_maxima(entries, maxima);
  entries.maxima = maxima;
  if (!std::isfinite(peak)) {
    op.tokens[row] = 0;
    op.logprobs[row] = {kNaN, kNaN, kNaN};
    op.summaries[row] = {{kNaN, kNaN, kNaN}, kNaN, kNaN};
    return;
  }
  const bool greedy = !(given_temperature > 0);
  const float temperature = greedy ? 1 : given_temperature;
  double raw_sum = 1;
  if (greedy || (wants_raw && temperature != 1))
    raw_sum = entries.sum(kLowest, [=](const Entries& own, int64_t i) { return exp(own.logits_at(i) - peak); });
  double tempered_sum = raw_sum, kept_sum = raw_sum;
  float cutoff = kLowest;
  int64_t token;
  if (greedy) {
    token = first_at_least(entries, peak);
  } else {
    if (top_k > 0 && top_k < op.vocab) cutoff = top_k_cutoff(entries, top_k, peak);
    float* weights = row_weights.reserve(op.vocab + kLanes);
    // A run of nothing but -inf gets no weights. Every later pass skips it too.
    tempered_sum = entries.sum(kLowest, [=](const Entries& own, int64_t i) {
      const Floats weight = exp((own.logits_at(i) - peak) / temperature);
      store(weights + i, weight);
      return weight;
    });
    if (temperature == 1) raw_sum = tempered_sum;
    entries.weights = weights;
    const auto weight_kept = [&] { return cutoff == kLowest ? tempered_sum : entries.weight_from(cutoff); };
    if (top_p < 1) cutoff = find_cutoff(entries, std::max(top_p * weight_kept(), 0.5), cutoff, peak);
    if (min_p > 0) cutoff = std::clamp(peak + temperature * float(log(min_p)), cutoff, peak);
    kept_sum = weight_kept();
    token = race(op, row, entries, cutoff);
  }
  const ByMode log_sums{float(log(raw_sum)), float(log(tempered_sum)), float(log(kept_sum))};
  const float shifted = entries.logits[token] - peak, tempered = shifted / temperature;
  op.tokens[row] = token;
  op.logprobs[row] = {shifted - log_sums.raw, tempered - log_sums.tempered, tempered - log_sums.processed};
  op.summaries[row] = {log_sums, peak, cutoff};
}

// A copy of the logits of one of `op`'s rows, with its edits made.
const float* edit_row(const Resample& op, int64_t row, const Entries raw) {
  float* edited = edited_logits.reserve(op.vocab + kLanes);
  const uint32_t* allowed = op.allowed ? op.allowed + row * divide_up(op.vocab, 32) : nullptr;
  raw.for_each_segment([=](int64_t begin, int64_t end) {
    const Words lane_bits = (Words{} + 1) << Words(lane_numbers());
    for (uint64_t i = begin; i < uint64_t(end); i += kLanes) {
      const uint32_t bits = allowed ? allowed[i / 32] >> i % 32 : ~0u;
      write(edited + i, (lane_bits & bits) == 0 ? splat(-kInfinity) : raw.logits_at(i));
    }
  });
  for (int64_t i = op.starts[row]; i < op.starts[row + 1]; ++i) {
    const auto [bias, penalty, offset] = op.changes[i];
    const float biased = edited[op.ids[i]] + bias;
    edited[op.ids[i]] = (biased < 0 ? biased * penalty : biased / penalty) + offset;
  }
  return edited;
}

void resample_row(const Resample& op, int64_t row, bool is_shared) {
  const Entries raw{op.logits + op.sources[row] * op.vocab, nullptr, op.vocab, nullptr, is_shared};
  Summary unused;
  sample_row({edit_row(op, row, raw), 1, op.vocab, op.settings + row, op.counters + row, nullptr, 0, op.tokens + row,
              op.logprobs + row, &unused},
             0, is_shared, /*wants_raw=*/false);
  const Summary& summary = op.summaries[op.sources[row]];
  const float shifted = raw.logits[op.tokens[row]] - summary.peak, temperature = op.settings[row].temperature;
  op.logprobs[row].raw = shifted - summary.log_sums.raw;
  op.logprobs[row].tempered = shifted / (temperature > 0 ? temperature : 1) - summary.log_sums.tempered;
}

// Calls `body(row, is_shared)` for each row. Rows that would leave most of the team idle are shared, one at a time.
template <class Body>
void deal_rows(int64_t rows, int64_t vocab, const Body& body) {
  if (rows == 1 || 3 * rows <= std::min<int64_t>(team_size(), divide_up(vocab, kSegment)))
    for (int64_t row = 0; row < rows; ++row) body(row, true);
  else parallel_for(rows, [&](int64_t row) { body(row, false); });
}

}  // namespace

void sample(const Sample& op) {
  deal_rows(op.rows, op.vocab, [&](int64_t row, bool is_shared) { sample_row(op, row, is_shared); });
}

void resample(const Resample& op) {
  deal_rows(op.rows, op.vocab, [&](int64_t row, bool is_shared) { resample_row(op, row, is_shared); });
}

}  // namespace lockstep
