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

// Reads `streams` runs of `length` cache lines side by side, prefetching `ahead` lines on (0 leaves that to the
// hardware). Returns the sum of all words, so that no read can be left out.
extern "C" std::uint64_t read_lines(const Line* lines, std::size_t streams, std::size_t length, std::size_t ahead) {
  Words sums = {};
  for (std::size_t index = 0; index < length; ++index) {
    for (std::size_t stream = 0; stream < streams; ++stream) {
      const Line* line = lines + stream * length + index;
      if (ahead) __builtin_prefetch(line + ahead);
      for (const Words& part : line->parts) sums += part;
    }
  }
  std::uint64_t total = 0;
  for (std::size_t word = 0; word < sizeof(Words) / 8; ++word) total += sums[word];
  return total;
}
