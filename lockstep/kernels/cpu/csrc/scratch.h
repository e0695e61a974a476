// Working memory. A thread keeps its own between calls, so that a kernel allocates none.
#pragma once

#include <cstddef>
#include <memory>
#include <new>

namespace lockstep {

template <class Value>
class Scratch {
 public:
  // Room for `count` values, aligned to a cache line. Earlier contents may be lost.
  Value* reserve(size_t count) {
    if (count > capacity_) {
      values_.reset(static_cast<Value*>(::operator new(count * sizeof(Value), kAlignment)));
      capacity_ = count;
    }
    return values_.get();
  }

 private:
  static constexpr std::align_val_t kAlignment{64};
  struct Release {
    void operator()(Value* values) const { ::operator delete(values, kAlignment); }
  };
  std::unique_ptr<Value, Release> values_;
  size_t capacity_ = 0;
};

}  // namespace lockstep
