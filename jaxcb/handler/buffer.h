// jaxcb.Buffer: one of XLA's buffers as a DLPack producer.
#pragma once

#include <memory>

#include "jaxcb/handler/views.h"

namespace jaxcb {

/// Makes a NumPy array over host memory, with `owner` as its base.
using MakeNumpyView = nb::object (*)(char* data, const Layout& layout, nb::handle dtype,
                                     bool writable, nb::handle owner);

void bind_buffer(nb::module_& module, MakeNumpyView numpy_view);

/// Views that are Buffers, or what the plan's library makes of them.
std::unique_ptr<Views> make_buffer_views(const Plan& plan, const ArrayLibrary& library);

}  // namespace jaxcb
