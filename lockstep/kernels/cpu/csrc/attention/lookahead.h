// Prefetches pages a little at a time, while those before them are being read.
#pragma once

#include "../tile.h"
#include "plan.h"

namespace lockstep {

class Lookahead {
 public:
  static constexpr int kStreams = 4;  // Memory serves a few long streams faster than one. This can be tuned.

  explicit Lookahead(int64_t page_bytes) : page_bytes_(page_bytes) {}

  // Queues `page_at(number)` for each of `numbers`, as streams that run side by side. There is room for two spans.
  template <class PageAt>
  void add(Range numbers, const PageAt& page_at) {
    const int64_t length = divide_up(numbers.size(), kStreams);
    for (int64_t i = 0; i < length; ++i)
      for (int stream = 0; stream < kStreams; ++stream)
        pages_[count_++] = page_at(std::min(numbers.begin + stream * length + i, numbers.end - 1));
  }

  // Prefetches the next `bytes`. What is less than a cache line for each stream waits for the next call.
  LOCKSTEP_INLINE void advance(int64_t bytes) {
    int64_t next = next_, offset = offset_;
    for (bytes += owed_; bytes >= 64 * kStreams && next < count_; bytes -= 64 * kStreams) {
      LOCKSTEP_UNROLL
      for (int stream = 0; stream < kStreams; ++stream) prefetch(pages_[next + stream], offset);
      if ((offset += 64) >= page_bytes_) offset = 0, next += kStreams;
    }
    next_ = next, offset_ = offset, owed_ = bytes;
  }

 private:
  const int64_t page_bytes_;
  int64_t count_ = 0, next_ = 0, offset_ = 0, owed_ = 0;
  const void* pages_[2 * divide_up(kSpanPages, kStreams) * kStreams];
};

}  // namespace lockstep
