// Objects that Python knows by number. One that is closed lives on until the calls that use it have returned.
#pragma once

#include <map>
#include <memory>
#include <mutex>

#include "tensor.h"

namespace lockstep {

template <class Object>
class Registry {
 public:
  // It is never destroyed: at exit the tensors in it may outlive the interpreter that they belong to.
  static Registry& all() {
    static Registry* registry = new Registry;
    return *registry;
  }

  int64_t open(std::shared_ptr<Object> object) {
    const std::lock_guard lock(mutex_);
    objects_[++opened_] = std::move(object);
    return opened_;
  }

  std::shared_ptr<Object> find(int64_t number, bool remove = false) {
    const std::lock_guard lock(mutex_);
    const auto found = objects_.find(number);
    require(found != objects_.end(), "number ", number, " is not open");
    return remove ? objects_.extract(found).mapped() : found->second;
  }

  void close(int64_t number) { find(number, /*remove=*/true); }

 private:
  std::mutex mutex_;
  std::map<int64_t, std::shared_ptr<Object>> objects_;
  int64_t opened_ = 0;
};

}  // namespace lockstep
