// jaxcb.Buffer: one of XLA's buffers as a DLPack producer.
#pragma once

#include <memory>

#include "jaxcb/handler/views.h"

namespace jaxcb {

void bind_buffer(nb::module_& module);

/// Views that are Buffers, or what the plan's `from_buffer` makes of them.
std::unique_ptr<Views> make_buffer_views(const Plan& plan);

}  // namespace jaxcb
