// The kernels as PyTorch operators. Their schemas are in the Python modules.

#include <ATen/EmptyTensor.h>
#include <ATen/Parallel.h>
#include <torch/library.h>

#include <span>

#include "checks.h"
#include "package.h"
#include "shims.h"
#include "team.h"

namespace lockstep {
namespace {

thread_local bool team_size_is_set = false;

void set_threads(int64_t threads) {
  TORCH_CHECK_VALUE(threads >= 1 && threads <= 1024, "threads must be from 1 to 1024, not ", threads);
  set_team_size(threads);
  team_size_is_set = true;
}

// A thread that has not asked for a count of its own follows PyTorch's.
void ready_team() {
  if (!team_size_is_set) set_team_size(at::get_num_threads());
}

Tensor empty(at::IntArrayRef shape, at::ScalarType type = at::kFloat) { return at::detail::empty_cpu(shape, type); }
float* floats(const Tensor& tensor) { return static_cast<float*>(tensor.data_ptr()); }

Tensor linear_op(const Tensor& x, const Tensor& data, const OptionalTensor& scales, const OptionalTensor& codebooks,
                 int64_t format, int64_t outputs, const OptionalTensor& norm_weight, const OptionalTensor& norm_bias,
                 double eps, const OptionalTensor& bias, int64_t activation, bool gated, double softcap,
                 const OptionalTensor& residual) {
  const Input<float> input(x, "x", {kAny, kAny});
  const int64_t rows = x.size(0), columns = x.size(1), width = gated ? outputs / 2 : outputs;
  const Matrix matrix = checked_matrix(data, scales, codebooks, format, outputs, columns);
  TORCH_CHECK_VALUE(!gated || outputs % 2 == 0, "a gated matrix needs an even number of rows, not ", outputs);
  check_index(activation, int(Activation::kSilu) + 1, "activation");
  TORCH_CHECK_VALUE(norm_weight || !norm_bias, "norm_bias needs norm_weight");
  const Input<float> gain(norm_weight, "norm_weight", {columns}), shift(norm_bias, "norm_bias", {columns});
  const Input<float> offsets(bias, "bias", {outputs}), skip(residual, "residual", {rows, width});
  const Tensor out = empty({rows, width});
  ready_team();
  linear({input, rows, matrix, {gain, shift, float(eps)}, offsets, Activation(activation), gated, float(softcap), skip,
          floats(out)});
  return out;
}

// Packs or unpacks, and returns how many bytes of `data` are then empty.
int64_t pack_op(const Tensor& data, const Tensor& codebooks, int64_t rows, int64_t columns, bool packed) {
  const Matrix matrix = checked_matrix(data, std::nullopt, codebooks, int(Format::kBFloat), rows, columns);
  ready_team();
  (packed ? pack : unpack)(matrix);
  return spare_bytes(matrix);
}

Tensor norm_op(const Tensor& x, const Tensor& weight, const OptionalTensor& bias, double eps,
               const OptionalTensor& residual) {
  const Input<float> input(x, "x", {kAny, kAny}), skip(residual, "residual", x.sizes());
  const Input<float> gain(weight, "weight", {x.size(1)}), shift(bias, "bias", {x.size(1)});
  check_size(x.size(1), "the width of x");
  const Tensor out = empty(x.sizes());
  ready_team();
  normalize(input, x.size(0), x.size(1), {gain, shift, float(eps)}, skip, floats(out));
  return out;
}

Tensor embed_op(const Tensor& ids, const Tensor& data, const OptionalTensor& scales, const OptionalTensor& codebooks,
                int64_t format, int64_t rows, int64_t columns, double scale, const OptionalTensor& residual) {
  const Input<int64_t> indices(ids, "ids", {kAny});
  const Matrix matrix = checked_matrix(data, scales, codebooks, format, rows, columns);
  const Input<float> skip(residual, "residual", {ids.size(0), columns});
  const Tensor out = empty({ids.size(0), columns});
  for (int64_t i = 0; i < ids.size(0); ++i) {
    check_index(indices[i], rows, "the token id or position");
    embed(matrix, indices[i], scale, residual ? skip + i * columns : nullptr, floats(out) + i * columns);
  }
  return out;
}

Tensor select_op(const Tensor& x, const Tensor& rows) {
  const Input<float> input(x, "x", {kAny, kAny});
  const Input<int64_t> indices(rows, "rows", {kAny});
  const int64_t width = x.size(1);
  const Tensor out = empty({rows.size(0), width});
  for (int64_t i = 0; i < rows.size(0); ++i) {
    check_index(indices[i], x.size(0), "row");
    std::copy_n(input + indices[i] * width, width, floats(out) + i * width);
  }
  return out;
}

Tensor rotation_op(const Tensor& positions, const Tensor& frequencies, double scale) {
  const Input<int64_t> places(positions, "positions", {kAny});
  const Input<float> rates(frequencies, "frequencies", {kAny});
  const int64_t count = frequencies.size(0);
  const Tensor out = empty({positions.size(0), 2 * count});
  for (int64_t i = 0; i < positions.size(0); ++i) rotation(places[i], rates, count, scale, floats(out) + i * 2 * count);
  return out;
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

Tensor attention_op(const Tensor& qkv, const Tensor& keys, const Tensor& values, const Tensor& tables, int64_t layer,
                    const Tensor& places, const OptionalTensor& rotation, const OptionalTensor& mask, int64_t queries,
                    int64_t size, double scale, int64_t window, double softcap, const OptionalTensor& query_norm,
                    const OptionalTensor& key_norm, double eps) {
  check_size(size, "the head size");
  check_size(queries, "the number of query heads");
  const Format format = dense_format(keys, "keys");
  const int64_t width = divide_up(size, kPage) * kPage;
  char* all_keys = static_cast<char*>(in_place(keys, "keys", keys.scalar_type(), {kAny, kAny, kAny, kPage, width}));
  char* all_values = static_cast<char*>(in_place(values, "values", keys.scalar_type(), keys.sizes()));
  const int32_t* all_tables = static_cast<int32_t*>(in_place(tables, "tables", at::kInt, {kAny, kAny}));
  const int64_t kv_heads = keys.size(1), pages = keys.size(2);
  check_index(layer, keys.size(0), "layer");
  TORCH_CHECK_VALUE(kv_heads > 0 && queries % kv_heads == 0, queries, " query heads cannot share ", kv_heads,
                    " key heads");
  TORCH_CHECK_VALUE(window >= 0, "window must not be negative");

  const Input<float> heads(qkv, "qkv", {kAny, (queries + 2 * kv_heads) * size});
  const int64_t tokens = qkv.size(0), rotated = rotation && rotation->dim() == 2 ? rotation->size(1) : 0;
  const Input<int64_t> all_places(places, "places", {tokens, 3});
  const Input<float> turns(rotation, "rotation", {tokens, kAny});
  const Input<float> query_gain(query_norm, "query_norm", {size}), key_gain(key_norm, "key_norm", {size});
  const Input<bool> visible(mask, "mask", {tokens, kAny});
  TORCH_CHECK_VALUE(rotated % 2 == 0 && rotated <= size, "a rotation of width ", rotated, " does not fit heads of ",
                    size);
  TORCH_CHECK_VALUE(!mask || !tokens || mask->size(1) > 0, "a mask must have at least one column");

  const Tensor out = empty({tokens, queries * size});
  const int64_t offset = layer * kv_heads * pages * kPage * width * keys.element_size();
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
                     .out = floats(out)};
  check_places(op, tables.size(0));
  ready_team();
  attention(op);
  return out;
}

Tensor convolution_op(const Tensor& x, const Tensor& weight, const OptionalTensor& bias, const Tensor& state,
                      int64_t layer, const Tensor& handovers) {
  const Input<float> weights(weight, "weight", {kAny, 1, kAny});
  const int64_t channels = weight.size(0), taps = weight.size(2);
  check_size(channels, "the number of channels");
  check_size(taps, "the number of taps");
  const Input<float> input(x, "x", {kAny, 3 * channels}), offsets(bias, "bias", {channels});
  float* all_state = static_cast<float*>(in_place(state, "state", at::kFloat, {kAny, kAny, taps - 1, channels}));
  const int64_t tokens = x.size(0), snapshots = state.size(1);
  check_index(layer, state.size(0), "layer");
  const Input<int64_t> all_handovers(handovers, "handovers", {tokens, 2});
  for (const Handover& handover : std::span(all_handovers.rows<Handover>(), tokens)) {
    if (handover.read != Handover::kNone && handover.read != Handover::kZeros)
      check_index(handover.read, snapshots, "snapshot");
    if (handover.write != Handover::kNone) check_index(handover.write, snapshots, "snapshot");
  }
  const Tensor out = empty({tokens, channels});
  ready_team();
  convolution({input, all_handovers.rows<Handover>(), tokens, channels, taps, weights, offsets,
               all_state + layer * snapshots * (taps - 1) * channels, floats(out)});
  return out;
}

std::tuple<Tensor, Tensor, Tensor> sample_op(const Tensor& logits, const Tensor& settings, const Tensor& counters,
                                             const OptionalTensor& q, int64_t first_token) {
  const bool narrow = dense_format(logits, "logits") != Format::kFloat;
  const Tensor wide = narrow ? logits.to(at::kFloat) : logits;
  const Input<float> scores(wide, "logits", {kAny, kAny}), noise(q, "q", logits.sizes());
  const int64_t rows = logits.size(0), vocab = logits.size(1);
  check_size(vocab, "the vocabulary");
  check_index(first_token, INT32_MAX, "first_token");
  const Input<float> all_settings(settings, "settings", {rows, 3});
  const Input<int64_t> all_counters(counters, "counters", {rows, 3});
  const Tensor tokens = empty({rows}, at::kLong), logprobs = empty({rows, 3}), summaries = empty({rows, 5});
  ready_team();
  sample({scores, rows, vocab, all_settings.rows<Settings>(), all_counters.rows<Counters>(), noise, first_token,
          static_cast<int64_t*>(tokens.data_ptr()), static_cast<ByMode*>(logprobs.data_ptr()),
          static_cast<Summary*>(summaries.data_ptr())});
  return {tokens, logprobs, summaries};
}

}  // namespace

TORCH_LIBRARY_IMPL(lockstep, CPU, library) {
  library.impl("cpu_linear", linear_op);
  library.impl("cpu_pack", pack_op);
  library.impl("cpu_norm", norm_op);
  library.impl("cpu_embed", embed_op);
  library.impl("cpu_select", select_op);
  library.impl("cpu_rotation", rotation_op);
  library.impl("cpu_attention", attention_op);
  library.impl("cpu_convolution", convolution_op);
  library.impl("cpu_sample", sample_op);
}

TORCH_LIBRARY_FRAGMENT(lockstep, library) {
  library.def("set_threads", set_threads);
  library.def("instruction_set", []() -> std::string { return instruction_set(); });
  library.def("open_package", open_package);
  library.def("run_package", run_package);
  library.def("close_package", close_package);
}

// An AOTInductor package calls these directly, without the dispatcher.

LOCKSTEP_SHIM(cpu_linear)(Handle x, Handle data, Handle* scales, Handle* codebooks, int64_t format, int64_t outputs,
                          Handle* norm_weight, Handle* norm_bias, double eps, Handle* bias, int64_t activation,
                          int32_t gated, double softcap, Handle* residual, Handle* out) {
  return give(out, call(linear_op, x, data, scales, codebooks, format, outputs, norm_weight, norm_bias, eps, bias,
                        activation, gated, softcap, residual));
}

LOCKSTEP_SHIM(cpu_norm)(Handle x, Handle weight, Handle* bias, double eps, Handle* residual, Handle* out) {
  return give(out, call(norm_op, x, weight, bias, eps, residual));
}

LOCKSTEP_SHIM(cpu_embed)(Handle ids, Handle data, Handle* scales, Handle* codebooks, int64_t format, int64_t rows,
                         int64_t columns, double scale, Handle* residual, Handle* out) {
  return give(out, call(embed_op, ids, data, scales, codebooks, format, rows, columns, scale, residual));
}

LOCKSTEP_SHIM(cpu_select)(Handle x, Handle rows, Handle* out) { return give(out, call(select_op, x, rows)); }

LOCKSTEP_SHIM(cpu_rotation)(Handle positions, Handle frequencies, double scale, Handle* out) {
  return give(out, call(rotation_op, positions, frequencies, scale));
}

LOCKSTEP_SHIM(cpu_attention)(Handle qkv, Handle keys, Handle values, Handle tables, int64_t layer, Handle places,
                             Handle* rotation, Handle* mask, int64_t queries, int64_t size, double scale,
                             int64_t window, double softcap, Handle* query_norm, Handle* key_norm, double eps,
                             Handle* out) {
  return give(out, call(attention_op, qkv, keys, values, tables, layer, places, rotation, mask, queries, size, scale,
                        window, softcap, query_norm, key_norm, eps));
}

LOCKSTEP_SHIM(cpu_convolution)(Handle x, Handle weight, Handle* bias, Handle state, int64_t layer, Handle handovers,
                               Handle* out) {
  return give(out, call(convolution_op, x, weight, bias, state, layer, handovers));
}

LOCKSTEP_SHIM(cpu_sample)(Handle logits, Handle settings, Handle counters, Handle* q, int64_t first_token,
                          Handle* tokens, Handle* logprobs, Handle* summaries) {
  const auto draw = call(sample_op, logits, settings, counters, q, first_token);
  return give(tokens, std::get<0>(draw)) | give(logprobs, std::get<1>(draw)) | give(summaries, std::get<2>(draw));
}

}  // namespace lockstep
