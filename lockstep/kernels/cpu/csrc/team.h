// The threads that share a kernel's work.
//
// Each calling thread has a team of its own. Unlike an OpenMP barrier, a caller never waits for a helper that
// has not started: it takes over the helper's items. A core lost to another process costs its share and no more.
#pragma once

#include <algorithm>
#include <cstdint>

namespace lockstep {

// Sets the size of the calling thread's team, itself included.
void set_team_size(int threads);
int team_size();

// Tells idle helpers what the next call is likely to read, split evenly over the team, so that memory stays
// busy between kernels. The address is only ever prefetched and need not stay valid.
struct Reads {
  const void* start;
  int64_t bytes, streams;  // So many streams of that length, one after the other, which are read side by side.
};
void expect_reads(const Reads& reads);

void run_items(int64_t count, void (*body)(const void*, int64_t), const void* context);

// Calls `body(item)` once for each item below `count`. A thread's items are mostly consecutive.
template <class Body>
void parallel_for(int64_t count, const Body& body) {
  run_items(count, [](const void* context, int64_t item) { (*static_cast<const Body*>(context))(item); }, &body);
}

// Calls `body(row)` for each row of `width` values. An item has enough of them to be worth handing to another thread.
template <class Body>
void for_each_row(int64_t rows, int64_t width, const Body& body) {
  constexpr int64_t kValuesPerItem = 4096;
  const int64_t each = kValuesPerItem / (width + 1) + 1;
  parallel_for((rows + each - 1) / each, [&](int64_t item) {
    for (int64_t row = item * each; row < std::min(rows, (item + 1) * each); ++row) body(row);
  });
}

}  // namespace lockstep
