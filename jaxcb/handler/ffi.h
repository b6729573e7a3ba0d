// What both FFI entry points need of XLA's C API. Its C++ wrapper is avoided, because it decodes
// each buffer into objects that the handler has no use for.
#pragma once

#include "jaxcb/handler/failure.h"
#include "jaxcb/handler/frame.h"

namespace jaxcb {

/// Answers XLA's query for metadata, or else finds the call's plan and runs `run` on it.
XLA_FFI_Error* handle_call(XLA_FFI_CallFrame* call,
                           Outcome (*run)(const XLA_FFI_CallFrame& call, Plan& plan)) noexcept;

/// Calls one of XLA's functions that take an execution context; returns whether it succeeded.
template <class Args>
bool ask(const XLA_FFI_CallFrame& call, XLA_FFI_Error* (*function)(Args*), Args& args) {
  args.struct_size = sizeof(Args);
  args.ctx = call.ctx;
  XLA_FFI_Error* error = function(&args);
  if (!error) return true;
  XLA_FFI_Error_Destroy_Args destroy{sizeof(destroy), nullptr, error};
  call.api->XLA_FFI_Error_Destroy(&destroy);
  return false;
}

inline std::optional<int64_t> run_of(const XLA_FFI_CallFrame& call) {
  XLA_FFI_RunId_Get_Args run{};
  return ask(call, call.api->XLA_FFI_RunId_Get, run) ? std::optional(run.run_id) : std::nullopt;
}

}  // namespace jaxcb
