#include "jaxcb/handler/native_route.h"

#include <cstring>
#include <map>
#include <stdexcept>
#include <utility>

#include "jaxcb/handler/interpreter.h"
#include "jaxcb/handler/route.h"

namespace jaxcb {
namespace {

constexpr size_t kMaxArguments = 128;
constexpr size_t kMaxFloatArguments = 8;

/// One argument of a machine-code function, as wide as a register.
struct NativeArgument {
  enum class Kind : uint8_t {
    kConstant,
    kFloat,  ///< The bits of a constant that travels in a floating-point register.
    kPort,
    kCopy,  ///< A private copy of a port.
    kPortList,
    kStream,
    kScratch,    ///< Room for a value that nobody reads.
    kException,  ///< Room for Numba's pointer to an exception.
  };

  Kind kind;
  intptr_t value;  ///< The constant, or the index of the (first) port.
};

struct NativeRoute final : Route {
  /// What the function's return value means.
  enum class Status : uint8_t { kNothing, kZeroIsSuccess, kNumba };
  using Failure = Function<Any(int, uintptr_t)>;
  using ForBatch = Function<std::vector<NativeArgument>(std::vector<int64_t>)>;

  Outcome run(const Frame& frame) override;
  const std::vector<NativeArgument>& arguments_for(const Frame& frame);

  uintptr_t address;
  std::vector<NativeArgument> arguments;
  /// Set if the partitioner may cut the batch, and the arguments depend on its shape.
  std::optional<ForBatch> for_batch;
  Status status;
  Failure failure;  ///< The exception for a status, and for Numba's pointer.
  /// May be null. The same function through Python, for debug() and once the code is outdated.
  std::shared_ptr<Route> fallback;
  std::atomic<bool> is_outdated{false};

  std::mutex mutex;  ///< Guards the next member. It is taken before the GIL.
  std::map<std::vector<int64_t>, std::vector<NativeArgument>> arguments_by_batch;
};

template <size_t>
using Register = intptr_t;

// In the calling conventions of x86-64 and Arm64, pointers and integers travel alike, the first
// eight floats have registers of their own, and extra arguments do no harm. The int is garbage for
// a void function, and then ignored.
template <size_t... kIndex>
int call_with(uintptr_t address, const double* f, [[maybe_unused]] const intptr_t* arguments,
              std::index_sequence<kIndex...>) {
  using D = double;
  return reinterpret_cast<int (*)(D, D, D, D, D, D, D, D, Register<kIndex>...)>(address)(
      f[0], f[1], f[2], f[3], f[4], f[5], f[6], f[7], arguments[kIndex]...);
}

constexpr size_t kArityStep = 4;

template <size_t kSteps>
int call_with_steps(uintptr_t address, const double* floats, const intptr_t* arguments) {
  return call_with(address, floats, arguments, std::make_index_sequence<kSteps * kArityStep>());
}

template <size_t... kSteps>
constexpr auto make_callers(std::index_sequence<kSteps...>) {
  return std::array{&call_with_steps<kSteps>...};
}

constexpr auto kCallers = make_callers(std::make_index_sequence<kMaxArguments / kArityStep + 1>());

constexpr int kNumbaReturnedNone = -2;

const std::vector<NativeArgument>& NativeRoute::arguments_for(const Frame& frame) {
  if (!for_batch) return arguments;
  std::vector<int64_t> batch_shape = frame.batch_shape();
  std::lock_guard guard(mutex);
  auto known = arguments_by_batch.find(batch_shape);
  if (known != arguments_by_batch.end()) return known->second;

  Interpreter interpreter;
  if (!interpreter) throw std::runtime_error(Interpreter::kClosedMessage);
  auto found = nb::cast<std::vector<NativeArgument>>((*for_batch)(batch_shape));
  return arguments_by_batch[batch_shape] = std::move(found);
}

class NativeCall final : public Caller {
 public:
  NativeCall(const Frame& frame, NativeRoute& route);

  void call(const Element& element) override;

 private:
  /// An argument that differs from element to element.
  struct Pointer {
    uint8_t position;
    bool is_copy;
    uint32_t port;
  };

  intptr_t address_for(const Frame& frame, const NativeArgument& argument, size_t position);
  void* copy_of(const Element& element, const Pointer& pointer);
  void fail(int status) const;

