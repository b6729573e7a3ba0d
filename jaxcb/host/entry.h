// The ways into the handler for buffers in host memory.
#pragma once

#include <utility>

#include "jaxcb/handler/failure.h"

namespace jaxcb {

XLA_FFI_Error* cpu_handler(XLA_FFI_CallFrame* call);

/// Runs a plan without XLA, on the address and shape of each port. Call without the GIL.
Outcome execute_on_arrays(Plan& plan,
                          std::vector<std::pair<uintptr_t, std::vector<int64_t>>> arrays);

}  // namespace jaxcb
