// `divergences`, by which DoLa chooses a layer.

#include "functions.h"
#include "team.h"

namespace lockstep {

void divergences(const float* logprobs, int64_t rows, int64_t vocab, float* out) {
  parallel_for(rows - 1, [&](int64_t row) {
    out[row] = sum_of(0, vocab, [&](int64_t i) {
      // Past the end both probabilities are 1, which gives a term of 0.
      const Floats first = load_some(logprobs + i, vocab - i);
      const Floats other = load_some(logprobs + (row + 1) * vocab + i, vocab - i);
      const Floats mean = max(splat(1e-37f), (exp(first) + exp(other)) * 0.5f);
      return (2 * log(mean) - first - other) * mean;
    });
  });
}

}  // namespace lockstep
