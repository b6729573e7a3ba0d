// The Python face of the handler; jaxcb/_core.pyi describes it.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "jaxcb/device/entry.h"
#include "jaxcb/handler/buffer.h"
#include "jaxcb/handler/execute.h"
#include "jaxcb/handler/ffi.h"
#include "jaxcb/handler/interpreter.h"
#include "jaxcb/handler/interrupts.h"
#include "jaxcb/handler/native_call.h"
#include "jaxcb/host/entry.h"
#include "jaxcb/host/numpy_views.h"
#include "jaxcb/host/ufunc_loop.h"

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
  nb::class_<PlannedPort>(module, "PlannedPort")
      .def(
          "__init__",
          [](PlannedPort* self, Role role, size_t donor, bool passed, bool fortran,
             nb::object dtype, std::optional<uint8_t> dlpack_code, size_t component_size,
             uint64_t invalid_bits) {
            auto itemsize = nb::cast<size_t>(dtype.attr("itemsize"));
            nb::dlpack::dtype dlpack_dtype;
            if (dlpack_code) dlpack_dtype = {*dlpack_code, static_cast<uint8_t>(8 * itemsize), 1};
            new (self)
                PlannedPort{role,         donor,    passed,         fortran,     std::move(dtype),
                            dlpack_dtype, itemsize, component_size, invalid_bits};
          },
          "role"_a, "donor"_a, "passed"_a, "fortran"_a, "dtype"_a, "dlpack_code"_a.none(),
          "component_size"_a, "invalid_bits"_a);
}

void bind_targets(nb::module_& module) {
  nb::enum_<Recipe::Kind>(module, "RecipeKind")
      .value("CONSTANT", Recipe::Kind::kConstant)
      .value("WEAK_CONSTANT", Recipe::Kind::kWeakConstant)
      .value("PORT", Recipe::Kind::kPort)
      .value("COPY", Recipe::Kind::kCopy)
      .value("TUPLE", Recipe::Kind::kTuple)
      .value("TREE", Recipe::Kind::kTree);
  nb::class_<Recipe>(module, "Recipe")
      .def(nb::init<Recipe::Kind, nb::object, size_t, std::vector<Recipe>, nb::object>(), "kind"_a,
           "object"_a = nb::none(), "port"_a = 0, "children"_a = nb::tuple(),
           "list_leaves"_a = nb::none());
  nb::enum_<ArrayLibrary::Kind>(module, "ArrayKind")
      .value("NUMPY", ArrayLibrary::Kind::kNumpy)
      .value("OVER_NUMPY", ArrayLibrary::Kind::kOverNumpy)
      .value("OVER_BUFFERS", ArrayLibrary::Kind::kOverBuffers)
      .value("MOVABLE", ArrayLibrary::Kind::kMovable);
  nb::class_<ArrayLibrary>(module, "ArrayLibrary")
      .def(nb::init<ArrayLibrary::Kind, nb::object, nb::object, nb::object>(), "kind"_a,
           "make"_a = nb::none(), "store"_a = nb::none(), "fingerprint"_a = nb::none());
  nb::class_<PythonTarget>(module, "PythonTarget")
      .def(nb::init<nb::object, bool, std::vector<Recipe>, nb::tuple, ArrayLibrary, bool,
                    std::optional<Recipe>, nb::object, bool, bool>(),
           "function"_a, "weak"_a, "arguments"_a, "keywords"_a, "library"_a, "returns_result"_a,
           "returned"_a.none(), "enter_scope"_a.none(), "through_hook"_a, "calls_jax"_a);

  nb::enum_<Word::Kind>(module, "WordKind")
      .value("CONSTANT", Word::Kind::kConstant)
      .value("FLOAT", Word::Kind::kFloat)
      .value("PORT", Word::Kind::kPort)
      .value("COPY", Word::Kind::kCopy)
      .value("PORT_LIST", Word::Kind::kPortList)
      .value("STREAM", Word::Kind::kStream)
      .value("SCRATCH", Word::Kind::kScratch)
      .value("EXCEPTION", Word::Kind::kException);
  nb::class_<Word>(module, "Word")
      .def(nb::init<Word::Kind, intptr_t>(), "kind"_a, "value"_a = 0)
      .def_ro("kind", &Word::kind);
  nb::enum_<NativeTarget::Status>(module, "Status")
      .value("NOTHING", NativeTarget::Status::kNothing)
      .value("ZERO_IS_SUCCESS", NativeTarget::Status::kZeroIsSuccess)
      .value("NUMBA", NativeTarget::Status::kNumba);
  nb::class_<NativeTarget>(module, "NativeTarget")
      .def(nb::init<uintptr_t, std::vector<Word>, NativeTarget::Status, bool>(), "address"_a,
           "words"_a, "status"_a, "words_follow_shapes"_a);
  module.attr("MAX_WORDS") = kMaxWords;
  module.attr("MAX_FLOAT_WORDS") = kMaxFloatWords;

  nb::class_<Shortcut>(module, "UfuncLoop");
  module.def("ufunc_loop", &make_ufunc_loop);
}

