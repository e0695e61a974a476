// Memory that a product prefetches a little at a time, for the work that follows it.
//
// A core has room for only a few lines in flight. Asked for all at once, most of them would be dropped or waited for.
#pragma once

#include "tile.h"

namespace lockstep {

class Errands {
 public:
  // The latest range is fetched first. Its address need not be valid.
  void add(uintptr_t start, uint64_t bytes) {
    if (count_ < kMost) ranges_[count_++] = {start, start + bytes};
  }

  // Prefetches the next few lines.
  LOCKSTEP_INLINE void run() {
    if (!count_) return;
    auto& [next, end] = ranges_[count_ - 1];
    prefetch<kBytesAtOnce>(reinterpret_cast<const void*>(next), 0);
    if ((next += kBytesAtOnce) >= end) --count_;
  }

 private:
  static constexpr int kMost = 32, kBytesAtOnce = 256;

  struct {
    uintptr_t next, end;
  } ranges_[kMost];
  int count_ = 0;
};

}  // namespace lockstep
