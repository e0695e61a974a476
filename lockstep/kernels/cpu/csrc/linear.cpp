// `linear`. As a rule, one item of work is a strip of 48 outputs for every row. So the strip comes from memory once,
// and each chunk of it stays in cache while the rows pass over it in tiles.

#include <iterator>

#include "adapters.h"
#include "float_product.h"
#include "quantized_product.h"
#include "scratch.h"
#include "team.h"

namespace lockstep {
namespace {

constexpr int kRowsAhead = 6;  // Rows of outputs lie too far apart for the hardware to prefetch.

LOCKSTEP_INLINE Floats clamped_gate(Floats gate, Floats value, Clamp clamp) {
  gate = min(splat(clamp.limit), gate);
  return gate * sigmoid(gate * clamp.slope) * (min(splat(clamp.limit), max(splat(-clamp.limit), value)) + 1);
}

// Applies everything that follows the product to a piece's sums. `op` is a copy, so that stores cannot alias it.
void finish(const Linear op, const Piece piece, float* piece_sums) {
  const int64_t first = piece.first_output, count = std::min(piece.outputs, op.matrix.rows - first);
  const int64_t outputs = count >> op.gated, end = piece.first_row + piece.rows;
  for (int64_t row = piece.first_row; row < end; ++row) {
    float* sums = piece_sums + (row - piece.first_row) * kSumsStride;
    std::fill(sums + kStrip, sums + kSumsStride, 0.f);
    if (count < kStrip) std::fill(sums + count, sums + kStrip, 0.f);
    for (int i = 0; op.bias && i < count; i += kLanes)
      store(sums + i, load(sums + i) + load_some(op.bias + first + i, count - i));
    const int64_t start = (row * op.matrix.rows + first) >> op.gated;
    const int64_t ahead = (start + (kRowsAhead * op.matrix.rows >> op.gated)) * sizeof(float);
    if (row + kRowsAhead < end) prefetch<kStrip * sizeof(float)>(op.out, ahead);
    if (row + kRowsAhead < end && op.residual) prefetch<kStrip * sizeof(float)>(op.residual, ahead);
    for (int i = 0; i < outputs; i += kLanes) {
      Floats y;
      if (op.gated) {
        const Floats low = load(sums + 2 * i), high = load(sums + 2 * i + kLanes);
        const Floats gate = alternate_lanes(low, high, 0), value = alternate_lanes(low, high, 1);
        y = op.clamp.limit ? clamped_gate(gate, value, op.clamp) : activate(gate, op.activation) * value;
      } else {
        y = activate(load(sums + i), op.activation);
      }
      if (op.softcap) y = softcap(y, op.softcap);
      if (op.times) y *= load_some(op.times + start + i, outputs - i);
      if (op.scale != 1) y *= op.scale;
      if (op.residual) y += load_some(op.residual + start + i, outputs - i);
      store_some(op.out + start + i, outputs - i, y);
    }
  }
}

// A model calls its matrices in the same order at every step, so the one that followed last time comes next.
void expect_next_matrix(const Reads& reads) {
  thread_local Reads successors[4093];
  thread_local size_t previous;
  successors[previous] = reads;
  previous = reinterpret_cast<uintptr_t>(reads.start) / 64 % std::size(successors);
  expect_reads(successors[previous]);
}

// Cuts a product into pieces. Where strips are too few to keep the team busy, few rows take one panel of a strip at a
// time, and many rows are parted into blocks.
template <class Product>
class Cut {
 public:
  Cut(const Matrix& matrix, int64_t rows) : rows_(rows), block_(std::min(rows, kMostRows)) {
    const int64_t strips = divide_up(matrix.rows, kStrip), threads = team_size();
    if (Product::can_split_strips(matrix, rows)) {
      if (threads > 1 && strips < Product::kStripsPerThread * threads) width_ = kPanel;
    } else if (threads > 1) {
      // Each block widens the weights anew, so it is made small only for threads that would have nothing to do.
      const auto block_for = [&](int64_t items) { return divide_up(rows, divide_up(items, strips)); };
      const int64_t block = std::min(block_for(threads), std::max(kBalancedRows, block_for(kItemsPerThread * threads)));
      block_ = std::min(block_, divide_up(block, Product::kTileRows) * Product::kTileRows);
    }
    across_ = divide_up(matrix.rows, width_);
  }

  int64_t size() const { return across_ * divide_up(rows_, block_); }

  Piece operator[](int64_t item) const {
    if (item < across_) return {item * width_, width_, 0, block_};  // Decoding never pays for a division.
    const int64_t first_row = item / across_ * block_;
    return {item % across_ * width_, width_, first_row, std::min(block_, rows_ - first_row)};
  }

