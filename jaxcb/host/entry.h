// The ways into the handler for buffers in host memory.
#pragma once

#include <utility>

#include "jaxcb/handler/failure.h"

namespace jaxcb {

XLA_FFI_Error* cpu_handler(XLA_FFI_CallFrame* call);

/// The host address and the shape of each port.
using HostArrays = std::vector<std::pair<uintptr_t, std::vector<int64_t>>>;

/// Runs a plan without XLA. Call without the GIL.
Outcome execute_on_arrays(Plan& plan, HostArrays arrays, int32_t device_id);

/// The same within the frame that this thread is running, whose threads, stream and run it shares.
/// A plan for that frame's device gets copies of the arrays there.
Outcome execute_nested_on_arrays(Plan& plan, HostArrays arrays, bool on_device);

}  // namespace jaxcb
