// The route to a Python function. Built by jaxcb/_routes/python.py.
#pragma once

#include "jaxcb/handler/idle_views.h"
#include "jaxcb/handler/route.h"
#include "jaxcb/handler/views.h"

namespace jaxcb {

/// How to build one Python value from the ports' arrays.
struct Template {
  enum class Kind : uint8_t { kConstant, kWeakConstant, kPort, kTuple, kTree };

  Kind kind;
  /// By kind: the constant, a weak reference, None, the tuple's type, or a function of a tuple of
  /// the children.
  nb::object object;
  size_t port;
  std::vector<Template> children;
  /// For a tree in which the function could rebind a result: lists its leaves.
  std::optional<Function<std::vector<Any>(Any)>> list_leaves;
};

/// Whether the function gets a private copy of a port. A result's is copied back.
enum class Copy : uint8_t {
  kNone,
  kWritable,
  kDetached,  ///< For jaxcb's own sake, so an input stays read-only.
};

struct PythonRoute final : Route {
  /// From the device and the stream: None, or a context that it has entered.
  using Scope = Function<Any(int32_t, uintptr_t)>;
  /// Takes the returned value, the trees that the function got, and for each result its array, its
  /// address (0 for a copy) and its mark.
  using Finish = Function<void(Any, std::vector<Any>, std::vector<Any>, std::vector<uintptr_t>,
                               std::vector<nb::bytes>)>;

  PythonRoute() = default;
  PythonRoute(const PythonRoute&) = delete;

  Outcome run(const Frame& frame) override;

  std::optional<Function<void()>> before_call;  ///< Runs before any argument is copied.
  nb::object function;
  bool weak;                        ///< `function` is a weak reference.
  std::vector<Template> arguments;  ///< Positional ones, then those in `keywords`.
  nb::tuple keywords;
  ArrayLibrary library;
  std::vector<std::atomic<Copy>> copies;  ///< By port.
  Function<Any(Any)> copy;
  Function<void(Any)> protect;
  Function<void(size_t, Any, Any)> copy_back;  ///< A result's index, its view, and its copy.

  bool returns_result;  ///< The function has no `out`.
  /// Where the parts of a returned result go, if the handler may copy them by itself. The object of
  /// a tree lists a value's leaves, or gives None if it has another structure.
  std::optional<Template> returned;
  nb::object settled;  ///< What a wrapper returns when it has written the results itself.
  Finish finish;
  Function<void(size_t, Any)> refuse_moved;

  std::optional<Scope> enter_scope;
  Scope enter_debug_scope;
  /// Frees the views that only garbage holds, and says whether copies would cost less than that.
  Function<bool()> free_views;
  Function<void()> release_waiting;

  IdleViews idle_views;
};

void bind_python_route(nb::module_& module);

}  // namespace jaxcb
