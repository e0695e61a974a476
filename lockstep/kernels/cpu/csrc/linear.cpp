// `linear`. One item of work is a strip of 48 outputs for every row: the strip comes from memory once, and
// stays in cache while the rows pass over it in tiles.

#include <iterator>

#include "float_product.h"
#include "quantized_product.h"
#include "scratch.h"
#include "team.h"

namespace lockstep {
namespace {

constexpr int kRowsPerItem = 16;
constexpr int kRowsAhead = 6;  // Rows of outputs lie too far apart for the hardware to prefetch.

// Applies everything that follows the product to a strip's sums. `op` is a copy, so that stores cannot alias it.
void finish(const Linear op, int64_t strip, float* strip_sums) {
  const int64_t first = strip * kStrip, count = std::min<int64_t>(kStrip, op.matrix.rows - first);
  const int64_t outputs = count >> op.gated;
  for (int64_t row = 0; row < op.rows; ++row) {
    float* sums = strip_sums + row * kSumsStride;
    std::fill(sums + kStrip, sums + kSumsStride, 0.f);
    for (int i = 0; op.bias && i < count; i += kLanes)
      store(sums + i, load(sums + i) + load_some(op.bias + first + i, count - i));
    const int64_t start = (row * op.matrix.rows + first) >> op.gated;
    const int64_t ahead = (start + (kRowsAhead * op.matrix.rows >> op.gated)) * sizeof(float);
    if (row + kRowsAhead < op.rows) prefetch<kStrip * sizeof(float)>(op.out, ahead);
    if (row + kRowsAhead < op.rows && op.residual) prefetch<kStrip * sizeof(float)>(op.residual, ahead);
    for (int i = 0; i < outputs; i += kLanes) {
      Floats y;
      if (op.gated) {
        const Floats low = load(sums + 2 * i), high = load(sums + 2 * i + kLanes);
        y = activate(alternate_lanes(low, high, 0), op.activation) * alternate_lanes(low, high, 1);
      } else {
        y = activate(load(sums + i), op.activation);
      }
      if (op.softcap) y = softcap(y, op.softcap);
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

thread_local Scratch<float> strip_sums;

template <class Product>
void multiply(const Linear& op, const Product& product) {
  expect_next_matrix({op.matrix.data, product.plane_bytes(), kPlanes - is_packed(op.matrix, 0)});
  parallel_for(divide_up(op.matrix.rows, kStrip), [&op, product](int64_t strip) {
    float* sums = strip_sums.reserve(op.rows * kSumsStride);
    product.multiply(strip, sums);
    finish(op, strip, sums);
  });
}

template <class Body>
void for_each_row(int64_t rows, const Body& body) {
  parallel_for(divide_up(rows, kRowsPerItem), [&](int64_t item) {
    for (int64_t row = item * kRowsPerItem; row < std::min(rows, (item + 1) * kRowsPerItem); ++row) body(row);
  });
}

thread_local Scratch<float> normalized_rows;

template <class Number>
void dense(const Linear& op) {
  const float* x = op.x;
  if (op.norm.weight) {
    float* normalized = normalized_rows.reserve(op.rows * op.matrix.columns);
    normalize(x, op.rows, op.matrix.columns, op.norm, nullptr, normalized);
    x = normalized;
  }
  multiply(op, FloatProduct<Number>{op.matrix, x, op.rows});
}

template <int Bits>
void quantized(const Linear& op) {
  const int64_t size = op.matrix.columns, groups = divide_up(size, kGroup);
  thread_local Scratch<Group<Bits>> rounded_rows;
  Group<Bits>* rounded = rounded_rows.reserve(op.rows * groups);
  for_each_row(op.rows, [&](int64_t row) {
    const float* x = op.x + row * size;
    if (op.norm.weight) {
      float* normalized = normalized_rows.reserve(size);
      normalize_row(x, size, op.norm, normalized);
      x = normalized;
    }
    round_row<Bits>(x, size, rounded + row * groups);
  });
  multiply(op, QuantizedProduct<Bits>{op.matrix, rounded, op.rows, groups});
}

}  // namespace

void linear(const Linear& op) {
  if (op.rows == 0) return;
  switch (op.matrix.format) {
    case Format::kFloat: return dense<float>(op);
    case Format::kBFloat: return dense<BFloat>(op);
    case Format::kHalf: return dense<Half>(op);
    case Format::kInt8: return quantized<8>(op);
    case Format::kInt4: return quantized<4>(op);
  }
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

void normalize(const float* x, int64_t rows, int64_t size, const Norm& norm, const float* residual, float* out) {
  for_each_row(rows, [&](int64_t row) {
    normalize_row(x + row * size, size, norm, out + row * size);
    if (residual)
      for (int64_t i = row * size; i < (row + 1) * size; ++i) out[i] += residual[i];
  });
}

}  // namespace lockstep
