// Turns tensors into the plain pointers that the kernels take, refusing any that a kernel could overrun.
#pragma once

#include "kernels.h"
#include "scratch.h"
#include "signatures.h"

namespace lockstep {

constexpr int64_t kAny = -1;

inline void check_shape(const Tensor& tensor, const char* name, Type type, const Shape& shape) {
  require_type(tensor.type == type, name, " must be ", type, ", not ", tensor.type);
  const auto fits = [](int64_t expected, int64_t size) { return expected == kAny || expected == size; };
  require(std::ranges::equal(shape, tensor.shape, fits), name, " must have shape ", shape, " (-1 is any size), not ",
          tensor.shape);
}

// Weights and caches are too large to copy, so they have to be contiguous already.
inline void* in_place(const Tensor& tensor, const char* name, Type type, const Shape& shape) {
  check_shape(tensor, name, type, shape);
  require(tensor.is_contiguous(), name, " must be contiguous");
  return tensor.data;
}

// A checked input, copied only if it is not contiguous. An absent one reads as null.
template <class Number>
class Input {
 public:
  Input(const Tensor& tensor, const char* name, const Shape& shape) : Input(&tensor, name, shape) {}
  Input(OptionalTensor tensor, const char* name, const Shape& shape) {
    if (!tensor) return;
    check_shape(*tensor, name, kType, shape);
    data_ = static_cast<const Number*>(tensor->data);
    if (tensor->is_contiguous()) return;
    Number* end = copy_.reserve(tensor->shape.count());
    gather(*tensor, 0, std::exchange(data_, end), end);
  }

  operator const Number*() const { return data_; }

  template <class Row>
  const Row* rows() const { return reinterpret_cast<const Row*>(data_); }

 private:
  static constexpr Type kType = std::is_same_v<Number, float>  ? Type::kFloat
                                : std::is_same_v<Number, bool> ? Type::kBool
                                                               : Type::kInt64;

  static void gather(const Tensor& tensor, int dimension, const Number* source, Number*& end) {
    for (int64_t i = 0; i < tensor.size(dimension); ++i) {
      const Number* part = source + i * tensor.strides[dimension];
      if (dimension + 1 < tensor.shape.rank()) gather(tensor, dimension + 1, part, end);
      else *end++ = *part;
    }
  }

