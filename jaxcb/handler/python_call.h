// Calls a Python function on arrays over XLA's buffers.
#pragma once

#include "jaxcb/handler/python_route.h"

namespace jaxcb {

/// One thread's calls within one frame. All of it needs the GIL.
class PythonCall final : public Caller {
 public:
  PythonCall(const Frame& frame, PythonRoute& route) noexcept : frame_(frame), route_(route) {}

  void enter(bool debug);
  void call(const Element& element) override;
  bool may_return_scalar() const override { return true; }
  void leave();
  /// Instead of `leave`, while an exception is being handled.
  std::string fail(const Element& element) noexcept;

  /// During `call`. This is the only code that builds a function's arguments.
  nb::object build(const Template& node);
  /// During `call`: another function gets new arguments, and what it returns is stored.
  void call_on_same_buffers(const Element& element, nb::handle function);
  bool has_held_views() const { return views_->is_any_held(); }

 private:
  /// A mutable tree that the function got, with results among its leaves.
  struct Container {
    const Template* node;
    nb::object tree;
    nb::object leaves;

    bool is_intact() const;
  };

  const nb::object& view(size_t port);
  /// The view, or a private copy of it.
  const nb::object& array(size_t port);
  nb::object invoke(nb::handle function);
  void call_and_store(const Element& element, nb::handle function);
  bool is_settled(nb::handle value);
  bool try_return(const Template& node, nb::handle value);
  void check_unmoved();
  void finish(const Element& element, nb::handle value);
  void release_arguments();
  void reclaim();
  void exit_scope();

  const Frame& frame_;
  PythonRoute& route_;
  nb::object function_;
  nb::object scope_;
  std::unique_ptr<Views> views_;
  std::vector<Container> containers_;
  std::vector<std::pair<size_t, nb::object>> fingerprints_;  ///< Of results, by port.
  bool has_copies_ = false;
  bool has_copied_result_ = false;
};

}  // namespace jaxcb
