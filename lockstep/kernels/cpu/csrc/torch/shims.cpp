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
                          int32_t gated, double softcap, Handle* residual, Handle* out) {
  return call("cpu_linear", {out}, x, data, scales, codebooks, format, outputs, norm_weight, norm_bias, eps, bias,
              activation, gated, softcap, residual);
}

LOCKSTEP_SHIM(cpu_norm)(Handle x, Handle weight, Handle* bias, double eps, Handle* residual, Handle* out) {
  return call("cpu_norm", {out}, x, weight, bias, eps, residual);
}

LOCKSTEP_SHIM(cpu_embed)(Handle ids, Handle data, Handle* scales, Handle* codebooks, int64_t format, int64_t rows,
                         int64_t columns, double scale, Handle* residual, Handle* out) {
  return call("cpu_embed", {out}, ids, data, scales, codebooks, format, rows, columns, scale, residual);
}

LOCKSTEP_SHIM(cpu_select)(Handle x, Handle rows, Handle* out) { return call("cpu_select", {out}, x, rows); }

LOCKSTEP_SHIM(cpu_rotation)(Handle positions, Handle frequencies, double scale, Handle* out) {
  return call("cpu_rotation", {out}, positions, frequencies, scale);
}

LOCKSTEP_SHIM(cpu_attention)(Handle qkv, Handle keys, Handle values, Handle tables, int64_t layer, Handle places,
                             Handle* rotation, Handle* mask, int64_t queries, int64_t size, double scale,
                             int64_t window, double softcap, Handle* query_norm, Handle* key_norm, double eps,
                             Handle* out) {
  return call("cpu_attention", {out}, qkv, keys, values, tables, layer, places, rotation, mask, queries, size, scale,
              window, softcap, query_norm, key_norm, eps);
}

LOCKSTEP_SHIM(cpu_convolution)(Handle x, Handle weight, Handle* bias, Handle state, int64_t layer, Handle handovers,
                               Handle* out) {
  return call("cpu_convolution", {out}, x, weight, bias, state, layer, handovers);
}

LOCKSTEP_SHIM(cpu_sample)(Handle logits, Handle settings, Handle counters, Handle* q, int64_t first_token,
                          Handle* tokens, Handle* logprobs, Handle* summaries) {
  return call("cpu_sample", {tokens, logprobs, summaries}, logits, settings, counters, q, first_token);
}

}  // namespace lockstep
