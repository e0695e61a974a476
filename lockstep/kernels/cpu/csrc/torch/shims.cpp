// The entry points by which an AOTInductor package calls the ops, without the dispatcher.
//
// A tensor is a handle, and an optional one a pointer to a handle. The package frees the results, and it catches the
// exception of an op that fails.

#include "api.h"

#define LOCKSTEP_SHIM(op) LOCKSTEP_EXPORT int32_t aoti_torch_cpu_##op

namespace lockstep {
namespace {

Value value_of(Handle handle) { return view_of(handle); }
Value value_of(Handle* handle) { return handle ? value_of(*handle) : Value{}; }
Value value_of(int64_t integer) { return integer; }
Value value_of(int32_t flag) { return int64_t{flag}; }
Value value_of(double number) { return number; }

int32_t run(const char* name, std::initializer_list<Handle*> outputs, std::initializer_list<Value> values) {
  const Value* arguments[Op::kMostArguments];
  std::ranges::transform(values, arguments, [](const Value& value) { return &value; });
  TorchResults results;
  ready_team();
  find_op(name).run(arguments, results);
  auto result = results.tensors.begin();
  for (Handle* output : outputs) *output = result++->release();
  return 0;
}

template <class... Arguments>
int32_t call(const char* name, std::initializer_list<Handle*> outputs, Arguments... arguments) {
  return run(name, outputs, {value_of(arguments)...});
}

}  // namespace

LOCKSTEP_SHIM(cpu_linear)(Handle x, Handle data, Handle* scales, Handle* codebooks, int64_t format, int64_t outputs,
                          Handle* norm_weight, Handle* norm_bias, double eps, Handle* bias, int64_t activation,
                          int32_t gated, double softcap, Handle* residual, double scale, Handle* times, Handle* slots,
                          Handle* table, Handle* adapted, int64_t site, Handle* out) {
  return call("cpu_linear", {out}, x, data, scales, codebooks, format, outputs, norm_weight, norm_bias, eps, bias,
              activation, gated, softcap, residual, scale, times, slots, table, adapted, site);
}

LOCKSTEP_SHIM(cpu_experts)(Handle x, Handle* norm_weight, Handle* norm_bias, double eps, Handle logits, int64_t count,
                           int64_t chosen, int32_t sigmoid, int32_t normalized, Handle* preferences,
                           Handle* expert_scales, Handle up_data, Handle* up_scales, Handle* up_codebooks,
                           int64_t up_format, int64_t up_rows, Handle* up_bias, Handle down_data, Handle* down_scales,
                           Handle* down_codebooks, int64_t down_format, int64_t down_rows, Handle* down_bias,
                           int64_t hidden, int64_t activation, double limit, double slope, Handle* shared, double scale,
                           Handle* residual, Handle* out) {
  return call("cpu_experts", {out}, x, norm_weight, norm_bias, eps, logits, count, chosen, sigmoid, normalized,
              preferences, expert_scales, up_data, up_scales, up_codebooks, up_format, up_rows, up_bias, down_data,
              down_scales, down_codebooks, down_format, down_rows, down_bias, hidden, activation, limit, slope, shared,
              scale, residual);
}

LOCKSTEP_SHIM(cpu_norm)(Handle x, Handle weight, Handle* bias, double eps, Handle* residual, Handle* factor,
                        int64_t start, int64_t groups, Handle* out) {
  return call("cpu_norm", {out}, x, weight, bias, eps, residual, factor, start, groups);
}

LOCKSTEP_SHIM(cpu_embed)(Handle ids, Handle data, Handle* scales, Handle* codebooks, int64_t format, int64_t rows,
                         int64_t columns, double scale, Handle* residual, Handle* slots, Handle* table, Handle* adapted,
                         int64_t site, Handle* out) {
  return call("cpu_embed", {out}, ids, data, scales, codebooks, format, rows, columns, scale, residual, slots, table,
              adapted, site);
}

LOCKSTEP_SHIM(cpu_select)(Handle x, Handle rows, Handle* out) { return call("cpu_select", {out}, x, rows); }

LOCKSTEP_SHIM(cpu_columns)(Handle x, int64_t start, int64_t count, Handle* out) {
  return call("cpu_columns", {out}, x, start, count);
}

LOCKSTEP_SHIM(cpu_query_scales)(Handle positions, int64_t period, double growth, Handle* out) {
  return call("cpu_query_scales", {out}, positions, period, growth);
}

LOCKSTEP_SHIM(cpu_rotation)(Handle positions, Handle frequencies, double scale, Handle* out) {
  return call("cpu_rotation", {out}, positions, frequencies, scale);
}

LOCKSTEP_SHIM(cpu_attention)(Handle qkv, Handle keys, Handle values, Handle tables, int64_t layer, Handle places,
                             Handle* rotation, Handle* mask, int64_t queries, int64_t size, double scale,
                             int64_t window, double softcap, Handle* query_norm, Handle* key_norm, double eps,
                             Handle* sinks, Handle* query_scales, int32_t writes, Handle* out) {
  return call("cpu_attention", {out}, qkv, keys, values, tables, layer, places, rotation, mask, queries, size, scale,
              window, softcap, query_norm, key_norm, eps, sinks, query_scales, writes);
}

LOCKSTEP_SHIM(cpu_convolution)(Handle x, Handle weight, Handle* bias, Handle state, int64_t layer, Handle handovers,
                               Handle* out) {
  return call("cpu_convolution", {out}, x, weight, bias, state, layer, handovers);
}

LOCKSTEP_SHIM(cpu_delta_rule)(Handle x, Handle weight, Handle log_rates, Handle step_bias, Handle norm_weight,
                              double eps, int64_t key_heads, int64_t key_size, Handle state, int64_t layer,
                              Handle handovers, Handle* out) {
  return call("cpu_delta_rule", {out}, x, weight, log_rates, step_bias, norm_weight, eps, key_heads, key_size, state,
              layer, handovers);
}

LOCKSTEP_SHIM(cpu_sample)(Handle logits, Handle settings, Handle counters, Handle* q, int64_t first_token,
                          Handle* tokens, Handle* logprobs, Handle* summaries) {
  return call("cpu_sample", {tokens, logprobs, summaries}, logits, settings, counters, q, first_token);
}

}  // namespace lockstep
