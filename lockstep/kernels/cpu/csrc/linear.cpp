// `linear`. One item of work is a strip of 48 outputs for every row: the strip comes from memory once, and
// stays in cache while the rows pass over it in tiles.

#include <iterator>
#include <type_traits>

#include "float_product.h"
#include "quantized_product.h"
#include "rotation.h"
#include "scratch.h"
#include "team.h"

namespace lockstep {
namespace {

constexpr int kRowsAhead = 6;  // Rows of outputs lie too far apart for the hardware to prefetch.

LOCKSTEP_INLINE Floats clamped_gate(Floats gate, Floats value, Clamp clamp) {
  gate = min(splat(clamp.limit), gate);
  return gate * sigmoid(gate * clamp.slope) * (min(splat(clamp.limit), max(splat(-clamp.limit), value)) + 1);
}

// Applies everything that follows the product to a strip's sums. `op` is a copy, so that stores cannot alias it.
void finish(const Linear op, int64_t strip, float* strip_sums) {
  const int64_t first = strip * kStrip, count = std::min<int64_t>(kStrip, op.matrix.rows - first);
  const int64_t outputs = count >> op.gated;
  for (int64_t row = 0; row < op.rows; ++row) {
    float* sums = strip_sums + row * kSumsStride;
    std::fill(sums + kStrip, sums + kSumsStride, 0.f);
    if (count < kStrip) std::fill(sums + count, sums + kStrip, 0.f);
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

thread_local Scratch<float> strip_sums, normalized_rows;

// The rows of `op.x`, normalised, in the form that the product takes.
template <class Product>
const typename Product::Input* prepare(const Linear& op) {
  const int64_t size = op.matrix.columns;
  if constexpr (std::is_same_v<typename Product::Input, float>) {
    if (!op.norm.weight) return op.x;
    float* normalized = normalized_rows.reserve(op.rows * size);
    for_each_row(op.rows, [&](int64_t row) {
      normalize_row(op.x + row * size, size, op.norm, normalized + row * size);
    });
    return normalized;
  } else {
    thread_local Scratch<typename Product::Input> rounded_rows;
    const Scheme& scheme = scheme_of(op.matrix.format);
    const int64_t groups = scheme.groups(size);
    auto* rounded = rounded_rows.reserve(op.rows * groups);
    for_each_row(op.rows, [&](int64_t row) {
      const float* x = op.x + row * size;
      float* room = normalized_rows.reserve(scheme.padded(size));
      if (op.norm.weight) normalize_row(x, size, op.norm, room);
      x = as_stored(op.norm.weight ? room : x, size, scheme, room);
      round_row(x, groups, offset_of(scheme), rounded + row * groups);
    });
    return rounded;
  }
}

template <class Product>
[[gnu::noinline]] void multiply_strip(const Linear& op, const typename Product::Input* inputs, int64_t strip) {
  float* sums = strip_sums.reserve(op.rows * kSumsStride);
  Product{op.matrix, inputs, op.rows}.multiply(strip, sums);
  finish(op, strip, sums);
}

template <class Product>
void multiply(const Linear& op) {
  const auto* inputs = prepare<Product>(op);
  const int64_t plane_bytes = Product{op.matrix, inputs, op.rows}.plane_bytes();
  expect_next_matrix({op.matrix.data, plane_bytes, kPlanes - is_packed(op.matrix, 0)});
  parallel_for(divide_up(op.matrix.rows, kStrip), [&](int64_t strip) { multiply_strip<Product>(op, inputs, strip); });
}

template <class Product>
void multiply_portions(const Linear& op, int64_t outputs, std::span<const Portion> portions, const int64_t* sources) {
  const auto* inputs = prepare<Product>(op);
  const int64_t width = Product::inputs_in(op.matrix.columns), strips = divide_up(outputs, kStrip);
  if (sources) {
    thread_local Scratch<typename Product::Input> gathered_rows;
    const int64_t rows = portions.back().first_row + portions.back().rows;
    auto* gathered = gathered_rows.reserve(rows * width);
    for_each_row(rows, [&](int64_t row) { std::copy_n(inputs + sources[row] * width, width, gathered + row * width); });
    inputs = gathered;
  }
  parallel_for(portions.size() * strips, [&](int64_t item) {
    const Portion& portion = portions[item / strips];
    Linear own = op;
    own.rows = portion.rows;
    own.matrix = Product::part_of(op.matrix, portion.first_weight, outputs);
    own.out += portion.first_row * (outputs >> op.gated);
    if (op.bias) own.bias += portion.first_weight;
    multiply_strip<Product>(own, inputs + portion.first_row * width, item % strips);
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
