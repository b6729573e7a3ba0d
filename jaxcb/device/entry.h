// The way into the handler for buffers in CUDA memory.
#pragma once

#include <cstddef>

#include "xla/ffi/api/c_api.h"

namespace jaxcb {

XLA_FFI_Error* cuda_handler(XLA_FFI_CallFrame* call);

}  // namespace jaxcb
