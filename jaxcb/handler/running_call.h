// What Python code inside a call can ask of the handler.
#pragma once

#include "jaxcb/handler/plan.h"

namespace jaxcb {

void bind_running_call(nb::module_& module);

}  // namespace jaxcb
