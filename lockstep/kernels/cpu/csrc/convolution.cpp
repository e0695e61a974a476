// `convolution`. Channels are independent, so each item of work takes a few of them through all the tokens.

#include <algorithm>

#include "kernels.h"
#include "scratch.h"
#include "team.h"
#include "vector.h"

namespace lockstep {
namespace {

constexpr int64_t kChannels = 256;  // Per item of work.

thread_local Scratch<float> rows;

void convolve(const Convolution& op, int64_t first, int64_t count) {
  const int64_t past = op.taps - 1;
  // Each has a row for each tap. The last row of `window` is the token's own input, and the others are its state.
  float *window = rows.reserve(2 * op.taps * kChannels), *weights = window + op.taps * kChannels;
  std::fill_n(window, 2 * op.taps * kChannels, 0.f);
  for (int64_t channel = 0; channel < count; ++channel)
    for (int64_t tap = 0; tap < op.taps; ++tap)
      weights[tap * kChannels + channel] = op.weight[(first + channel) * op.taps + tap];
  const auto stored = [&](int64_t snapshot, int64_t row) {
    return op.state + (snapshot * past + row) * op.channels + first;
  };

  for (int64_t token = 0; token < op.tokens; ++token) {
    const auto [read, write] = op.handovers[token];
    if (read == Handover::kZeros) std::fill_n(window, past * kChannels, 0.f);
    for (int64_t row = 0; row < past && read >= 0; ++row)
      std::copy_n(stored(read, row), count, window + row * kChannels);
    const float *before = op.x + token * 3 * op.channels + first;
    const float *after = before + op.channels, *x = after + op.channels;
    for (int64_t i = 0; i < count; i += kLanes) {
      store(window + past * kChannels + i, load_some(before + i, count - i) * load_some(x + i, count - i));
      Floats sum = op.bias ? load_some(op.bias + first + i, count - i) : Floats{};
      for (int64_t at = i; at < op.taps * kChannels; at += kChannels) sum += load(weights + at) * load(window + at);
      store_some(op.out + token * op.channels + first + i, count - i, load_some(after + i, count - i) * sum);
    }
    std::shift_left(window, window + op.taps * kChannels, kChannels);
    for (int64_t row = 0; row < past && write >= 0; ++row)
      std::copy_n(window + row * kChannels, count, stored(write, row));
  }
}

}  // namespace

void convolution(const Convolution& op) {
  parallel_for(divide_up(op.channels, kChannels), [&](int64_t item) {
    convolve(op, item * kChannels, std::min(kChannels, op.channels - item * kChannels));
  });
}

}  // namespace lockstep
