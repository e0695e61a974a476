// The rows of a product's input, cut into chunks of columns: `[chunks, rows, Length]`.
//
// A product takes all the rows over one chunk of weights before it goes on to the next, so it reads this in one long
// stream. Whole rows, whose width is often a power of two, would also compete for the same few sets of a cache.
#pragma once

#include <algorithm>

#include "schemes.h"
#include "scratch.h"
#include "vector.h"

namespace lockstep {

// An `Input` is one number, or one group of rounded numbers.
template <class Input, int Length>
struct Chunks {
  Input* data;
  int64_t rows, width;
  int64_t stride;  // Chunks lie this far apart.

  static Chunks inside(Scratch<Input>& room, int64_t rows, int64_t width) {
    return {room.reserve(divide_up(width, Length) * rows * Length), rows, width, rows * Length};
  }

  LOCKSTEP_INLINE Input* at(int64_t row, uint64_t index) const {
    return data + index / Length * stride + row * Length + index % Length;
  }

  // The length of the chunk that begins at `start`.
  int length_from(int64_t start) const { return std::min<int64_t>(Length, width - start); }

  Chunks part(int64_t first_row, int64_t count) const { return {at(first_row, 0), count, width, stride}; }

  // Fills a row, given a function that says where the chunk from each index on is to be found.
  template <class Source>
  void fill(int64_t row, const Source& source) const {
    for (int64_t start = 0; start < width; start += Length)
      std::copy_n(source(start), length_from(start), at(row, start));
  }
};

}  // namespace lockstep