  Scratch<Number> copy_;
  const Number* data_ = nullptr;
};

// The dense formats and their types are in the same order.
inline Format dense_format(const Tensor& tensor, const char* name) {
  require_type(tensor.type <= Type::kHalf, name, " must be float32, bfloat16 or float16, not ", tensor.type);
  return Format(tensor.type);
}

inline void check_size(int64_t size, const char* name) {
  require(size > 0 && size <= INT32_MAX, name, " must be from 1 to 2^31 - 1, not ", size);
}

inline void check_index(int64_t index, int64_t size, const char* name) {
  require(index >= 0 && index < size, name, " ", index, " is outside the range 0 to ", size - 1);
}

inline Activation checked_activation(int64_t activation) {
  check_index(activation, int(Activation::kSigmoid) + 1, "activation");
  return Activation(activation);
}

inline void check_handovers(std::span<const Handover> handovers, int64_t snapshots) {
  for (const Handover& handover : handovers) {
    if (handover.read != Handover::kNone && handover.read != Handover::kZeros)
      check_index(handover.read, snapshots, "snapshot");
    if (handover.write != Handover::kNone) check_index(handover.write, snapshots, "snapshot");
  }
}

inline void check_quantized(Matrix& matrix, const Tensor& data, const Tensor& scales, OptionalTensor steps) {
  const Scheme& scheme = scheme_of(matrix.format);
  const int64_t panels = divide_up(matrix.rows, kPanel), columns = matrix.columns;
  const Type scale_type = scheme.scaling == Scaling::kPowers ? Type::kByte : Type::kHalf;
  require(scheme.has_steps() || !steps, "this format has neither steps nor codebooks");
  require(!scheme.has_steps() || steps, "this format needs steps");
  const int64_t rounds = divide_up(scheme.words(columns), kPlanes);
  matrix.data = in_place(data, "weights", Type::kByte, {kPlanes, panels, rounds, kPanel, 4});
  matrix.scales = in_place(scales, "scales", scale_type, {1, panels, scheme.scales(columns), kPanel, 1});
  if (!steps) return;
  const Shape shape{1, panels, scheme.steps(columns), kPanel, 1};
  matrix.steps = static_cast<int8_t*>(in_place(*steps, "steps", Type::kInt8, shape));
}

inline void check_dense(Matrix& matrix, const Tensor& data, OptionalTensor codebooks) {
  const int64_t strips = divide_up(matrix.rows, kStrip), words = divide_up(matrix.columns, kOctet) * kOctet;
  matrix.data = in_place(data, "weights", Type(matrix.format), {kPlanes, strips, words / kPlanes, kStrip, 1});
  if (!codebooks) return;
  require_type(matrix.format == Format::kBFloat, "only bfloat16 weights have codebooks");
  require(matrix.columns % kOctet == 0, "weights with codebooks need a multiple of 8 columns, not ", matrix.columns);
  constexpr int64_t kWords = sizeof(Codebook) / 4;
  matrix.codebooks = static_cast<Codebook*>(in_place(*codebooks, "codebooks", Type::kInt32, {strips, kWords}));
}

// `extras` are the steps of quantised weights, or the codebooks of packed ones.
inline Matrix checked_matrix(const Tensor& data, OptionalTensor scales, OptionalTensor extras, int64_t format,
                             int64_t rows, int64_t columns) {
  check_index(format, kFormats, "format");
  check_size(rows, "the number of weight rows");
  check_size(columns, "the number of weight columns");
  Matrix matrix{.format = Format(format), .rows = rows, .columns = columns};
  require((scales != nullptr) == is_quantized(matrix.format), "quantised weights have scales, and no others do");
  if (scales) check_quantized(matrix, data, *scales, extras);
  else check_dense(matrix, data, extras);
  require(reinterpret_cast<uintptr_t>(matrix.data) % 4 == 0, "weights must be aligned to 4 bytes");
  return matrix;
}

inline void check_term(const Term& term, int64_t bytes, int64_t outputs, int64_t columns) {
  require(term.inputs == columns, "an adapter takes ", term.inputs, " inputs, not ", columns);
  check_index(term.rank, 1 << 16, "an adapter's rank");
  check_index(term.format, int(Format::kHalf) + 1, "an adapter's format");
  require(term.step == 1 || term.step == 2, "an adapter's step must be 1 or 2, not ", term.step);
  check_index(term.first_panel, divide_up(outputs, kPanel), "an adapter's first panel");
  check_index(term.panels, divide_up(outputs, kPanel) - term.first_panel + 1, "an adapter's number of panels");
  require(term.offset >= 0 && term.offset % 4 == 0 && term.offset <= bytes - term.bytes_before(term.panels),
          "an adapter's weights at offset ", term.offset, " are not aligned, or not inside the ", bytes, " bytes");
}

// Only the terms that some row uses are checked, so a pass without adapters reads none.
inline Adapters checked_adapters(OptionalTensor slots, OptionalTensor table, OptionalTensor weights, int64_t site,
                                 int64_t rows, int64_t outputs, int64_t columns) {
  require(!slots == !table && !slots == !weights, "adapters need their slots, their table and their weights");
  if (!slots) return {};
  const auto* of_rows = static_cast<int64_t*>(in_place(*slots, "slots", Type::kInt64, {rows}));
  const auto* terms = static_cast<Term*>(in_place(*table, "table", Type::kInt64, {kAny, kAny, kAny, sizeof(Term) / 8}));
  const auto* bytes = static_cast<char*>(in_place(*weights, "adapters' weights", Type::kByte, {kAny}));
  require(reinterpret_cast<uintptr_t>(bytes) % 4 == 0, "adapters' weights must be aligned to 4 bytes");
  check_index(site, table->size(1), "site");
  Adapters adapters{nullptr, terms + site * table->size(2), table->size(2), table->size(1) * table->size(2), bytes};
  adapters.has_next = site + 1 < table->size(1);
  for (int64_t row = 0; row < rows; ++row) {
    if (of_rows[row] == -1 || (row && of_rows[row] == of_rows[row - 1])) continue;
    check_index(of_rows[row], table->size(0), "slot");
    for (const Term& term : adapters.terms_of(of_rows[row]))
      if (term.rank) check_term(term, weights->size(0), outputs, columns);
    adapters.slots = of_rows;
  }
  return adapters;
}

// Each of a stack's `count` matrices has to hold `rows` rows, and to start a panel.
inline void check_stack(const Matrix& stack, int64_t count, int64_t rows) {
  const int64_t panel = stack.scales ? kPanel : kStrip;
  require(stack.rows % (count * panel) == 0 && stack.rows / count >= rows, "a stack of ", stack.rows,
          " rows cannot hold ", count, " matrices of ", rows, " rows in panels of ", panel);
}

}  // namespace lockstep