  const NativeRoute& route_;
  std::array<intptr_t, kMaxArguments> integers_;
  std::array<double, kMaxFloatArguments> floats_{};
  std::array<Pointer, kMaxArguments> pointers_;
  size_t num_integers_ = 0;
  size_t num_pointers_ = 0;
  intptr_t scratch_ = 0;
  uintptr_t exception_ = 0;
  std::vector<std::vector<std::max_align_t>> copies_;  ///< By port.
};

NativeCall::NativeCall(const Frame& frame, NativeRoute& route) : route_(route) {
  size_t count = 0, num_floats = 0;
  for (const NativeArgument& argument : route.arguments_for(frame)) {
    if (argument.kind == NativeArgument::Kind::kConstant) {
      integers_[count++] = argument.value;
    } else if (argument.kind == NativeArgument::Kind::kFloat) {
      std::memcpy(&floats_[num_floats++], &argument.value, sizeof(double));
    } else {
      integers_[count] = address_for(frame, argument, count);
      ++count;
    }
  }
  while (count % kArityStep) integers_[count++] = 0;
  num_integers_ = count;
}

intptr_t NativeCall::address_for(const Frame& frame, const NativeArgument& argument,
                                 size_t position) {
  if (argument.kind == NativeArgument::Kind::kPort ||
      argument.kind == NativeArgument::Kind::kCopy) {
    pointers_[num_pointers_++] = {static_cast<uint8_t>(position),
                                  argument.kind == NativeArgument::Kind::kCopy,
                                  static_cast<uint32_t>(argument.value)};
    return 0;
  }
  if (argument.kind == NativeArgument::Kind::kScratch) return reinterpret_cast<intptr_t>(&scratch_);
  if (argument.kind == NativeArgument::Kind::kStream)
    return reinterpret_cast<intptr_t>(frame.stream);
  if (argument.kind == NativeArgument::Kind::kPortList) {
    return reinterpret_cast<intptr_t>(this_thread().element.data.data() + argument.value);
  }
  // A kernel in object mode leaves its exception in the thread's state.
  if (!Interpreter::lasting_thread_state()) throw std::runtime_error(Interpreter::kClosedMessage);
  return reinterpret_cast<intptr_t>(&exception_);
}

void NativeCall::call(const Element& element) {
  for (size_t index = 0; index < num_pointers_; ++index) {
    const Pointer& pointer = pointers_[index];
    void* data = pointer.is_copy ? copy_of(element, pointer) : element.data[pointer.port];
    integers_[pointer.position] = reinterpret_cast<intptr_t>(data);
  }
  int status =
      kCallers[num_integers_ / kArityStep](route_.address, floats_.data(), integers_.data());
  if (status == 0 || route_.status == NativeRoute::Status::kNothing) return;
  if (route_.status != NativeRoute::Status::kNumba || status != kNumbaReturnedNone) fail(status);
}

void* NativeCall::copy_of(const Element& element, const Pointer& pointer) {
  size_t bytes = element.bytes[pointer.port];
  copies_.resize(element.data.size());
  auto& copy = copies_[pointer.port];
  copy.resize(bytes / sizeof(copy[0]) + 1);
  element.frame().memory.copy(copy.data(), element.data[pointer.port], bytes);
  return copy.data();
}

void NativeCall::fail(int status) const {
  Interpreter interpreter;
  if (!interpreter) throw std::runtime_error(Interpreter::kClosedMessage);
  if (!PyErr_Occurred()) {
    nb::object error = route_.failure(status, exception_);
    PyErr_SetObject(error.type().ptr(), error.ptr());
  }
  throw nb::python_error();
}

Outcome NativeRoute::run(const Frame& frame) {
  if (fallback && (is_debugging() || is_outdated)) return fallback->run(frame);
  return on_threads(frame, [&](bool /*is_helper*/, auto&& next) -> Outcome {
    Elements elements(frame);
    try {
      NativeCall call(frame, *this);
      while (elements.call(call, next())) elements.thread.interrupts.run_handlers();
      return std::nullopt;
    } catch (...) {
      return report_failure_without_gil(elements.thread.element);
    }
  });
}

}  // namespace

void bind_native_route(nb::module_& module) {
  using namespace nb::literals;
  module.attr("MAX_ARGUMENTS") = kMaxArguments;
  module.attr("MAX_FLOAT_ARGUMENTS") = kMaxFloatArguments;
  nb::enum_<NativeArgument::Kind>(module, "ArgumentKind")
      .value("CONSTANT", NativeArgument::Kind::kConstant)
      .value("FLOAT", NativeArgument::Kind::kFloat)
      .value("PORT", NativeArgument::Kind::kPort)
      .value("COPY", NativeArgument::Kind::kCopy)
      .value("PORT_LIST", NativeArgument::Kind::kPortList)
      .value("STREAM", NativeArgument::Kind::kStream)
      .value("SCRATCH", NativeArgument::Kind::kScratch)
      .value("EXCEPTION", NativeArgument::Kind::kException);
  nb::class_<NativeArgument>(module, "NativeArgument")
      .def(nb::init<NativeArgument::Kind, intptr_t>(), "kind"_a, "value"_a = 0)
      .def_ro("kind", &NativeArgument::kind);
  nb::enum_<NativeRoute::Status>(module, "Status")
      .value("NOTHING", NativeRoute::Status::kNothing)
      .value("ZERO_IS_SUCCESS", NativeRoute::Status::kZeroIsSuccess)
      .value("NUMBA", NativeRoute::Status::kNumba);
  nb::class_<NativeRoute, Route>(module, "NativeRoute", nb::is_weak_referenceable())
      .def(
          "__init__",
          [](NativeRoute* self, uintptr_t address, std::vector<NativeArgument> arguments,
             std::optional<NativeRoute::ForBatch> for_batch, NativeRoute::Status status,
             NativeRoute::Failure failure, std::shared_ptr<Route> fallback) {
            NativeRoute& route = *new (self) NativeRoute;
            route.address = address;
            route.arguments = std::move(arguments);
            route.for_batch = std::move(for_batch);
            route.status = status;
            route.failure = std::move(failure);
            route.fallback = std::move(fallback);
          },
          "address"_a, "arguments"_a, "for_batch"_a.none(), "status"_a, "failure"_a,
          "fallback"_a.none())
      .def("outdate", [](NativeRoute& self) { self.is_outdated = true; });
}

}  // namespace jaxcb
