// `attention`. Its parts are in attention/: start with plan.h for the items of work, and span.h for the arithmetic.
//
// Keys are cut into spans at fixed cache indices. Each span gets a softmax of its own, and spans are merged
// from first to last. One thread may do all of a block's spans or several may share them: the bits are the same.
// A span is a whole number of pages, so the bits do not depend on where those lie either.

#include "attention/span.h"

namespace lockstep {
namespace {

constexpr int kStartBytes = 32 << 10;  // So much of the first keys is prefetched before a token is decoded.

thread_local Plan latest_plan;
thread_local Scratch<Partial> all_partials;
thread_local Scratch<float> all_values;
thread_local std::vector<int64_t> spans_done;

template <class Number>
class Attender {
 public:
  Attender(const Attention& op, const Plan& plan)
      : op_(op), plan_(plan), group_(group_of(op)), pages_(op), queries_(op, pages_), spans_(op, pages_, queries_) {}

  void run() const {
    const int64_t pairs = plan_.blocks.size() * op_.kv_heads;
    if (plan_.is_independent)
      return parallel_for(pairs, [&](int64_t pair) {
        prefetch_start(block_of(pair), head_of(pair));
        queries_.prepare(block_of(pair).rows().begin / group_, head_of(pair));
        attend(block_of(pair), head_of(pair));
      });
    prepare_all();
    if (plan_.is_by_span) return attend_by_span(pairs);
    parallel_for(pairs, [&](int64_t pair) { attend(block_of(pair), head_of(pair)); });
  }

 private:
  // A pair is a block and a key head.
  const Block& block_of(int64_t pair) const { return plan_.blocks[pair % plan_.blocks.size()]; }
  int64_t head_of(int64_t pair) const { return pair / plan_.blocks.size(); }

  float* output_at(int64_t head, int64_t row) const {
    return op_.out + (row / group_ * op_.queries + head * group_ + row % group_) * op_.size;
  }

  Parts reserve_parts(int64_t rows) const {
    return {all_partials.reserve(rows), all_values.reserve(rows * pages_.width)};
  }

  // The weights have pushed the cache out to memory since the last step.
  LOCKSTEP_INLINE void prefetch_start(const Block& block, int64_t head) const {
    const int64_t table = op_.places[block.rows().begin / group_].table;
    Lookahead ahead(pages_.bytes());
    ahead.add(block.keys.in_units_of(kPage) & pages_of(block.keys.begin / kSpan),
              [&](int64_t number) { return pages_.keys(table, number, head); });
    ahead.advance(kStartBytes);
  }

  void prepare_all() const {
    const int64_t runs = divide_up(op_.tokens, kPage);
    parallel_for(op_.kv_heads * runs, [&](int64_t item) {
      const int64_t head = item / runs, first = item % runs * kPage;
      for (int64_t token = first; token < std::min(op_.tokens, first + kPage); ++token) {
        if (token + 2 < op_.tokens) queries_.prefetch_projections(token + 2, head);
        if (op_.places[token].table >= 0) queries_.prepare(token, head);
        else std::fill_n(output_at(head, token * group_), group_ * op_.size, 0.f);
      }
    });
  }

  // Makes a block's outputs from its spans, whose parts `parts_of(span)` gives.
  template <class PartsOf>
  void merge_spans(const Block& block, int64_t head, const PartsOf& parts_of) const {
    const Range rows = block.rows();
    Partial totals[kMostTiles * kTileRows];
    for (int64_t span = block.spans().begin; span < block.spans().end; ++span) {
      const Parts parts = parts_of(span);
      for (int64_t i = 0; i < rows.size(); ++i)
        merge(totals[i], output_at(head, rows.begin + i), parts.partials[i], parts.values + i * pages_.width, op_.size);
    }
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const float* sink = op_.sinks ? op_.sinks + head * group_ + row % group_ : nullptr;
      divide(totals[row - rows.begin], output_at(head, row), op_.size, sink);
    }
  }

  void attend(const Block& block, int64_t head) const {
    const Parts parts = reserve_parts(block.rows().size());
    for (int64_t row = block.rows().begin; row < block.rows().end; ++row)
      prefetch_range(output_at(head, row), op_.size * sizeof(float));
    merge_spans(block, head, [&](int64_t span) { return spans_.attend(block, head, span, parts), parts; });
  }

  // This serves a few queries on a long context. The thread that ends a pair's last item merges them all.
  void attend_by_span(int64_t pairs) const {
    const int64_t spans = plan_.most_spans, rows = plan_.most_rows;
    const Parts all = reserve_parts(pairs * spans * rows);
    spans_done.assign(pairs, 0);
    parallel_for(pairs * spans, [&, done = spans_done.data()](int64_t item) {
      const int64_t pair = item / spans, first = block_of(pair).spans().begin;
      const auto parts_of = [&](int64_t span) {
        const int64_t row = (pair * spans + span - first) * rows;
        return Parts{all.partials + row, all.values + row * pages_.width};
      };
      spans_.attend(block_of(pair), head_of(pair), first + item % spans, parts_of(first + item % spans));
      if (__atomic_add_fetch(done + pair, 1, __ATOMIC_ACQ_REL) == spans)
        merge_spans(block_of(pair), head_of(pair), parts_of);
    });
  }

  const Attention& op_;
  const Plan& plan_;
  const int64_t group_;
  const Pages<Number> pages_;
  const Queries<Number> queries_;
  const SpanAttender<Number> spans_;
};

}  // namespace

void attention(const Attention& op) {
  Plan& plan = latest_plan;
  plan.make(op);
  if (op.format == Format::kFloat) Attender<float>(op, plan).run();
  else if (op.format == Format::kBFloat) Attender<BFloat>(op, plan).run();
  else if (op.format == Format::kHalf) Attender<Half>(op, plan).run();
  else Attender<BytePair>(op, plan).run();
}

}  // namespace lockstep
