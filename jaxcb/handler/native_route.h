// Calls machine code on XLA's buffers, without the GIL: a C function, or a Numba kernel.
#pragma once

#include "jaxcb/handler/plan.h"

namespace jaxcb {

void bind_native_route(nb::module_& module);

}  // namespace jaxcb
