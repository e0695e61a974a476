// Reads memory as fast as it can. Which stream count and prefetch distance do so depends on the processor.

#include <cstddef>
#include <cstdint>

// One register wide: a compiler keeps a wider vector in memory, and then it is the loop that gets measured.
#if defined(__AVX512F__)
using Words = std::uint64_t __attribute__((vector_size(64)));
#elif defined(__AVX2__)
using Words = std::uint64_t __attribute__((vector_size(32)));
#else
using Words = std::uint64_t __attribute__((vector_size(16)));
#endif

struct Line {
  Words parts[64 / sizeof(Words)];
};

template <std::size_t Streams, bool Prefetches>
std::uint64_t read(const Line* lines, std::size_t length, std::size_t ahead) {
  Words sums = {};
  for (const Line* first = lines; first < lines + length; ++first) {
#pragma GCC unroll 16
    for (std::size_t stream = 0; stream < Streams; ++stream) {
      const Line* line = first + stream * length;
      if (Prefetches) __builtin_prefetch(line + ahead);
      for (const Words& part : line->parts) sums += part;
    }
  }
  std::uint64_t total = 0;
  for (std::size_t word = 0; word < sizeof(Words) / 8; ++word) total += sums[word];
  return total;
}

template <std::size_t Most>
std::uint64_t read_streams(const Line* lines, std::size_t streams, std::size_t length, std::size_t ahead) {
  if constexpr (Most > 1) {
    if (streams < Most) return read_streams<Most - 1>(lines, streams, length, ahead);
  }
  return ahead ? read<Most, true>(lines, length, ahead) : read<Most, false>(lines, length, ahead);
}

// Reads up to 12 runs of `length` cache lines side by side, prefetching `ahead` lines on (0 leaves that to the
// hardware). Returns the sum of all words, so that no read can be left out.
extern "C" std::uint64_t read_lines(const Line* lines, std::size_t streams, std::size_t length, std::size_t ahead) {
  return read_streams<12>(lines, streams, length, ahead);
}
