// The little that an op needs to know about a tensor. Nothing here depends on PyTorch.
#pragma once

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <stdexcept>
#include <string>

namespace lockstep {

enum class Type { kFloat, kBFloat, kHalf, kInt64, kInt32, kByte, kBool, kInt8, kOther };

constexpr int64_t size_of(Type type) {
  constexpr int64_t sizes[] = {4, 2, 2, 8, 4, 1, 1, 1, 0};
  return sizes[int(type)];
}

// `call` in kernels/library.py raises this in Python as an error of the type that `kind` names.
[[noreturn, gnu::noinline]] inline void refuse(const char* kind, const std::string& message) {
  throw std::invalid_argument(kind + (": " + message));
}

// Sizes, or strides.
class Shape {
 public:
  static constexpr size_t kMostDimensions = 5;

  Shape() = default;
  Shape(std::initializer_list<int64_t> sizes) : Shape(std::span(sizes.begin(), sizes.size())) {}
  explicit Shape(std::span<const int64_t> sizes) : rank_(sizes.size()) {
    if (sizes.size() > kMostDimensions) refuse("ValueError", "no op takes a tensor of more than 5 dimensions");
    std::copy(sizes.begin(), sizes.end(), sizes_);
  }

  int rank() const { return rank_; }
  const int64_t* begin() const { return sizes_; }
  const int64_t* end() const { return sizes_ + rank_; }
  int64_t operator[](int dimension) const { return sizes_[dimension]; }

  int64_t count() const {
    int64_t count = 1;
    for (const int64_t size : *this) count *= size;
    return count;
  }

  Shape contiguous_strides() const {
    Shape strides = *this;
    for (int64_t dimension = rank_ - 1, stride = 1; dimension >= 0; --dimension) {
      strides.sizes_[dimension] = stride;
      stride *= std::max<int64_t>(sizes_[dimension], 1);
    }
    return strides;
  }

 private:
  int64_t sizes_[kMostDimensions] = {};
  int rank_ = 0;
};

// A view of memory that someone else owns.
struct Tensor {
  void* data;
  Type type;
  Shape shape;
  Shape strides = {};  // A contiguous tensor has none.

  bool is_contiguous() const { return strides.rank() == 0; }
  int64_t size(int dimension) const { return shape[dimension]; }
  int64_t bytes() const { return shape.count() * size_of(type); }
};

inline std::string to_text(const char* text) { return text; }
inline std::string to_text(const std::string& text) { return text; }
inline std::string to_text(int64_t number) { return std::to_string(number); }

inline std::string to_text(Type type) {
  constexpr const char* names[] = {"float32", "bfloat16", "float16", "int64", "int32",
                                   "uint8",   "bool",     "int8",    "another type"};
  return names[int(type)];
}

inline std::string to_text(const Shape& shape) {
  std::string text;
  for (const int64_t size : shape) text += (text.empty() ? "" : ", ") + to_text(size);
  return "[" + text + "]";
}

template <class... Parts>
[[gnu::noinline, gnu::cold]] std::string join(Parts... parts) { return (to_text(parts) + ...); }

// Unless `holds`, these refuse with the parts as a message.

template <class... Parts>
[[gnu::always_inline]] inline void require(bool holds, const Parts&... parts) {
  if (!holds) refuse("ValueError", join(parts...));
}

template <class... Parts>
[[gnu::always_inline]] inline void require_type(bool holds, const Parts&... parts) {
  if (!holds) refuse("TypeError", join(parts...));
}

}  // namespace lockstep
