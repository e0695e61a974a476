// AOTInductor's C calling convention: a tensor is a handle, and an optional one a pointer to a handle.
#pragma once

#include <torch/csrc/inductor/aoti_torch/c/shim.h>

#include "checks.h"

#define LOCKSTEP_SHIM(op) extern "C" __attribute__((visibility("default"))) AOTITorchError aoti_torch_cpu_##op

namespace lockstep {

using Handle = AtenTensorHandle;

inline const Tensor& from_c(Handle handle) { return *reinterpret_cast<Tensor*>(handle); }
inline OptionalTensor from_c(Handle* handle) { return handle ? OptionalTensor(from_c(*handle)) : std::nullopt; }
template <class Scalar>
Scalar from_c(Scalar scalar) { return scalar; }

template <class Op, class... Arguments>
auto call(Op op, Arguments... arguments) { return op(from_c(arguments)...); }

// Hands a result to the package, which frees it. Errors travel as exceptions, which the package catches.
inline AOTITorchError give(Handle* out, Tensor tensor) {
  *out = reinterpret_cast<Handle>(new Tensor(std::move(tensor)));
  return AOTI_TORCH_SUCCESS;
}

}  // namespace lockstep
