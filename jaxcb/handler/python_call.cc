#include "jaxcb/handler/python_call.h"

#include "jaxcb/handler/names.h"
#include "jaxcb/handler/release_flag.h"

namespace jaxcb {
namespace {

nb::object checked(PyObject* result) {
  if (!result) throw nb::python_error();
  return nb::steal(result);
}

/// A tuple with no items set. It skips a named tuple's __new__, which is written in Python.
nb::object new_tuple(nb::handle tuple_type, Py_ssize_t size) {
  auto* type = reinterpret_cast<PyTypeObject*>(tuple_type.ptr());
  if (type == &PyTuple_Type) return checked(PyTuple_New(size));
  nb::object tuple = checked(type->tp_alloc(type, size));
#if PY_VERSION_HEX >= 0x030E0000
  reinterpret_cast<PyTupleObject*>(tuple.ptr())->ob_hash = -1;  // Not yet computed.
#endif
  return tuple;
}

/// The owned arguments of a vectorcall, on the stack unless there are many.
class ArgumentStack {
 public:
  explicit ArgumentStack(size_t capacity) {
    if (capacity >= small_.size()) large_.resize(capacity + 1);
    // The callee may use the slot in front, which saves a bound method from copying.
    items_ = (large_.empty() ? small_.data() : large_.data()) + 1;
  }
  ~ArgumentStack() {
    while (size_ > 0) Py_DECREF(items_[--size_]);
  }

  void push(nb::object item) { items_[size_++] = item.release().ptr(); }
  PyObject** items() const { return items_; }

