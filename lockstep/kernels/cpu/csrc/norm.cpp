// `normalize`, for the norms that no product takes in.

#include "functions.h"
#include "team.h"

namespace lockstep {

void normalize(const Normalization& op) {
  for_each_row(op.rows, op.columns, [&](int64_t row) {
    const float* x = op.x + row * op.columns;
    float* out = op.out + row * op.columns;
    const int64_t end = op.start + op.groups * op.size;
    std::copy_n(x, op.start, out);
    for (int64_t first = op.start; first < end; first += op.size)
      normalize_row(x + first, op.size, op.norm, out + first);
    std::copy(x + end, x + op.columns, out + end);
    for (int64_t i = 0; i < op.columns; i += kLanes) {
      Floats y = load_some(out + i, op.columns - i);
      if (op.residual) y += load_some(op.residual + row * op.columns + i, op.columns - i);
      store_some(out + i, op.columns - i, y * op.factor);
    }
  });
}

}  // namespace lockstep
