// Turns tensors into the plain pointers that the kernels take, refusing any that a kernel could overrun.
#pragma once

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <initializer_list>
#include <optional>

#include "kernels.h"

namespace lockstep {

using at::Tensor;
using OptionalTensor = std::optional<Tensor>;

constexpr int64_t kAny = -1;

inline void check_shape(const Tensor& tensor, const char* name, at::ScalarType type, at::IntArrayRef shape) {
  TORCH_CHECK_VALUE(tensor.is_cpu() && tensor.layout() == at::kStrided, name, " must be a dense CPU tensor");
  TORCH_CHECK_TYPE(tensor.scalar_type() == type, name, " must be ", type, ", not ", tensor.scalar_type());
  const auto fits = [](int64_t expected, int64_t size) { return expected == kAny || expected == size; };
  TORCH_CHECK_VALUE(std::ranges::equal(shape, tensor.sizes(), fits), name, " must have shape ", shape,
                    " (-1 is any size), not ", tensor.sizes());
}

// Weights and caches are too large to copy, so they have to be contiguous already.
inline void* in_place(const Tensor& tensor, const char* name, at::ScalarType type, at::IntArrayRef shape) {
  check_shape(tensor, name, type, shape);
  TORCH_CHECK_VALUE(tensor.is_contiguous(), name, " must be contiguous");
  return tensor.data_ptr();
}

// A checked input, copied only if it is not contiguous. An absent one reads as null.
template <class Number>
class Input {
 public:
  Input(const Tensor& tensor, const char* name, at::IntArrayRef shape) { bind(tensor, name, shape); }
  Input(const OptionalTensor& tensor, const char* name, at::IntArrayRef shape) {
    if (tensor) bind(*tensor, name, shape);
  }

  operator const Number*() const { return data_; }

  template <class Row>
  const Row* rows() const { return reinterpret_cast<const Row*>(data_); }

 private:
  void bind(const Tensor& tensor, const char* name, at::IntArrayRef shape) {
    check_shape(tensor, name, c10::CppTypeToScalarType<Number>::value, shape);
    if (!tensor.is_contiguous()) copy_ = tensor.contiguous();
    data_ = static_cast<const Number*>((copy_.defined() ? copy_ : tensor).const_data_ptr());
  }

  Tensor copy_;
  const Number* data_ = nullptr;
};

inline Format dense_format(const Tensor& tensor, const char* name) {
  const at::ScalarType type = tensor.scalar_type();
  TORCH_CHECK_TYPE(type == at::kFloat || type == at::kBFloat16 || type == at::kHalf, name,
                   " must be float32, bfloat16 or float16, not ", type);
  return type == at::kFloat ? Format::kFloat : type == at::kHalf ? Format::kHalf : Format::kBFloat;
}

inline void check_size(int64_t size, const char* name) {
  TORCH_CHECK_VALUE(size > 0 && size <= INT32_MAX, name, " must be from 1 to 2^31 - 1, not ", size);
}

inline void check_index(int64_t index, int64_t size, const char* name) {
  TORCH_CHECK_VALUE(index >= 0 && index < size, name, " ", index, " is outside the range 0 to ", size - 1);
}

inline Matrix checked_matrix(const Tensor& data, const OptionalTensor& scales, const OptionalTensor& codebooks,
                             int64_t format, int64_t rows, int64_t columns) {
  check_index(format, int(Format::kInt4) + 1, "format");
  check_size(rows, "the number of weight rows");
  check_size(columns, "the number of weight columns");
  Matrix matrix{.format = Format(format), .rows = rows, .columns = columns};
  const int64_t strips = divide_up(rows, kStrip), panels = divide_up(rows, kPanel), groups = divide_up(columns, kGroup);
  const int bits = matrix.format == Format::kInt8 ? 8 : matrix.format == Format::kInt4 ? 4 : 0;
  TORCH_CHECK_VALUE(scales.has_value() == (bits > 0), "quantised weights have scales, and no others do");
  if (bits) {
    matrix.data = in_place(data, "weights", at::kByte, {kPlanes, panels, groups * bits / kPlanes, kPanel, 4});
    matrix.scales = in_place(*scales, "scales", at::kHalf, {1, panels, groups, kPanel, 1});
  } else {
    const int64_t words = divide_up(columns, kOctet) * kOctet;
    const at::ScalarType types[] = {at::kFloat, at::kBFloat16, at::kHalf};
    matrix.data = in_place(data, "weights", types[format], {kPlanes, strips, words / kPlanes, kStrip, 1});
  }
  if (codebooks) {
    TORCH_CHECK_TYPE(matrix.format == Format::kBFloat, "only bfloat16 weights have codebooks");
    TORCH_CHECK_VALUE(columns % kOctet == 0, "weights with codebooks need a multiple of 8 columns, not ", columns);
    constexpr int64_t kWords = sizeof(Codebook) / 4;
    matrix.codebooks = static_cast<Codebook*>(in_place(*codebooks, "codebooks", at::kInt, {strips, kWords}));
  }
  TORCH_CHECK_VALUE(reinterpret_cast<uintptr_t>(matrix.data) % 4 == 0, "weights must be aligned to 4 bytes");
  return matrix;
}

}  // namespace lockstep