 private:
  std::array<PyObject*, 12> small_;
  std::vector<PyObject*> large_;
  PyObject** items_;
  size_t size_ = 0;
};

}  // namespace

void PythonCall::enter(bool debug) {
  if (ReleaseFlag::take()) route_.release_waiting();
  function_ = route_.weak ? route_.function() : route_.function;
  if (function_.is_none()) throw Misuse{"collected"};

  views_ = route_.idle_views.take();
  if (!views_) {
    views_ = frame_.make_views(frame_.plan, route_.library);
    views_->copies.resize(frame_.plan.ports.size());
  }

  if (!route_.enter_scope && !debug) return;
  const auto& enter_scope = debug ? route_.enter_debug_scope : *route_.enter_scope;
  nb::object scope = enter_scope(frame_.device_id, reinterpret_cast<uintptr_t>(frame_.stream));
  if (!scope.is_none()) scope_ = std::move(scope);
}

void PythonCall::call(const Element& element) {
  if (route_.before_call) (*route_.before_call)();
  views_->open(element);
  call_and_store(element, function_);
  fingerprints_.clear();
  release_arguments();
  views_->close();
  if (views_->is_any_held()) reclaim();
  // A ufunc runs no bytecode, so Python would not notice Ctrl-C by itself.
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

void PythonCall::call_on_same_buffers(const Element& element, nb::handle function) {
  release_arguments();
  call_and_store(element, function);
}

void PythonCall::call_and_store(const Element& element, nb::handle function) {
  nb::object value = invoke(function);
  if (!fingerprints_.empty()) check_unmoved();
  if (!value.is(route_.settled) && !is_settled(value)) finish(element, value);
}

void PythonCall::leave() {
  exit_scope();
  route_.idle_views.put(std::move(views_));
}

void PythonCall::release_arguments() {
  containers_.clear();
  if (std::exchange(has_copies_, false)) {
    for (nb::object& copy : views_->copies) copy.reset();
  }
  has_copied_result_ = false;
}

std::string PythonCall::fail(const Element& element) noexcept {
  fingerprints_.clear();
  release_arguments();
  // Wording the error may read an array on a device, which must happen on XLA's stream.
  return report_failure(element, views_.get(), [&] {
    try {
      exit_scope();
    } catch (nb::python_error& error) {
      error.discard_as_unraisable("leaving the scope of a failed jaxcb callback");
    }
  });
}

void PythonCall::exit_scope() {
  if (!scope_.is_valid()) return;
  nb::object scope = std::move(scope_);
  scope.attr(names::exit)(nb::none(), nb::none(), nb::none());
}

const nb::object& PythonCall::view(size_t port) {
  nb::object& view = views_->arrays[port];
  if (view.is_valid()) return view;
  view = views_->make(port);
  if (port >= frame_.plan.num_operands && route_.library.fingerprint) {
    fingerprints_.emplace_back(port, (*route_.library.fingerprint)(view));
  }
  return view;
}

const nb::object& PythonCall::array(size_t port) {
  if (has_copies_ && views_->copies[port].is_valid()) return views_->copies[port];
  Copy kind = route_.copies[port].load(std::memory_order_relaxed);
  if (kind == Copy::kNone) return view(port);

  bool is_result = port >= frame_.plan.num_operands;
  has_copies_ = true;
  has_copied_result_ |= is_result;
  nb::object& copy = views_->copies[port];
  copy = views_->copy(port);
  if (!copy.is_valid()) copy = route_.copy(view(port));
  if (kind == Copy::kDetached && !is_result) route_.protect(copy);
  return copy;
}

void PythonCall::check_unmoved() {
  for (const auto& [port, before] : fingerprints_) {
    const nb::object& result = views_->arrays[port];
    if (!before.equal((*route_.library.fingerprint)(result))) {
      route_.refuse_moved(port - frame_.plan.num_operands, result);
    }
  }
}

nb::object PythonCall::build(const Template& node) {
  if (node.kind == Template::Kind::kPort) return array(node.port);
  if (node.kind == Template::Kind::kConstant) return node.object;
  if (node.kind == Template::Kind::kWeakConstant) {
    nb::object constant = node.object();
    if (constant.is_none()) throw Misuse{"collected"};
    return constant;
  }

  bool is_tree = node.kind == Template::Kind::kTree;
  nb::object items = new_tuple(is_tree ? nb::handle(&PyTuple_Type) : nb::handle(node.object),
                               static_cast<Py_ssize_t>(node.children.size()));
  Py_ssize_t index = 0;
  for (const Template& child : node.children) {
    PyObject* item = build(child).release().ptr();
    PyTuple_SET_ITEM(items.ptr(), index++, item);
  }
  if (!is_tree) return items;
  nb::object tree = node.object(items);
  if (node.list_leaves) containers_.push_back({&node, tree, items});
  return tree;
}

bool PythonCall::Container::is_intact() const {
  nb::list found((*node->list_leaves)(tree));
  size_t count = 0;
  for (nb::handle leaf : leaves) {
    if (leaf.is_none()) continue;
    if (count == found.size() || !leaf.is(found[count++])) return false;
  }
  return count == found.size();
}

nb::object PythonCall::invoke(nb::handle function) {
  ArgumentStack stack(route_.arguments.size());
  for (const Template& node : route_.arguments) stack.push(build(node));
  size_t num_keywords = route_.keywords.size();
  size_t num_positional = route_.arguments.size() - num_keywords;
  return checked(PyObject_Vectorcall(function.ptr(), stack.items(),
                                     num_positional | PY_VECTORCALL_ARGUMENTS_OFFSET,
                                     num_keywords ? route_.keywords.ptr() : nullptr));
}

/// Whether a return value needs no more attention.
bool PythonCall::is_settled(nb::handle value) {
  if (has_copied_result_) return false;
  for (const Container& container : containers_) {
    if (!container.is_intact()) return false;
  }
  if (route_.returns_result) return route_.returned && try_return(*route_.returned, value);
  if (value.is_none()) return true;
  auto results = views_->arrays.begin() + static_cast<ptrdiff_t>(frame_.plan.num_operands);
  return std::any_of(results, views_->arrays.end(), [&](nb::handle out) { return out.is(value); });
}

/// If it gives up half way, `finish` stores every part again.
bool PythonCall::try_return(const Template& node, nb::handle value) {
  if (node.kind == Template::Kind::kPort) return views_->try_store(node.port, value);
  if (node.kind == Template::Kind::kConstant) return true;
  nb::object parts = node.kind == Template::Kind::kTree ? node.object(value) : nb::borrow(value);
  if (parts.is_none()) return false;
  if (!PyTuple_Check(parts.ptr()) && !PyList_Check(parts.ptr())) {
    return node.children.size() == 1 && try_return(node.children[0], parts);
  }
  // The fields of a named tuple may contradict its order.
  if (!PyTuple_CheckExact(parts.ptr()) && !PyList_CheckExact(parts.ptr())) return false;
  if (nb::len(parts) != node.children.size()) return false;
  for (size_t index = 0; index < node.children.size(); ++index) {
    if (!try_return(node.children[index], nb::object(parts[index]))) return false;
  }
  return true;
}

void PythonCall::finish(const Element& element, nb::handle value) {
  const Plan& plan = frame_.plan;
  nb::list trees, arrays, addresses, marks;
  for (const Container& container : containers_) trees.append(container.tree);
  for (size_t port = plan.num_operands; port < plan.ports.size(); ++port) {
    bool is_copy = views_->copies[port].is_valid();
    arrays.append(is_copy ? views_->copies[port] : view(port));
    addresses.append(is_copy ? 0 : reinterpret_cast<uintptr_t>(element.data[port]));
    std::string mark = scalar_mark(element, port);
    marks.append(nb::bytes(mark.data(), mark.size()));
  }
  route_.finish(value, trees, arrays, addresses, marks);
  for (size_t port = plan.num_operands; port < plan.ports.size(); ++port) {
    const nb::object& copy = views_->copies[port];
    if (copy.is_valid()) route_.copy_back(port - plan.num_operands, view(port), copy);
  }
}

/// An array is still referred to. That is an error, unless only garbage or a tool does so.
void PythonCall::reclaim() {
  std::vector<size_t> held;
  for (size_t port = 0; port < frame_.plan.ports.size(); ++port) {
    if (views_->is_held(port)) held.push_back(port);
  }
  bool are_copies_cheaper = nb::cast<bool>(route_.free_views());
  for (size_t port : held) {
    if (views_->is_held(port)) throw Misuse{"kept", port};
    if (are_copies_cheaper && route_.copies[port] == Copy::kNone) {
      route_.copies[port] = Copy::kDetached;
    }
  }
  views_->close();
}

}  // namespace jaxcb
