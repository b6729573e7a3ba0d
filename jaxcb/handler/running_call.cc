#include "jaxcb/handler/running_call.h"

#include <cstring>

#include "jaxcb/handler/numbers.h"
#include "jaxcb/handler/python_call.h"

namespace jaxcb {
namespace {

const Frame& frame() {
  if (const Frame* running = this_thread().frame) return *running;
  throw std::runtime_error("jaxcb: no callback is running on this thread");
}

const Element& element() {
  frame();
  return this_thread().element;
}

PythonCall& python_call() {
  if (PythonCall* running = this_thread().python_call) return *running;
  throw std::runtime_error("jaxcb: no Python function is running on this thread");
}

int64_t frame_number() {
  static nb::ft_mutex mutex;
  static int64_t frames = 0;
  const Frame& running = frame();
  nb::ft_lock_guard guard(mutex);
  if (running.number == 0) running.number = ++frames;
  return running.number;
}

std::pair<int64_t, int32_t> run_and_device() {
  return {frame().run ? *frame().run : -frame_number(), frame().device_id};
}

nb::bytes read_port(size_t port) {
  size_t size = element().bytes.at(port);
  auto bytes = nb::steal<nb::bytes>(PyBytes_FromStringAndSize(nullptr, size));
  if (!bytes.is_valid()) throw nb::python_error();
  frame().memory.copy(PyBytes_AS_STRING(bytes.ptr()), element().data[port], size);
  return bytes;
}

void fill_port(size_t port, nb::bytes pattern) {
  constexpr size_t kBlockSize = 1 << 16, kLargestByValue = 64;
  size_t size = element().bytes.at(port);
  if (size == 0) return;
  std::string block(pattern.c_str(), pattern.size());
  while (block.size() < std::min(size, kBlockSize)) block += block;
  const Memory& memory = frame().memory;
  char* data = element().data[port];
  // The driver takes these words by value, so that a residual's ticket needs no wait.
  if (frame().on_device && size <= kLargestByValue && size % sizeof(uint32_t) == 0) {
    for (size_t at = 0; at < size; at += sizeof(uint32_t)) {
      memory.put(data + at, sizeof(uint32_t), load<uint32_t>(block.data() + at));
    }
    return;
  }
  for (size_t at = 0; at < size; at += block.size()) {
    memory.upload(data + at, block.data(), std::min(block.size(), size - at));
  }
  memory.synchronize();
}

}  // namespace

void bind_running_call(nb::module_& module) {
  using namespace nb::literals;
  module.def(
      "running_call",
      [] {
        const Frame* running = this_thread().frame;
        return nb::borrow<Any>(running ? running->plan.running_call : nb::none());
      },
      "A description of the call that this thread is in, or None.");
  module.def(
      "finished_frames", [] { return this_thread().finished_frames; },
      "How many frames this thread has run.");
  module.def("current_stream", [] { return reinterpret_cast<uintptr_t>(frame().stream); });
  module.def("current_frame", &frame_number, "A number for this entry into the handler.");
  module.def("current_run", &run_and_device,
             "A number for this run of XLA's program, and the device. If XLA gives no number, "
             "each frame counts as a run.");
  module.def(
      "current_position",
      [] { return std::pair(to_tuple(element().index), to_tuple(frame().batch_shape())); },
      "The index of the element that the handler has reached, and the shape of its batch.");

  module.def(
      "is_interrupted", [] { return this_thread().interrupts.is_interrupted(); },
      "Whether Ctrl-C has come during this run, and should end it.");

  module.def("build",
             [](const Template& node) { return nb::borrow<Any>(python_call().build(node)); });
  module.def("call_on_same_buffers",
             [](nb::handle function) { python_call().call_on_same_buffers(element(), function); });
  module.def("has_held_views", [] { return python_call().has_held_views(); });
  module.def("port_address",
             [](size_t port) { return reinterpret_cast<uintptr_t>(element().data.at(port)); });
  module.def("port_shape", [](size_t port) { return to_tuple(Layout(frame(), port).shape); });
  module.def("read_port", &read_port, "A copy of its bytes. It waits for a device.");
  module.def("fill_port", &fill_port, "port"_a, "pattern"_a,
             "Repeats a pattern, which must not be empty, over a port's bytes.");
}

}  // namespace jaxcb
