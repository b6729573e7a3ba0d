#include <pybind11/pybind11.h>

void multiply_add(void* out, void** in) {
  auto** values = reinterpret_cast<float**>(in);
  *static_cast<float*>(out) = *values[0] * *values[1] + *values[2];
}

PYBIND11_MODULE(pybind11_targets, module) {
  module.attr("multiply_add") =
      pybind11::capsule(reinterpret_cast<void*>(&multiply_add), "xla._CUSTOM_CALL_TARGET");
}
