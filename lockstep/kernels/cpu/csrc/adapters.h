// What LoRA adapters add to one product. kernels/ops/adapters.py describes their layout.
//
// As in tile.h, every sum has one accumulator and takes its terms from first to last. So a row's bits depend neither on
// the rows that share its tile nor on the width of a vector.
#pragma once

#include "errands.h"
#include "kernels.h"

namespace lockstep {

class Updates {
 public:
  // Finds the rows that have an adapter here. Only a thread's latest `Updates` is valid, since they share its memory.
  Updates(const Adapters& adapters, int64_t rows, const Matrix& matrix);

  explicit operator bool() const { return !tiles_.empty(); }

  // One of these two comes first. They multiply by A: the normalised rows of `x`, or the one-hot rows of `ids`.
  void shrink(const float* x, const Norm& norm) const;
  void look_up(const int64_t* ids) const;

  // Lists what can arrive while the base weights are being multiplied: the piece's B, and a share of the next A.
  void list_reads(const Piece& piece, Errands& errands) const;
  // Multiplies by B, and adds that to a piece's sums, whose rows lie `stride` apart and have room for whole panels.
  void add(const Piece& piece, float* sums, int64_t stride) const;

 private:
  static constexpr int kTileRows = 4;

  // One term for a few rows that have the same adapter. They need not be neighbours, but they are in rising order.
  struct Tile {
    Term term;
    const char* data;
    int64_t rows[kTileRows];
    int count;
    bool is_first;  // The term's later tiles find it in the cache.
    float* hidden;  // It is `[count, term.hidden()]`.
  };

  struct Range {
    uintptr_t start;
    uint64_t bytes;
  };

  template <class Body>
  void for_each_overlap(const Piece& piece, const Body& body) const;

  std::span<const Tile> tiles_;
  std::span<const Range> next_reads_;
  int64_t outputs_;
};

}  // namespace lockstep
