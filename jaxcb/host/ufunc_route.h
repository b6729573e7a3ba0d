// Runs the inner loop of a NumPy ufunc over XLA's buffers, without the GIL.
#pragma once

#include "jaxcb/handler/plan.h"

namespace jaxcb {

void bind_ufunc_route(nb::module_& module);

}  // namespace jaxcb
