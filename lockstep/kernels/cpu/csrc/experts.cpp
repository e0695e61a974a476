// `experts`. The tokens' choices are sorted by expert, so that each chosen expert is read once, for all its tokens.
//
// A row of a product does not depend on the rows beside it, and a token adds up its experts from the best to the
// worst. So a token's bits do not depend on what the other tokens chose.

#include <vector>

#include "functions.h"
#include "scratch.h"
#include "team.h"

namespace lockstep {
namespace {

struct Choice {
  int64_t expert, row;  // `row` is its place among the sorted choices.
  float rank, weight;
};

thread_local Scratch<float> score_row, hidden_rows, output_rows;
thread_local Scratch<Choice> all_choices;
thread_local Scratch<int64_t> row_tokens;

void score(const float* logits, int64_t count, bool is_sigmoid, float* scores) {
  const auto logits_at = [&](int64_t i) { return load_some(logits + i, count - i, -kInfinity); };
  if (is_sigmoid) {
    for (int64_t i = 0; i < count; i += kLanes) store(scores + i, sigmoid(logits_at(i)));
    return;
  }
  Floats peaks = splat(-kInfinity);
  for (int64_t i = 0; i < count; i += kLanes) peaks = max(logits_at(i), peaks);
  const float peak = max_lane(peaks), sum = sum_of(0, count, [&](int64_t i) {
    store(scores + i, exp(logits_at(i) - peak));
    return load(scores + i);
  });
  for (int64_t i = 0; i < count; i += kLanes) store(scores + i, load(scores + i) / sum);
}

// Lists a token's best experts, best first. Of equal ones, the lower number wins. With NaN they are still distinct.
void choose(const Routing& routing, int64_t token, Choice* best) {
  float* scores = score_row.reserve(routing.experts + kLanes);
  score(routing.logits + token * routing.stride, routing.experts, routing.is_sigmoid, scores);
  for (int64_t expert = 0; expert < routing.experts; ++expert) {
    const float rank = scores[expert] + (routing.preferences ? routing.preferences[expert] : 0);
    int64_t place = std::min(expert, routing.chosen);
    for (; place > 0 && rank > best[place - 1].rank; --place)
      if (place < routing.chosen) best[place] = best[place - 1];
    if (place < routing.chosen) best[place] = {expert, 0, rank, scores[expert]};
  }
  float sum = 0;
  for (const Choice& choice : std::span(best, routing.chosen)) sum += choice.weight;
  for (Choice& choice : std::span(best, routing.chosen)) {
    if (routing.is_normalized) choice.weight /= sum + 1e-20f;
    if (routing.scales) choice.weight *= routing.scales[choice.expert];
  }
}

// Gives each choice its row, and each row its token. The result has each expert's count of rows.
std::vector<int64_t> sort_by_expert(std::span<Choice> choices, const Routing& routing, int64_t* tokens) {
  std::vector<int64_t> counts(routing.experts), next_rows(routing.experts);
  for (const Choice& choice : choices) ++counts[choice.expert];
  for (int64_t expert = 1; expert < routing.experts; ++expert)
    next_rows[expert] = next_rows[expert - 1] + counts[expert - 1];
  for (size_t i = 0; i < choices.size(); ++i) {
    choices[i].row = next_rows[choices[i].expert]++;
    tokens[choices[i].row] = i / routing.chosen;
  }
  return counts;
}

std::vector<Portion> portions_of(const Matrix& stack, const std::vector<int64_t>& counts) {
  std::vector<Portion> portions;
  for (int64_t expert = 0, row = 0, experts = counts.size(); expert < experts; row += counts[expert++])
    if (counts[expert]) portions.push_back({row, counts[expert], expert * (stack.rows / experts)});
  return portions;
}

void add_up(const Experts& op, int64_t token, std::span<const Choice> choices, const float* outputs) {
  const int64_t dim = op.up.columns, start = token * dim;
  const Floats gate = op.shared ? sigmoid(splat(op.routing.logits[(token + 1) * op.routing.stride - 1])) : Floats{};
  for (int64_t i = 0; i < dim; i += kLanes) {
    Floats sum{};
    for (const Choice& choice : choices)
      sum = fma(splat(choice.weight), load_some(outputs + choice.row * dim + i, dim - i), sum);
    if (op.shared) sum = fma(gate, load_some(op.shared + start + i, dim - i), sum);
    sum *= op.scale;
    if (op.residual) sum += load_some(op.residual + start + i, dim - i);
    store_some(op.out + start + i, dim - i, sum);
  }
}

}  // namespace

void experts(const Experts& op) {
  if (op.tokens == 0) return;
  const int64_t chosen = op.routing.chosen, rows = op.tokens * chosen, dim = op.up.columns, width = op.down.columns;
  const std::span choices(all_choices.reserve(rows), rows);
  for_each_row(op.tokens, op.routing.experts * chosen,
               [&](int64_t token) { choose(op.routing, token, &choices[token * chosen]); });
  int64_t* tokens = row_tokens.reserve(rows);
  const std::vector<int64_t> counts = sort_by_expert(choices, op.routing, tokens);

  float *hidden = hidden_rows.reserve(rows * width), *outputs = output_rows.reserve(rows * dim);
  const Linear up{.x = op.x,
                  .rows = op.tokens,
                  .matrix = op.up,
                  .norm = op.norm,
                  .bias = op.up_bias,
                  .activation = op.activation,
                  .gated = true,
                  .out = hidden,
                  .clamp = op.clamp};
  linear_in_portions(up, 2 * width, portions_of(op.up, counts), tokens);
  const Linear down{.x = hidden, .rows = rows, .matrix = op.down, .bias = op.down_bias, .out = outputs};
  linear_in_portions(down, dim, portions_of(op.down, counts), nullptr);
  for_each_row(op.tokens, dim * chosen,
               [&](int64_t token) { add_up(op, token, choices.subspan(token * chosen, chosen), outputs); });
}

}  // namespace lockstep
