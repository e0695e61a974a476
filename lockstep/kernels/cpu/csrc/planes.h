// Where a matrix's weights lie. A panel's words are dealt in turn to four planes, each a quarter of the matrix.
//
// So a thread that reads panel after panel follows four long streams, far apart. The hardware prefetches those
// faster than one.
#pragma once

#include "kernels.h"
#include "vector.h"

namespace lockstep {

// How far ahead a few rows prefetch each stream. Processors with AVX-512 read faster, and need more.
constexpr int64_t kStreamAhead = kLanes == 16 ? 1536 : 576;

// `Word` is one number, or four bytes of codes. A line is one word for each of a panel's `Outputs`.
template <class Word, int Outputs>
class Planes {
 public:
  Planes() = default;
  Planes(const Matrix& matrix, int64_t words)
      : data_(static_cast<const Word*>(matrix.data)),
        panel_size_(words / kPlanes * Outputs),
        plane_size_(divide_up(matrix.plane_rows, Outputs) * panel_size_) {}

  const Word* panel(int64_t number) const { return data_ + number * panel_size_; }

  // The offset from a panel's start to its line of words `kPlanes * round + plane`.
  LOCKSTEP_INLINE int64_t offset(int64_t round, int plane) const { return plane * plane_size_ + round * Outputs; }

  const Word* at(int64_t output, int64_t word) const {
    return panel(output / Outputs) + offset(word / kPlanes, word % kPlanes) + output % Outputs;
  }

  // A panel has this many bytes in each plane.
  int64_t panel_bytes() const { return panel_size_ * sizeof(Word); }
  int64_t plane_bytes() const { return plane_size_ * sizeof(Word); }

 private:
  const Word* data_;
  int64_t panel_size_, plane_size_;
};

template <class Number>
Planes<Number, kStrip> dense_planes(const Matrix& matrix) {
  return {matrix, divide_up(matrix.columns, kOctet) * kOctet};
}

// A row's words are padded to fill every plane.
LOCKSTEP_INLINE Planes<uint32_t, kPanel> quantized_planes(const Matrix& matrix, const Scheme& scheme) {
  return {matrix, divide_up(scheme.words(matrix.columns), kPlanes) * kPlanes};
}

}  // namespace lockstep
