// Each op checks its tensors, asks for its results and calls its kernel.

#include "checks.h"
#include "team.h"

namespace lockstep {
namespace {

void linear_op(Results& results, const Tensor& x, const Tensor& data, OptionalTensor scales, OptionalTensor extras,
               int64_t format, int64_t outputs, OptionalTensor norm_weight, OptionalTensor norm_bias, double eps,
               OptionalTensor bias, int64_t activation, bool gated, double softcap, OptionalTensor residual,
               double scale, OptionalTensor times, OptionalTensor slots, OptionalTensor table, OptionalTensor adapted,
               int64_t site) {
  const Input<float> input(x, "x", {kAny, kAny});
  const int64_t rows = x.size(0), columns = x.size(1), width = gated ? outputs / 2 : outputs;
  const Matrix matrix = checked_matrix(data, scales, extras, format, outputs, columns);
  require(!gated || outputs % 2 == 0, "a gated matrix needs an even number of rows, not ", outputs);
  require(norm_weight || !norm_bias, "norm_bias needs norm_weight");
  const Input<float> gain(norm_weight, "norm_weight", {columns}), shift(norm_bias, "norm_bias", {columns});
  const Input<float> offsets(bias, "bias", {outputs}), skip(residual, "residual", {rows, width});
  const Input<float> factors(times, "times", {rows, width});
  linear({input, rows, matrix, {gain, shift, float(eps)}, offsets, checked_activation(activation), gated,
          float(softcap), skip, results.add({rows, width}), float(scale), factors, {},
          checked_adapters(slots, table, adapted, site, rows, outputs, columns)});
}

void experts_op(Results& results, const Tensor& x, OptionalTensor norm_weight, OptionalTensor norm_bias, double eps,
                const Tensor& logits, int64_t count, int64_t chosen, bool sigmoid, bool normalized,
                OptionalTensor preferences, OptionalTensor expert_scales, const Tensor& up_data,
                OptionalTensor up_scales, OptionalTensor up_extras, int64_t up_format, int64_t up_rows,
                OptionalTensor up_bias, const Tensor& down_data, OptionalTensor down_scales,
                OptionalTensor down_extras, int64_t down_format, int64_t down_rows, OptionalTensor down_bias,
                int64_t hidden, int64_t activation, double limit, double slope, OptionalTensor shared, double scale,
                OptionalTensor residual) {
  const Input<float> input(x, "x", {kAny, kAny});
  const int64_t tokens = x.size(0), dim = x.size(1), stride = count + (shared != nullptr);
  check_size(count, "the number of experts");
  require(chosen > 0 && chosen <= count, "a token cannot choose ", chosen, " of ", count, " experts");
  const Matrix up = checked_matrix(up_data, up_scales, up_extras, up_format, up_rows, dim);
  const Matrix down = checked_matrix(down_data, down_scales, down_extras, down_format, down_rows, hidden);
  check_stack(up, count, 2 * hidden);
  check_stack(down, count, dim);
  require(norm_weight || !norm_bias, "norm_bias needs norm_weight");
  const Input<float> gain(norm_weight, "norm_weight", {dim}), shift(norm_bias, "norm_bias", {dim});
  const Input<float> scores(logits, "logits", {tokens, stride}), leanings(preferences, "preferences", {count});
  const Input<float> factors(expert_scales, "expert_scales", {count});
  const Input<float> up_offsets(up_bias, "up_bias", {up_rows}), down_offsets(down_bias, "down_bias", {down_rows});
  const Input<float> common(shared, "shared", x.shape), skip(residual, "residual", x.shape);
  experts({.x = input,
           .tokens = tokens,
           .norm = {gain, shift, float(eps)},
           .routing = {scores, stride, count, chosen, sigmoid, normalized, leanings, factors},
           .up = up,
           .down = down,
           .up_bias = up_offsets,
           .down_bias = down_offsets,
           .activation = checked_activation(activation),
           .clamp = {float(limit), float(slope)},
           .shared = common,
           .scale = float(scale),
           .residual = skip,
           .out = results.add(x.shape)});
}

// Packs or unpacks, and gives how many bytes of `data` are then empty.
void pack_op(Results& results, const Tensor& data, const Tensor& codebooks, int64_t rows, int64_t columns,
             bool packed) {
  const Matrix matrix = checked_matrix(data, nullptr, &codebooks, int(Format::kBFloat), rows, columns);
  (packed ? pack : unpack)(matrix);
  *results.add<int64_t>({}, Type::kInt64) = spare_bytes(matrix);
}

// It gives the number of rows that it wrote.
void interleave_op(Results& results, const Tensor& target, const Tensor& values, int64_t first_row, int64_t row_step) {
  char* to = static_cast<char*>(in_place(target, "the matrix", target.type, {kAny, kAny, kAny, kAny, kAny}));
  const int64_t planes = target.size(0), panels = target.size(1), rounds = target.size(2), panel_rows = target.size(3);
  const int64_t bytes = target.size(4) * size_of(target.type), width = planes * rounds * target.size(4);
  const char* from = static_cast<char*>(in_place(values, "values", target.type, {kAny, width}));
  require(planes == 1 || planes == kPlanes, "a matrix cannot have ", planes, " planes");
  require(bytes == 1 || bytes == 2 || bytes == 4, "a matrix cannot have words of ", bytes, " bytes");
  const int64_t rows = values.size(0);
  check_size(rows, "the number of rows");
  check_size(row_step, "the step between rows");
  check_index(first_row, panels * panel_rows, "the first row");
  check_index(first_row + (rows - 1) * row_step, panels * panel_rows, "the last row");
  interleave({from, rows, first_row, row_step, to, planes, panels, rounds, panel_rows, bytes});
  *results.add<int64_t>({}, Type::kInt64) = rows;
}

void quantize_op(Results& results, const Tensor& values, int64_t format, const Tensor& extreme_levels) {
  const Input<float> weights(values, "weights", {kAny, kAny}), levels(extreme_levels, "extreme_levels", {kCandidates});
  check_index(format, kFormats, "format");
  require(can_round_to(Format(format)), "weights cannot be rounded to format ", format);
  const Scheme& scheme = scheme_of(Format(format));
  const int64_t rows = values.size(0), columns = values.size(1);
  uint8_t* codes = results.add<uint8_t>({rows, 4 * scheme.words(columns)}, Type::kByte);
  uint16_t* scales = results.add<uint16_t>({rows, scheme.scales(columns)}, Type::kHalf);
  quantize({weights, rows, columns, Format(format), levels, codes, scales});
}

void norm_op(Results& results, const Tensor& x, const Tensor& weight, OptionalTensor bias, double eps,
             OptionalTensor residual, OptionalTensor factor, int64_t start, int64_t groups) {
  const Input<float> input(x, "x", {kAny, kAny}), skip(residual, "residual", x.shape);
  const Input<float> gain(weight, "weight", {kAny}), shift(bias, "bias", weight.shape), scale(factor, "factor", {1});
  const int64_t columns = x.size(1), size = weight.size(0);
  check_size(size, "the width of the weight");
  require(start >= 0 && groups > 0 && groups <= (columns - start) / size, groups, " groups of ", size,
          " columns from ", start, " on do not fit the ", columns, " of x");
  normalize({input, x.size(0), columns, start, groups, size, {gain, shift, float(eps)}, skip, factor ? scale[0] : 1,
             results.add(x.shape)});
}

void embed_op(Results& results, const Tensor& ids, const Tensor& data, OptionalTensor scales, OptionalTensor extras,
              int64_t format, int64_t rows, int64_t columns, double scale, OptionalTensor residual,
              OptionalTensor slots, OptionalTensor table, OptionalTensor adapted, int64_t site) {
  const Input<int64_t> indices(ids, "ids", {kAny});
  const Matrix matrix = checked_matrix(data, scales, extras, format, rows, columns);
  const Input<float> skip(residual, "residual", {ids.size(0), columns});
  const Adapters adapters = checked_adapters(slots, table, adapted, site, ids.size(0), columns, rows);
  float* out = results.add({ids.size(0), columns});
  for (int64_t i = 0; i < ids.size(0); ++i) {
    check_index(indices[i], rows, "the token id or position");
    embed(matrix, indices[i], scale, residual ? skip + i * columns : nullptr, out + i * columns);
  }
  adapt_embeddings(adapters, matrix, {indices + 0, size_t(ids.size(0))}, scale, out);
}

void select_op(Results& results, const Tensor& x, const Tensor& rows) {
  const Input<float> input(x, "x", {kAny, kAny});
  const Input<int64_t> indices(rows, "rows", {kAny});
  const int64_t width = x.size(1);
  float* out = results.add({rows.size(0), width});
  for (int64_t i = 0; i < rows.size(0); ++i) {
    check_index(indices[i], x.size(0), "row");
    std::copy_n(input + indices[i] * width, width, out + i * width);
  }
}

void columns_op(Results& results, const Tensor& x, int64_t start, int64_t count) {
  const Input<float> input(x, "x", {kAny, kAny});
  check_index(start, x.size(1), "the first column");
  check_index(count, x.size(1) - start + 1, "the number of columns");
  float* out = results.add({x.size(0), count});
  for (int64_t row = 0; row < x.size(0); ++row) std::copy_n(input + row * x.size(1) + start, count, out + row * count);
}

void join_op(Results& results, const Tensor& left, const Tensor& right) {
  const Input<float> first(left, "left", {kAny, kAny}), second(right, "right", {left.size(0), kAny});
  const int64_t before = left.size(1), after = right.size(1);
  float* out = results.add({left.size(0), before + after});
  for_each_row(left.size(0), before + after, [&](int64_t row) {
    std::copy_n(second + row * after, after, std::copy_n(first + row * before, before, out + row * (before + after)));
  });
}

void query_scales_op(Results& results, const Tensor& positions, int64_t period, double growth) {
  const Input<int64_t> places(positions, "positions", {kAny});
  check_size(period, "the period");
  float* out = results.add({positions.size(0)});
  for (int64_t i = 0; i < positions.size(0); ++i) out[i] = query_scale(places[i], period, growth);
}

void rotation_op(Results& results, const Tensor& positions, const Tensor& frequencies, double scale) {
  const Input<int64_t> places(positions, "positions", {kAny});
  const Input<float> rates(frequencies, "frequencies", {kAny});
  const int64_t count = frequencies.size(0);
  float* out = results.add({positions.size(0), 2 * count});
  for (int64_t i = 0; i < positions.size(0); ++i) rotation(places[i], rates, count, scale, out + i * 2 * count);
}

// Checks each token's place, and the pages from the first key that it may see to the last that it sees or writes.
void check_places(const Attention& op, int64_t tables) {
  const int64_t capacity = op.table_width * kPage, reach = op.mask ? std::min(op.mask_width, capacity) : capacity;
  int64_t table = -1, checked_from = 0, checked_to = 0;  // Neighbouring tokens mostly need the same pages.
  for (const Place& place : std::span(op.places, op.tokens)) {
    if (place.table < 0) continue;
    check_index(place.table, tables, "page table");
    check_index(place.index, capacity, "cache index");
    check_index(place.end, reach + 1, "live length");
    const int64_t first = op.window ? std::max<int64_t>(0, place.index + 1 - op.window) / kPage : 0;
    if (place.table != table || first < checked_from || first > checked_to)
      table = place.table, checked_from = checked_to = first;
    for (; checked_to < divide_up(std::max(place.end, place.index + 1), kPage); ++checked_to)
      check_index(op.tables[table * op.table_width + checked_to], op.pages, "page");
  }
}

void attention_op(Results& results, const Tensor& qkv, const Tensor& keys, const Tensor& values, const Tensor& tables,
                  int64_t layer, const Tensor& places, OptionalTensor rotation, OptionalTensor mask, int64_t queries,
                  int64_t size, double scale, int64_t window, double softcap, OptionalTensor query_norm,
                  OptionalTensor key_norm, double eps, OptionalTensor sinks, OptionalTensor query_scales, bool writes) {
  check_size(size, "the head size");
  check_size(queries, "the number of query heads");
  const bool is_int8 = keys.type == Type::kInt8;  // Then a page also has a float32 scale for each token.
  require_type(is_int8 || keys.type <= Type::kHalf, "keys must be float32, bfloat16, float16 or int8, not ", keys.type);
  require_type(values.type == keys.type, "values must be ", keys.type, " like keys, not ", values.type);
  const Format format = is_int8 ? Format::kInt8 : dense_format(keys, "keys");
  const int64_t width = divide_up(size, kPage) * kPage + is_int8 * sizeof(float);
  char* all_keys = static_cast<char*>(in_place(keys, "keys", keys.type, {kAny, kAny, kAny, kPage, width}));
  char* all_values = static_cast<char*>(in_place(values, "values", keys.type, keys.shape));
  const int32_t* all_tables = static_cast<int32_t*>(in_place(tables, "tables", Type::kInt32, {kAny, kAny}));
  const int64_t kv_heads = keys.size(1), pages = keys.size(2);
  check_index(layer, keys.size(0), "layer");
  require(kv_heads > 0 && queries % kv_heads == 0, queries, " query heads cannot share ", kv_heads, " key heads");
  require(window >= 0, "window must not be negative");

  const Input<float> heads(qkv, "qkv", {kAny, (queries + 2 * kv_heads * writes) * size});
  const int64_t tokens = qkv.size(0), rotated = rotation && rotation->shape.rank() == 2 ? rotation->size(1) : 0;
  const Input<int64_t> all_places(places, "places", {tokens, 3});
  const Input<float> turns(rotation, "rotation", {tokens, kAny});
  const Input<float> query_gain(query_norm, "query_norm", {size}), key_gain(key_norm, "key_norm", {size});
  const Input<float> sink_scores(sinks, "sinks", {queries}), factors(query_scales, "query_scales", {tokens});
  const Input<bool> visible(mask, "mask", {tokens, kAny});
  require(rotated % 2 == 0 && rotated <= size, "a rotation of width ", rotated, " does not fit heads of ", size);
  require(!mask || !tokens || mask->size(1) > 0, "a mask must have at least one column");

  const int64_t offset = layer * kv_heads * pages * kPage * width * size_of(keys.type);
  const Attention op{.qkv = heads,
                     .places = all_places.rows<Place>(),
                     .tokens = tokens,
                     .keys = all_keys + offset,
                     .values = all_values + offset,
                     .tables = all_tables,
                     .format = format,
                     .queries = queries,
                     .kv_heads = kv_heads,
                     .size = size,
                     .pages = pages,
                     .table_width = tables.size(1),
                     .rotation = turns,
                     .frequencies = rotated / 2,
                     .mask = visible,
                     .mask_width = mask ? mask->size(1) : 0,
                     .scale = float(scale),
                     .softcap = float(softcap),
                     .window = window,
                     .query_norm = {query_gain, nullptr, float(eps)},
                     .key_norm = {key_gain, nullptr, float(eps)},
                     .out = results.add({tokens, queries * size}),
                     .sinks = sink_scores,
                     .query_scales = factors,
                     .writes = writes};
  check_places(op, tables.size(0));
  attention(op);
}

void convolution_op(Results& results, const Tensor& x, const Tensor& weight, OptionalTensor bias, const Tensor& state,
                    int64_t layer, const Tensor& handovers) {
  const Input<float> weights(weight, "weight", {kAny, 1, kAny});
  const int64_t channels = weight.size(0), taps = weight.size(2);
  check_size(channels, "the number of channels");
  check_size(taps, "the number of taps");
  const Input<float> input(x, "x", {kAny, 3 * channels}), offsets(bias, "bias", {channels});
  float* all_state = static_cast<float*>(in_place(state, "state", Type::kFloat, {kAny, kAny, taps - 1, channels}));
  const int64_t tokens = x.size(0), snapshots = state.size(1);
  check_index(layer, state.size(0), "layer");
  const Input<int64_t> all_handovers(handovers, "handovers", {tokens, 2});
  check_handovers({all_handovers.rows<Handover>(), size_t(tokens)}, snapshots);
  convolution({input, all_handovers.rows<Handover>(), tokens, channels, taps, weights, offsets,
               all_state + layer * snapshots * (taps - 1) * channels, results.add({tokens, channels})});
}

void delta_rule_op(Results& results, const Tensor& x, const Tensor& weight, const Tensor& log_rates,
                   const Tensor& step_bias, const Tensor& norm_weight, double eps, int64_t key_heads, int64_t key_size,
                   const Tensor& state, int64_t layer, const Tensor& handovers) {
  const Input<float> weights(weight, "weight", {kAny, 1, kAny}), rates(log_rates, "log_rates", {kAny});
  const Input<float> offsets(step_bias, "step_bias", log_rates.shape), gain(norm_weight, "norm_weight", {kAny});
  DeltaRule op{.key_heads = key_heads,
               .value_heads = log_rates.size(0),
               .key_size = key_size,
               .value_size = norm_weight.size(0),
               .taps = weight.size(2),
               .weight = weights,
               .log_rates = rates,
               .step_bias = offsets,
               .norm = {gain, nullptr, float(eps)}};
  for (const int64_t size : {op.key_heads, op.value_heads, op.key_size, op.value_size, op.taps})
    require(size > 0 && size < 1 << 16, "head counts, head sizes and taps must be from 1 to 65535, not ", size);
  require(op.value_heads % key_heads == 0, op.value_heads, " value heads cannot share ", key_heads, " key heads");
  check_shape(weight, "weight", Type::kFloat, {op.channels(), 1, op.taps});
  const Input<float> input(x, "x", {kAny, op.x_width()});
  float* all_state = static_cast<float*>(in_place(state, "state", Type::kFloat, {kAny, kAny, op.snapshot_size()}));
  check_index(layer, state.size(0), "layer");
  const Input<int64_t> all_handovers(handovers, "handovers", {x.size(0), 2});
  op.x = input, op.tokens = x.size(0), op.handovers = all_handovers.rows<Handover>();
  check_handovers({op.handovers, size_t(op.tokens)}, state.size(1));
  op.state = all_state + layer * state.size(1) * op.snapshot_size();
  op.out = results.add({op.tokens, op.value_heads * op.value_size});
  delta_rule(op);
}

void sample_op(Results& results, const Tensor& logits, const Tensor& settings, const Tensor& counters, OptionalTensor q,
               int64_t first_token) {
  const Input<float> scores(logits, "logits", {kAny, kAny}), noise(q, "q", logits.shape);
  const int64_t rows = logits.size(0), vocab = logits.size(1);
  check_size(vocab, "the vocabulary");
  check_index(first_token, INT32_MAX, "first_token");
  const Input<float> all_settings(settings, "settings", {rows, 3});
  const Input<int64_t> all_counters(counters, "counters", {rows, 3});
  int64_t* tokens = results.add<int64_t>({rows}, Type::kInt64);
  ByMode* logprobs = results.add<ByMode>({rows, 3});
  Summary* summaries = results.add<Summary>({rows, 5});
  sample({scores, rows, vocab, all_settings.rows<Settings>(), all_counters.rows<Counters>(), noise, first_token,
          tokens, logprobs, summaries});
}

void resample_op(Results& results, const Tensor& logits, const Tensor& summary, const Tensor& rows,
                 const Tensor& settings, const Tensor& counters, OptionalTensor allowed, const Tensor& starts,
                 const Tensor& ids, const Tensor& changes) {
  const Input<float> scores(logits, "logits", {kAny, kAny}), summaries(summary, "summary", {logits.size(0), 5});
  const Input<int64_t> sources(rows, "rows", {kAny}), changed(ids, "ids", {kAny});
  const int64_t count = rows.size(0), vocab = logits.size(1);
  check_size(vocab, "the vocabulary");
  const Input<float> all_settings(settings, "settings", {count, 3}), values(changes, "changes", {ids.size(0), 3});
  const Input<int64_t> all_counters(counters, "counters", {count, 3}), firsts(starts, "starts", {count + 1});
  const void* words = allowed ? in_place(*allowed, "allowed", Type::kInt32, {count, divide_up(vocab, 32)}) : nullptr;
  require(firsts[0] == 0 && std::is_sorted(firsts + 0, firsts + count + 1) && firsts[count] <= ids.size(0),
          "starts must rise from 0 to at most the number of changes, ", ids.size(0));
  for (int64_t row = 0; row < count; ++row) check_index(sources[row], logits.size(0), "row");
  for (int64_t i = 0; i < firsts[count]; ++i) check_index(changed[i], vocab, "the token id");
  resample({scores, summaries.rows<Summary>(), sources, count, vocab, all_settings.rows<Settings>(),
            all_counters.rows<Counters>(), static_cast<const uint32_t*>(words), firsts, changed, values.rows<Change>(),
            results.add<int64_t>({count}, Type::kInt64), results.add<ByMode>({count, 3})});
}

void divergences_op(Results& results, const Tensor& logprobs) {
  const Input<float> rows(logprobs, "logprobs", {kAny, kAny});
  check_size(logprobs.size(0), "the number of rows");
  divergences(rows, logprobs.size(0), logprobs.size(1), results.add({logprobs.size(0) - 1}));
}

constexpr Op kOps[] = {
    make_op<linear_op>("cpu_linear"),
    make_op<attention_op>("cpu_attention"),
    make_op<select_op>("cpu_select"),
    make_op<norm_op>("cpu_norm"),
    make_op<embed_op>("cpu_embed"),
    make_op<rotation_op>("cpu_rotation"),
    make_op<convolution_op>("cpu_convolution"),
    make_op<experts_op>("cpu_experts"),
    make_op<delta_rule_op>("cpu_delta_rule"),
    make_op<columns_op>("cpu_columns"),
    make_op<join_op>("cpu_join"),
    make_op<query_scales_op>("cpu_query_scales"),
    make_op<sample_op, 3>("cpu_sample"),
    make_op<resample_op, 2>("cpu_resample"),
    make_op<divergences_op>("cpu_divergences"),
    make_op<quantize_op, 2>("cpu_quantize"),
    make_op<interleave_op>("cpu_interleave"),
    make_op<pack_op>("cpu_pack"),
};
static_assert(std::size(kOps) <= Op::kMostOps);

}  // namespace

std::span<const Op> all_ops() { return kOps; }

const Op& find_op(std::string_view name) {
  const Op* op = std::ranges::find(kOps, name, &Op::name);
  if (op == std::end(kOps)) refuse("ValueError", "there is no C++ op " + std::string(name));
  return *op;
}

}  // namespace lockstep
