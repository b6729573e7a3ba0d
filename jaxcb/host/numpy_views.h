// NumPy arrays over XLA's buffers. Made with NumPy's C API, because np.from_dlpack costs as much
// as the rest of a call and refuses bfloat16.
#pragma once

#include <memory>

#include "jaxcb/handler/views.h"

namespace jaxcb {

void import_numpy();

std::unique_ptr<Views> make_numpy_views(const Plan& plan, const ArrayLibrary& library);

nb::object numpy_view(char* data, const Layout& layout, nb::handle dtype, bool writable,
                      nb::handle owner);

/// Moves a NumPy view onto a private copy of its values, or empties it if it is large.
void detach_array(nb::handle array) noexcept;

}  // namespace jaxcb
