// `convolution`. Channels are independent, so each item of work takes a few of them through all the tokens.

#include "scratch.h"
#include "team.h"
#include "window.h"

namespace lockstep {
namespace {

thread_local Scratch<float> rows;

void convolve(const Convolution& op, int64_t first, int64_t count) {
  Window window(op.weight, op.taps, op.channels, first, count, rows.reserve(Window::room_for(op.taps, count)));
  const auto stored = [&](int64_t snapshot) { return op.state + snapshot * (op.taps - 1) * op.channels; };
  for (int64_t token = 0; token < op.tokens; ++token) {
    const auto [read, write] = op.handovers[token];
    if (read != Handover::kNone) window.start_from(read == Handover::kZeros ? nullptr : stored(read));
    const float *before = op.x + token * 3 * op.channels + first;
    const float *after = before + op.channels, *x = after + op.channels;
    for (int64_t i = 0; i < count; i += kLanes) {
      const Floats bias = op.bias ? load_some(op.bias + first + i, count - i) : Floats{};
      const Floats sum = window.advance(i, load_some(before + i, count - i) * load_some(x + i, count - i), bias);
      store_some(op.out + token * op.channels + first + i, count - i, load_some(after + i, count - i) * sum);
    }
    if (write != Handover::kNone) window.save_to(stored(write));
  }
}

}  // namespace

void convolution(const Convolution& op) {
  const int64_t each = op.tokens < 8 ? 256 : 64;  // So many channels are enough work for an item.
  parallel_for(divide_up(op.channels, each), [&](int64_t item) {
    convolve(op, item * each, std::min(each, op.channels - item * each));
  });
}

}  // namespace lockstep
