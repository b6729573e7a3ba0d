// What a user of jax.ffi would write in place of a callback.
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

static ffi::Error negate(ffi::Buffer<ffi::F32> x, ffi::ResultBuffer<ffi::F32> out) {
  const float* from = x.typed_data();
  float* to = out->typed_data();
  for (size_t index = 0, size = x.element_count(); index < size; ++index) to[index] = -from[index];
  return ffi::Error::Success();
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    Negate, negate, ffi::Ffi::Bind().Arg<ffi::Buffer<ffi::F32>>().Ret<ffi::Buffer<ffi::F32>>());
