// Makes an `Op` of a function `void (Results&, arguments...)`, whose parameters' types say what kinds it takes.
#pragma once

#include <array>
#include <utility>

#include "ops.h"

namespace lockstep {

using OptionalTensor = const Tensor*;

template <class Parameter>
constexpr Op::Kind kKindOf = std::is_same_v<Parameter, const Tensor&>    ? Op::kTensor
                             : std::is_same_v<Parameter, OptionalTensor> ? Op::kOptionalTensor
                             : std::is_same_v<Parameter, bool>           ? Op::kFlag
                             : std::is_same_v<Parameter, double>         ? Op::kNumber
                                                                         : Op::kInteger;

template <class Parameter>
Parameter argument_from(const Value& value) {
  if constexpr (kKindOf<Parameter> == Op::kTensor) return std::get<Tensor>(value);
  else if constexpr (kKindOf<Parameter> == Op::kOptionalTensor) return std::get_if<Tensor>(&value);
  else if constexpr (kKindOf<Parameter> == Op::kNumber) return std::get<double>(value);
  else return std::get<int64_t>(value);
}

template <auto Function>
struct Signature;

template <class... Parameters, void (*Function)(Results&, Parameters...)>
struct Signature<Function> {
  static_assert(sizeof...(Parameters) <= Op::kMostArguments);
  static constexpr std::array kKinds{kKindOf<Parameters>...};

  static void run(const Value* const* arguments, Results& results) {
    [&]<size_t... Index>(std::index_sequence<Index...>) {
      Function(results, argument_from<Parameters>(*arguments[Index])...);
    }(std::index_sequence_for<Parameters...>{});
  }
};

template <auto Function, size_t ResultCount = 1>
constexpr Op make_op(const char* name) {
  static_assert(ResultCount <= Op::kMostResults);
  return {name, Signature<Function>::kKinds, ResultCount, Signature<Function>::run};
}

}  // namespace lockstep
