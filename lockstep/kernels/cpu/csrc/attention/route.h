// Reads the keys and values of one span, as the two matrices of products.h. Keys are counted from the span's start.
#pragma once

#include "lookahead.h"
#include "pages.h"

namespace lockstep {

template <class Number>
class Route {
 public:
  static constexpr int kPacked = Pages<Number>::kPacked;

  // While the keys are read the values are prefetched, and after them the next span's keys. Nothing past the live
  // length is, since memory may be untouched there, and missing it is slow.
  Lookahead ahead;

  // `live` are the numbers of all the pages that the block reads, in any span.
  Route(const Pages<Number>& cache, int64_t table, int64_t head, int64_t span, Range live)
      : ahead(cache.bytes()), cache_(cache) {
    const auto keys_at = [&](int64_t number) { return cache.keys(table, number, head); };
    const Range own = live & pages_of(span);
    for (int64_t number = own.begin; number < own.end; ++number)
      keys_[number % kSpanPages] = keys_at(number), values_[number % kSpanPages] = cache.values(table, number, head);
    ahead.add(own, [&](int64_t number) { return values_[number % kSpanPages]; });
    ahead.add(live & pages_of(span + 1), keys_at);
  }

  // Memory should never be idle. So a product prefetches only a share of what it reads, and the softmax the rest.
  static constexpr int64_t during_product(int64_t numbers) { return numbers * sizeof(Number) * kProductEighths / 8; }
  int64_t during_softmax_of_a_page() const { return 2 * (cache_.bytes() - during_product(cache_.numbers())); }

  // The scales of an int8 cache, from `key` on.
  Floats key_scales(uint64_t key) const { return load(cache_.scales(keys_[key / kPage]) + key % kPage); }
  Floats value_scales(uint64_t key) const { return load(cache_.scales(values_[key / kPage]) + key % kPage); }

  // A term is a channel, and a column is a key.
  struct Keys {
    using Vector = decltype(load(std::declval<const Number*>()));
    Route& route;

    template <int Vectors, class Visit>
    LOCKSTEP_INLINE void walk(uint64_t column, Range terms, const Visit& visit) const {
      constexpr int kRun = 8;  // So many terms are read between two rounds of prefetching.
      const Number* pages[Vectors * kLanes / kPage];
      std::copy_n(route.keys_ + column / kPage, std::size(pages), pages);
      for (int64_t term = terms.begin; term < terms.end;) {
        route.ahead.advance(during_product(kRun * Vectors * kLanes));
        for (const int64_t stop = std::min(term + kRun, terms.end); term < stop; ++term)
          visit(term, [&](int i) LOCKSTEP_ALWAYS {
            return load(pages[i * kLanes / kPage] + term * kPage + i * kLanes % kPage);
          });
      }
    }
  };

  // A term is a key, and a column is a channel. Keys that a `mask` hides are left out.
  struct Values {
    using Vector = typename Keys::Vector;
    Route& route;
    const bool* mask;

    template <int Vectors, class Visit>
    LOCKSTEP_INLINE void walk(int64_t column, Range terms, const Visit& visit) const {
      constexpr uint64_t kPageTerms = kPage / kPacked;
      const int64_t width = route.cache_.width;
      for (int64_t term = terms.begin; term < terms.end;) {
        int64_t stop = std::min<int64_t>((term | (kPageTerms - 1)) + 1, terms.end);
        if (kPacked == 1 && mask) {  // With integers, a weight of 0 hides anything.
          while (term < stop && !mask[term]) ++term;
          stop = std::find(mask + term, mask + stop, false) - mask;
          if (term == stop) continue;
        }
        route.ahead.advance(during_product(kPageTerms * Vectors * kLanes));
        const Number* row = route.values_[term / kPageTerms] + term % kPageTerms * width + column;
        for (; term < stop; ++term, row += width)
          visit(term, [row](int i) LOCKSTEP_ALWAYS { return load(row + i * kLanes); });
      }
    }
  };

 private:
  static constexpr int kProductEighths = Pages<Number>::kIsInt8 ? 6 : 7;  // This can be tuned.

  const Pages<Number>& cache_;
  const Number *keys_[kSpanPages], *values_[kSpanPages];
};

}  // namespace lockstep
