#include "jaxcb/handler/python_route.h"

#include "jaxcb/handler/contention.h"
#include "jaxcb/handler/interpreter.h"
#include "jaxcb/handler/python_call.h"
#include "jaxcb/handler/release_flag.h"

namespace jaxcb {
namespace {

/// The context variables of the thread that XLA has called, which hold np.errstate.
class CallersContext {
 public:
  CallersContext() {
    if (Interpreter interpreter; interpreter && !(context_ = PyContext_CopyCurrent())) {
      PyErr_Clear();
      throw std::bad_alloc();
    }
  }
  ~CallersContext() {
    if (Interpreter interpreter; interpreter) Py_XDECREF(context_);
  }

  /// Runs `work` in a copy of them, since only one thread at a time can be in a context.
  template <class Work>
  Outcome apply(Work work) const {
    nb::object copy = nb::steal(PyContext_Copy(context_));
    if (!copy.is_valid() || PyContext_Enter(copy.ptr()) != 0) throw nb::python_error();
    Outcome outcome = work();
    if (PyContext_Exit(copy.ptr()) != 0) throw nb::python_error();
    return outcome;
  }

 private:
  PyObject* context_ = nullptr;
};

/// Needs the GIL.
template <class Next>
Outcome call_each(PythonRoute& route, const Frame& frame, Next next) {
  Elements elements(frame);
  PythonCall call(frame, route);
  elements.thread.python_call = &call;
  try {
    call.enter(elements.debug);
    while (elements.call(call, next())) continue;
    call.leave();
    return std::nullopt;
  } catch (...) {
    return call.fail(elements.thread.element);
  }
}

}  // namespace

Outcome PythonRoute::run(const Frame& frame) {
  std::optional<CallersContext> context;
  if (is_shared(frame)) context.emplace();
  return on_threads(frame, [&](bool is_helper, auto&& next) -> Outcome {
    Interpreter interpreter;
    if (!interpreter) return Interpreter::kClosedMessage;
    if (!is_helper) return call_each(*this, frame, next);
    // A helper leaves the rest to the others if it only gets in their way.
    Contention contention;
    auto next_if_useful = [&] { return contention.is_thrashing() ? -1 : next(); };
    return context->apply([&] { return call_each(*this, frame, next_if_useful); });
  });
}

void bind_python_route(nb::module_& module) {
  using namespace nb::literals;
  nb::enum_<Template::Kind>(module, "TemplateKind")
      .value("CONSTANT", Template::Kind::kConstant)
      .value("WEAK_CONSTANT", Template::Kind::kWeakConstant)
      .value("PORT", Template::Kind::kPort)
      .value("TUPLE", Template::Kind::kTuple)
      .value("TREE", Template::Kind::kTree);
  nb::class_<Template>(module, "Template")
      .def(nb::init<Template::Kind, nb::object, size_t, std::vector<Template>,
                    decltype(Template::list_leaves)>(),
           "kind"_a, "value"_a = nb::none(), "port"_a = 0, "children"_a = nb::tuple(),
           "list_leaves"_a = nb::none());
  nb::enum_<ArrayLibrary::Kind>(module, "ArrayKind")
      .value("NUMPY", ArrayLibrary::Kind::kNumpy)
      .value("OVER_NUMPY", ArrayLibrary::Kind::kOverNumpy)
      .value("OVER_BUFFERS", ArrayLibrary::Kind::kOverBuffers)
      .value("MOVABLE", ArrayLibrary::Kind::kMovable);
  nb::class_<ArrayLibrary>(module, "ArrayLibrary")
      .def(nb::init<ArrayLibrary::Kind, decltype(ArrayLibrary::make), decltype(ArrayLibrary::store),
                    decltype(ArrayLibrary::fingerprint)>(),
           "kind"_a, "make"_a = nb::none(), "store"_a = nb::none(), "fingerprint"_a = nb::none());
  nb::class_<ReleaseFlag>(module, "ReleaseFlag")
      .def_static("of_this_thread", &ReleaseFlag::of_this_thread)
      .def_static("take", &ReleaseFlag::take)
      .def("set", &ReleaseFlag::set);

  using R = PythonRoute;
  nb::class_<R, Route>(module, "PythonRoute")
      .def(
          "__init__",
          [](R* self, decltype(R::before_call) before_call, nb::object function, bool weak,
             std::vector<Template> arguments, nb::typed<nb::tuple, nb::str, nb::ellipsis> keywords,
             ArrayLibrary library, std::vector<bool> copied, decltype(R::copy) copy,
             decltype(R::protect) protect, decltype(R::copy_back) copy_back, bool returns_result,
             std::optional<Template> returned, nb::object settled, R::Finish finish,
             decltype(R::refuse_moved) refuse_moved, std::optional<R::Scope> enter_scope,
             R::Scope enter_debug_scope, Function<bool()> free_views,
             Function<void()> release_waiting) {
            R& route = *new (self) R;
            route.before_call = std::move(before_call);
            route.function = std::move(function);
            route.weak = weak;
            route.arguments = std::move(arguments);
            route.keywords = std::move(keywords);
            route.library = std::move(library);
            route.copies = std::vector<std::atomic<Copy>>(copied.size());
            for (size_t port = 0; port < copied.size(); ++port) {
              route.copies[port] = copied[port] ? Copy::kWritable : Copy::kNone;
            }
            route.copy = std::move(copy);
            route.protect = std::move(protect);
            route.copy_back = std::move(copy_back);
            route.returns_result = returns_result;
            route.returned = std::move(returned);
            route.settled = std::move(settled);
            route.finish = std::move(finish);
            route.refuse_moved = std::move(refuse_moved);
            route.enter_scope = std::move(enter_scope);
            route.enter_debug_scope = std::move(enter_debug_scope);
            route.free_views = std::move(free_views);
            route.release_waiting = std::move(release_waiting);
          },
          nb::kw_only(), "before_call"_a.none(), "function"_a, "weak"_a, "arguments"_a,
          "keywords"_a, "library"_a, "copied"_a, "copy"_a, "protect"_a, "copy_back"_a,
          "returns_result"_a, "returned"_a.none(), "settled"_a, "finish"_a, "refuse_moved"_a,
          "enter_scope"_a.none(), "enter_debug_scope"_a, "free_views"_a, "release_waiting"_a);
}

}  // namespace jaxcb
