// `interleave`, which deals the words of whole rows into the planes and panels of a matrix: see planes.h.

#include <cstring>

#include "kernels.h"

namespace lockstep {
namespace {

template <int WordBytes, int Planes>
void interleave_words(const Interleaving op) {
  constexpr int64_t kRoundsAtOnce = 32;  // The lines that a panel's rows share stay in the first cache.
  const int64_t line = op.panel_rows * WordBytes, plane = op.panels * op.rounds * line;
  for (int64_t begin = 0, end; begin < op.rows; begin = end) {
    const int64_t panel = (op.first_row + begin * op.row_step) / op.panel_rows;
    end = std::min(op.rows, divide_up((panel + 1) * op.panel_rows - op.first_row, op.row_step));
    for (int64_t first = 0; first < op.rounds; first += kRoundsAtOnce)
      for (int64_t row = begin; row < end; ++row) {
        const char* from = op.values + (row * op.rounds + first) * Planes * WordBytes;
        char* to = op.target + (panel * op.rounds + first) * line +
                   (op.first_row + row * op.row_step - panel * op.panel_rows) * WordBytes;
        for (int64_t left = std::min(kRoundsAtOnce, op.rounds - first); left; --left, to += line) {
          _Pragma("GCC unroll 4")
          for (int i = 0; i < Planes; ++i, from += WordBytes) std::memcpy(to + i * plane, from, WordBytes);
        }
      }
  }
}

template <int WordBytes>
void interleave_words(const Interleaving& op) {
  op.planes == 1 ? interleave_words<WordBytes, 1>(op) : interleave_words<WordBytes, kPlanes>(op);
}

}  // namespace

void interleave(const Interleaving& op) {
  if (op.word_bytes == 1) interleave_words<1>(op);
  else if (op.word_bytes == 2) interleave_words<2>(op);
  else interleave_words<4>(op);
}

}  // namespace lockstep