 private:
  static constexpr int64_t kMostRows = 256;  // The sums of so many stay in the second cache.
  static constexpr int64_t kBalancedRows = 64, kItemsPerThread = 6;

  int64_t rows_, block_, width_ = kStrip, across_;
};

// The rows of `op.x`, normalised, in the form that the product takes.
template <class Product>
typename Product::Rows prepare(const Linear& op) {
  thread_local Scratch<typename Product::Input> inputs;
  thread_local Scratch<float> one_row;
  const int64_t size = op.matrix.columns;
  const auto x = Product::Rows::inside(inputs, op.rows, Product::inputs_in(size));
  for_each_row(op.rows, size, [&](int64_t row) {
    const float* values = op.x + row * size;
    float* room = one_row.reserve(size + kRotation);
    if (op.norm.weight) normalize_row(values, size, op.norm, room);
    Product::take_row(op.norm.weight ? room : values, op.matrix, room, x, row);
  });
  return x;
}

thread_local Scratch<float> piece_sums;

template <class Product>
[[gnu::noinline]] void multiply_piece(const Linear& op, const typename Product::Rows& x, const Piece& piece,
                                      const Updates* updates = nullptr) {
  float* sums = piece_sums.reserve(piece.rows * kSumsStride);
  Errands errands;
  if (updates) updates->list_reads(piece, errands);
  const Product product{op.matrix, x.part(piece.first_row, piece.rows), updates ? &errands : nullptr};
  product.multiply(piece.first_output, piece.outputs, sums);
  if (updates) updates->add(piece, sums, kSumsStride);
  finish(op, piece, sums);
}

template <class Product>
void multiply(const Linear& op) {
  const Updates updates(op.adapters, op.rows, op.matrix);
  if (updates) updates.shrink(op.x, op.norm);
  const auto x = prepare<Product>(op);
  expect_next_matrix({op.matrix.data, Product::plane_bytes(op.matrix), kPlanes - is_packed(op.matrix, 0)});
  const Cut<Product> pieces(op.matrix, op.rows);
  parallel_for(pieces.size(), [&](int64_t item) {
    multiply_piece<Product>(op, x, pieces[item], updates ? &updates : nullptr);
  });
}

template <class Product>
void multiply_portions(const Linear& op, int64_t outputs, std::span<const Portion> portions, const int64_t* sources) {
  auto x = prepare<Product>(op);
  if (sources) {
    thread_local Scratch<typename Product::Input> room;
    const auto gathered = Product::Rows::inside(room, portions.back().first_row + portions.back().rows, x.width);
    for_each_row(gathered.rows, op.matrix.columns, [&](int64_t row) {
      gathered.fill(row, [&](int64_t start) { return x.at(sources[row], start); });
    });
    x = gathered;
  }
  const int64_t strips = divide_up(outputs, kStrip);
  parallel_for(portions.size() * strips, [&](int64_t item) {
    const Portion& portion = portions[item / strips];
    Linear own = op;
    own.matrix = Product::part_of(op.matrix, portion.first_weight, outputs);
    if (op.bias) own.bias += portion.first_weight;
    multiply_piece<Product>(own, x, {item % strips * kStrip, kStrip, portion.first_row, portion.rows});
  });
}

template <class Body>
void with_product(Format format, const Body& body) {
  switch (format) {
    case Format::kFloat: return body.template operator()<FloatProduct<float>>();
    case Format::kBFloat: return body.template operator()<FloatProduct<BFloat>>();
    case Format::kHalf: return body.template operator()<FloatProduct<Half>>();
    default: return with_quantized(format, [&]<Format F> { body.template operator()<QuantizedProduct<F>>(); });
  }
}

}  // namespace

void linear(const Linear& op) {
  if (op.rows) with_product(op.matrix.format, [&]<class Product> { multiply<Product>(op); });
}

void linear_in_portions(const Linear& op, int64_t outputs, std::span<const Portion> portions, const int64_t* sources) {
  with_product(op.matrix.format, [&]<class Product> { multiply_portions<Product>(op, outputs, portions, sources); });
}

const char* instruction_set() {
#if defined(LOCKSTEP_AVX512)
  return "avx512";
#elif defined(LOCKSTEP_VNNI)
  return "avx-vnni";
#elif defined(LOCKSTEP_AVX2)
  return "avx2";
#elif defined(LOCKSTEP_NEON) && defined(__ARM_FEATURE_DOTPROD)
  return "neon-dotprod";
#elif defined(LOCKSTEP_NEON)
  return "neon";
#else
  return "generic";
#endif
}

}  // namespace lockstep
