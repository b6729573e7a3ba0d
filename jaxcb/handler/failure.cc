#include "jaxcb/handler/failure.h"

#include "jaxcb/handler/interpreter.h"
#include "jaxcb/handler/views.h"

namespace jaxcb {
namespace {

nb::object current_error(const Plan& plan) {
  try {
    throw;
  } catch (const nb::python_error& error) {
    return nb::borrow(error.value());
  } catch (const Misuse& misuse) {
    return plan.reporter.misuse(misuse.kind, misuse.port, misuse.detail);
  } catch (const std::exception& error) {
    return nb::handle(PyExc_RuntimeError)(error.what());
  }
}

Ranges address_ranges(const Element& element) {
  const Frame& frame = element.frame();
  Ranges ranges;
  for (size_t port = 0; port < frame.plan.ports.size(); ++port) {
    auto start = reinterpret_cast<uintptr_t>(frame.buffer(port).data);
    ranges.emplace_back(start, start + frame.bytes(port));
    start = reinterpret_cast<uintptr_t>(element.data[port]);  // It may be the audit's copy.
    ranges.emplace_back(start, start + element.bytes[port]);
  }
  return ranges;
}

int raise_pending(void* pointer) {
  nb::object error = nb::steal(static_cast<PyObject*>(pointer));
  PyErr_SetObject(error.type().ptr(), error.ptr());
  return -1;
}

// JAX turns every failure into an Exception, which a program may swallow. So an interrupt is
// raised once more, in the main thread.
void forward_interrupt(nb::handle error) {
  if (!error.is_valid() || !PyErr_GivenExceptionMatches(error.ptr(), PyExc_KeyboardInterrupt)) {
    return;
  }
  if (Py_AddPendingCall(raise_pending, error.inc_ref().ptr()) != 0) {
    error.dec_ref();
    PyErr_SetInterrupt();
  }
}

}  // namespace

std::string report_failure(const Element& element, Views* views,
                           const std::function<void()>& clean_up) noexcept {
  const Plan& plan = element.frame().plan;
  std::string text = "jaxcb: a callback failed, and so did the report of its error";
  nb::object error;
  try {
    error = current_error(plan);
    auto ranges = address_ranges(element);
    nb::list anchors = views ? views->anchors() : nb::list();
    text = nb::cast<std::string>(plan.reporter.report(error, element.index, ranges, anchors));
    anchors.clear();
    if (views) {
      views->close();
      if (views->has_offspring()) plan.reporter.rescue(ranges, views->anchors());
    }
  } catch (const nb::python_error& second) {
    if (second.matches(PyExc_KeyboardInterrupt)) error = nb::borrow(second.value());
    text += std::string(": ") + second.what();
  } catch (const std::exception& second) {
    text += std::string(": ") + second.what();
  }
  if (views) views->abandon();
  if (clean_up) clean_up();  // Before the interrupt, which would end it half way.
  forward_interrupt(error);
  return text;
}

std::string report_failure_without_gil(const Element& element) noexcept {
  Interpreter interpreter;
  return interpreter ? report_failure(element, nullptr) : Interpreter::kClosedMessage;
}

}  // namespace jaxcb
