// The Python face of the handler. The build writes its type stub.
#include "jaxcb/device/entry.h"
#include "jaxcb/handler/buffer.h"
#include "jaxcb/handler/execute.h"
#include "jaxcb/handler/ffi.h"
#include "jaxcb/handler/interpreter.h"
#include "jaxcb/handler/interrupts.h"
#include "jaxcb/handler/names.h"
#include "jaxcb/handler/native_route.h"
#include "jaxcb/handler/python_route.h"
#include "jaxcb/handler/running_call.h"
#include "jaxcb/host/entry.h"
#include "jaxcb/host/numpy_views.h"
#include "jaxcb/host/ufunc_route.h"

namespace jaxcb {
namespace {

using namespace nb::literals;

void bind_port(nb::module_& module) {
  nb::enum_<Role>(module, "Role")
      .value("INPUT", Role::kInput)
      .value("DONOR", Role::kDonor)
      .value("FRESH", Role::kFresh)
      .value("SCRATCH", Role::kScratch)
      .value("ZEROED", Role::kZeroed)
      .value("UPDATED", Role::kUpdated);
  nb::enum_<Guard>(module, "Guard")
      .value("NONE", Guard::kNone)
      .value("ALONE", Guard::kAlone)
      .value("SHARED", Guard::kShared);
  nb::class_<PlannedPort>(module, "PlannedPort")
      .def(
          "__init__",
          [](PlannedPort* self, Role role, size_t donor, bool passed, Guard guard, bool fortran,
             nb::type_object array_type, nb::object dtype, std::optional<uint8_t> dlpack_code,
             size_t component_size, uint64_t invalid_bits) {
            auto itemsize = nb::cast<size_t>(dtype.attr("itemsize"));
            nb::dlpack::dtype dlpack_dtype;
            if (dlpack_code) dlpack_dtype = {*dlpack_code, static_cast<uint8_t>(8 * itemsize), 1};
            new (self) PlannedPort{role,
                                   donor,
                                   passed,
                                   guard,
                                   fortran,
                                   std::move(array_type),
                                   std::move(dtype),
                                   dlpack_dtype,
                                   itemsize,
                                   component_size,
                                   invalid_bits};
          },
          "role"_a, "donor"_a, "passed"_a, "guard"_a, "fortran"_a, "array_type"_a, "dtype"_a,
          "dlpack_code"_a.none(), "component_size"_a, "invalid_bits"_a);
}

void bind_plan(nb::module_& module) {
  nb::class_<Lock>(module, "Lock", nb::is_weak_referenceable()).def(nb::init<>());
  nb::class_<Route>(module, "Route");
  nb::class_<Reporter>(module, "Reporter")
      .def(nb::init<decltype(Reporter::misuse), decltype(Reporter::report),
                    decltype(Reporter::rescue)>(),
           "misuse"_a, "report"_a, "rescue"_a);
  nb::class_<Plan>(module, "Plan", nb::is_weak_referenceable())
      .def(
          "__init__",
          [](Plan* self, uint64_t preferred_key, std::vector<PlannedPort> ports,
             size_t num_operands, size_t batch_rank, size_t loop_rank, bool parallel, bool pure,
             bool has_peers, bool may_nest, std::vector<std::shared_ptr<Lock>> locks,
             std::shared_ptr<Route> route, Reporter reporter, nb::object running_call) {
            std::sort(locks.begin(), locks.end());
            locks.erase(std::unique(locks.begin(), locks.end()), locks.end());
            new (self) Plan{std::move(ports),
                            num_operands,
                            batch_rank,
                            loop_rank,
                            parallel,
                            pure,
                            has_peers,
                            may_nest,
                            std::move(locks),
                            std::move(route),
                            std::move(reporter),
                            std::move(running_call)};
            self->publish(preferred_key);
          },
          nb::kw_only(), "preferred_key"_a, "ports"_a, "num_operands"_a, "batch_rank"_a,
          "loop_rank"_a, "parallel"_a, "pure"_a, "has_peers"_a, "may_nest"_a, "locks"_a, "route"_a,
          "reporter"_a, "running_call"_a)
      .def_ro("key", &Plan::key)
      .def(
          "__reduce__",
          [](const Plan&) {
            throw nb::type_error(
                "jaxcb: this executable contains a callback, which cannot be serialised. Compile "
                "it in the process that runs it, or use JAX's persistent compilation cache.");
          },
          nb::sig("def __reduce__(self) -> typing.NoReturn"))
      .def("__call__", &execute_on_arrays, nb::call_guard<nb::gil_scoped_release>(), "arrays"_a,
           "device_id"_a = 0,
           "Runs on the host address and shape of each port, and returns any error's text.")
      .def("run_nested", &execute_nested_on_arrays, nb::call_guard<nb::gil_scoped_release>(),
           "arrays"_a, "on_device"_a, "The same, as a part of the call that this thread is in.");
}

}  // namespace
}  // namespace jaxcb

NB_MODULE(_core, module) {
  using namespace jaxcb;
  // JAX's caches keep plans alive past the end of the interpreter.
  nb::set_leak_warnings(false);
  import_numpy();
  names::intern();
  Interpreter::forget_calls_at_fork();
  bind_port(module);
  bind_plan(module);
  bind_python_route(module);
  bind_native_route(module);
  bind_ufunc_route(module);
  bind_running_call(module);
  bind_buffer(module, numpy_view);

  module.attr("cpu_handler") = nb::capsule(reinterpret_cast<void*>(&cpu_handler));
  module.attr("cuda_handler") = nb::capsule(reinterpret_cast<void*>(&cuda_handler));
  module.def("is_debugging", &is_debugging);
  module.def("add_debug_depth", [](int change) { debug_depth += change; });
  module.def(
      "checksum",
      [](uintptr_t address, size_t bytes) {
        Depth depth = bytes > kLargestCopied ? Depth::kPages : Depth::kWhole;
        return checksum({reinterpret_cast<char*>(address), bytes, depth}, nullptr);
      },
      "Of host memory, as deep as the audit goes.");
  module.def("hold_interrupt", &hold_interrupt);
  module.def("release_interrupt", &release_interrupt);
  module.def("detach_array", &detach_array,
             "Moves a view onto a private copy of its values, or empties it if it is large.");
  module.def("close", &Interpreter::close, "Waits for running calls, and refuses later ones.");
}