void bind_plan(nb::module_& module) {
  nb::class_<Lock>(module, "Lock", nb::is_weak_referenceable()).def(nb::init<>());
  nb::class_<Plan>(module, "Plan", nb::is_weak_referenceable())
      .def(
          "__init__",
          [](Plan* self, uint64_t preferred_key, std::vector<PlannedPort> ports,
             size_t num_operands, size_t batch_rank, size_t loop_rank, bool parallel, bool pure,
             std::optional<size_t> mask, std::vector<std::shared_ptr<Lock>> locks, nb::object hooks,
             std::optional<PythonTarget> python, std::optional<NativeTarget> native,
             std::shared_ptr<Shortcut> shortcut) {
            Plan& plan = *new (self) Plan;
            plan.ports = std::move(ports);
            plan.num_operands = num_operands;
            plan.batch_rank = batch_rank;
            plan.loop_rank = loop_rank;
            plan.parallel = parallel;
            plan.pure = pure;
            plan.mask = mask;
            std::sort(locks.begin(), locks.end());
            locks.erase(std::unique(locks.begin(), locks.end()), locks.end());
            plan.locks = std::move(locks);
            plan.hooks = std::move(hooks);
            plan.python = std::move(python);
            plan.native = std::move(native);
            plan.shortcut = std::move(shortcut);
            plan.publish(preferred_key);
          },
          "preferred_key"_a, "ports"_a, "num_operands"_a, "batch_rank"_a, "loop_rank"_a,
          "parallel"_a, "pure"_a, "mask"_a.none(), "locks"_a, "hooks"_a, "python"_a.none(),
          "native"_a.none(), "shortcut"_a.none())
      .def_ro("key", &Plan::key)
      .def("__reduce__",
           [](const Plan&) {
             throw nb::type_error(
                 "jaxcb: this executable contains a callback, which cannot be serialised. Compile "
                 "it in the process that runs it, or use JAX's persistent compilation cache.");
           })
      .def("__call__", &execute_on_arrays, nb::call_guard<nb::gil_scoped_release>());
}

nb::object current_call() {
  const Frame* frame = current_frame();
  if (!frame) return nb::none();
  return nb::make_tuple(frame->plan.hooks, frame->device_id,
                        reinterpret_cast<uintptr_t>(frame->stream));
}

const Frame& running_frame() {
  if (const Frame* frame = current_frame()) return *frame;
  throw std::runtime_error("jaxcb: no callback is running on this thread");
}

nb::tuple current_visit() {
  static int64_t visits = 0;
  const Frame& frame = running_frame();
  if (frame.serial == 0) frame.serial = ++visits;
  XLA_FFI_RunId_Get_Args run{};
  bool is_known =
      frame.xla_call && ask(*frame.xla_call, frame.xla_call->api->XLA_FFI_RunId_Get, run);
  return nb::make_tuple(is_known ? nb::cast(run.run_id) : nb::none(), frame.serial,
                        frame.device_id);
}

nb::tuple current_position() {
  const Frame& frame = running_frame();
  std::vector<int64_t> batch_shape;
  for (size_t axis = 0; axis < frame.plan.batch_rank; ++axis) {
    batch_shape.push_back(frame.batch_size(axis));
  }
  return nb::make_tuple(nb::tuple(nb::cast(current_element().index)),
                        nb::tuple(nb::cast(batch_shape)));
}

}  // namespace
}  // namespace jaxcb

NB_MODULE(_core, module) {
  using namespace jaxcb;
  // JAX's caches keep plans alive past the end of the interpreter.
  nb::set_leak_warnings(false);
  import_numpy();
  Interpreter::forget_calls_at_fork();
  bind_port(module);
  bind_targets(module);
  bind_plan(module);
  bind_buffer(module, numpy_view);

  module.attr("cpu_handler") = nb::capsule(reinterpret_cast<void*>(&cpu_handler));
  module.attr("cuda_handler") = nb::capsule(reinterpret_cast<void*>(&cuda_handler));
  module.def("current_call", &current_call);
  module.def("current_visit", &current_visit);
  module.def("current_position", &current_position);
  module.def("is_debugging", &is_debugging);
  module.def("add_debug_depth", [](int change) { debug_depth += change; });
  module.def("add_interrupt_watchers", &add_interrupt_watchers);
  module.def("interrupt_count", &interrupt_count);
  module.def("hold_interrupt", &hold_interrupt);
  module.def("release_interrupt", &release_interrupt);
  module.def("detach_array", &detach_array);
  module.def("close_on_release", [] {
    return nb::capsule(&debug_depth, [](void*) noexcept { Interpreter::close(); });
  });
}
