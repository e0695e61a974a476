#include "team.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <memory>
#include <new>
#include <thread>
#include <vector>

namespace lockstep {
namespace {

using Clock = std::chrono::steady_clock;

// Long enough to span the Python between two steps, since waking a thread costs tens of microseconds.
constexpr auto kSpinBeforeSleep = std::chrono::microseconds(1000);
constexpr int kSpinsBeforeYield = 512;
constexpr int64_t kMostBytesAhead = 64 << 10;  // It is for one stream. A small L2 cache holds four times this.

inline void relax(int spins) {
  if (spins % kSpinsBeforeYield == 0) std::this_thread::yield();
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// The items left to one thread. It takes them from the front, and threads that have run out from the back.
class alignas(128) Share {
 public:
  void assign(uint64_t begin, uint64_t end) { range_.store(end << 32 | begin, std::memory_order_release); }

  // An item, or -1.
  int64_t take(bool from_front) {
    uint64_t range = range_.load(std::memory_order_relaxed);
    while (uint32_t(range) < range >> 32) {
      const uint64_t rest = from_front ? range + 1 : range - (uint64_t{1} << 32);
      if (range_.compare_exchange_weak(range, rest, std::memory_order_acquire, std::memory_order_relaxed))
        return from_front ? uint32_t(range) : rest >> 32;
    }
    return -1;
  }

 private:
  std::atomic<uint64_t> range_{0};
};

class Team {
 public:
  explicit Team(int size) : shares_(size) {}

  int size() const { return shares_.size(); }

  void run(int64_t count, void (*body)(const void*, int64_t), const void* context) {
    body_ = body;
    context_ = context;
    unfinished_.store(count, std::memory_order_relaxed);
    for (int member = 0; member < size(); ++member)
      shares_[member].assign(count * member / size(), count * (member + 1) / size());
    announce();
    work(0);
    for (int spins = 1; unfinished_.load(std::memory_order_acquire); ++spins) relax(spins);
    if (out_of_memory_.load(std::memory_order_relaxed) && out_of_memory_.exchange(false)) throw std::bad_alloc();
  }

  void serve(int member) {
    while (true) {
      const uint32_t round = round_.load();
      if (dismissed_.load()) return;
      work(member);
      read_ahead(member, round);
      wait_after(round);
    }
  }

  void expect(const Reads& reads) {
    expected_start_.store(reinterpret_cast<uintptr_t>(reads.start), std::memory_order_relaxed);
    expected_bytes_.store(reads.bytes, std::memory_order_relaxed);
    expected_streams_.store(reads.streams, std::memory_order_relaxed);
  }

  void dismiss() {
    dismissed_ = true;
    announce();
  }

 private:
  void announce() {
    ++round_;
    round_.notify_all();
  }

  // `body_` is read only while holding an item: until that is finished, `run` cannot return and replace it.
  void work(int member) {
    int64_t finished = 0;
    for (int offset = 0; offset < size(); ++offset) {
      Share& share = shares_[(member + offset) % size()];
      for (int64_t item; (item = share.take(offset == 0)) >= 0; ++finished) {
        try {
          body_(context_, item);
        } catch (const std::bad_alloc&) {
          out_of_memory_ = true;
        }
      }
    }
    if (finished) unfinished_.fetch_sub(finished, std::memory_order_release);
  }

  void read_ahead(int member, uint32_t round) const {
    const int64_t bytes = expected_bytes_.load(std::memory_order_relaxed), share = bytes / size();
    const int64_t streams = expected_streams_.load(std::memory_order_relaxed);
    const uintptr_t start = expected_start_.load(std::memory_order_relaxed) + share * member;
    const uintptr_t end = start + std::min(share, kMostBytesAhead);
    for (uintptr_t line = start; line < end && round_.load(std::memory_order_relaxed) == round; line += 64)
      for (int64_t stream = 0; stream < streams; ++stream)
        __builtin_prefetch(reinterpret_cast<const void*>(line + stream * bytes), 0, 2);
  }

  void wait_after(uint32_t round) const {
    const auto deadline = Clock::now() + kSpinBeforeSleep;
    for (int spins = 1; round_.load(std::memory_order_relaxed) == round; ++spins) {
      if (spins % kSpinsBeforeYield == 0 && Clock::now() > deadline) return round_.wait(round);
      relax(spins);
    }
  }

  std::vector<Share> shares_;
  alignas(128) std::atomic<uint32_t> round_{0};
  void (*body_)(const void*, int64_t) = nullptr;
  const void* context_ = nullptr;
  std::atomic<uintptr_t> expected_start_{0};
  std::atomic<int64_t> expected_bytes_{0}, expected_streams_{0};
  std::atomic<bool> dismissed_{false}, out_of_memory_{false};
  alignas(128) std::atomic<int64_t> unfinished_{0};
};

// Helpers are detached and share ownership of their team. Nothing waits for them, so that exit cannot hang,
// and a forked child, which has lost them, does the work alone.
struct Leader {
  std::shared_ptr<Team> team;
  ~Leader() {
    if (team) team->dismiss();
  }
};

thread_local Leader leader;

}  // namespace

void set_team_size(int threads) {
  if (threads == team_size()) return;
  if (leader.team) leader.team->dismiss();
  leader.team = threads > 1 ? std::make_shared<Team>(threads) : nullptr;
  for (int member = 1; member < threads; ++member)
    std::thread([team = leader.team, member] { team->serve(member); }).detach();
}

int team_size() { return leader.team ? leader.team->size() : 1; }

void expect_reads(const Reads& reads) {
  if (leader.team) leader.team->expect(reads);
}

void run_items(int64_t count, void (*body)(const void*, int64_t), const void* context) {
  if (count > 1 && leader.team) return leader.team->run(count, body, context);
  for (int64_t item = 0; item < count; ++item) body(context, item);
}

}  // namespace lockstep
