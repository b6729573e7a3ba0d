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

/// A function's arguments, sorted into the registers that they travel in.
struct Registers {
  /// An integer register whose value is known only during the call.
  struct Blank {
    NativeArgument argument;
    size_t position;
  };

  Registers() = default;
  explicit Registers(const std::vector<NativeArgument>& arguments);

  std::vector<intptr_t> integers;  ///< Padded to a multiple of `kArityStep`.
  std::array<double, kMaxFloatArguments> floats{};
  std::vector<Blank> blanks;
};

struct NativeRoute final : Route {
  /// What the function's return value means.
  enum class Status : uint8_t { kNothing, kZeroIsSuccess, kNumba };
  using Failure = Function<Any(int, uintptr_t)>;
  using ForBatch = Function<std::vector<NativeArgument>(std::vector<int64_t>)>;

  Outcome run(const Frame& frame) override;
  const Registers& arguments_for(const Frame& frame);

  uintptr_t address;
  Registers arguments;
  /// Set if the partitioner may cut the batch, and the arguments depend on its shape.
  std::optional<ForBatch> for_batch;
  Status status;
  Failure failure;  ///< The exception for a status, and for Numba's pointer.
  /// May be null. The same function through Python, for debug() and once the code is outdated.
  std::shared_ptr<Route> fallback;
  std::atomic<bool> is_outdated{false};

  std::mutex mutex;  ///< Guards the next member. It is taken before the GIL.
  std::map<std::vector<int64_t>, Registers> arguments_by_batch;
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

Registers::Registers(const std::vector<NativeArgument>& arguments) {
  size_t num_floats = 0;
  for (const NativeArgument& argument : arguments) {
    if (argument.kind == NativeArgument::Kind::kFloat) {
      std::memcpy(&floats.at(num_floats++), &argument.value, sizeof(double));
      continue;
    }
    if (argument.kind != NativeArgument::Kind::kConstant) {
      blanks.push_back({argument, integers.size()});
    }
    integers.push_back(argument.value);
  }
  while (integers.size() % kArityStep) integers.push_back(0);
}

const Registers& NativeRoute::arguments_for(const Frame& frame) {
  if (!for_batch) return arguments;
  std::vector<int64_t> batch_shape = frame.batch_shape();
  std::lock_guard guard(mutex);
  auto known = arguments_by_batch.find(batch_shape);
  if (known != arguments_by_batch.end()) return known->second;

  Interpreter interpreter;
  if (!interpreter) throw std::runtime_error(Interpreter::kClosedMessage);
  auto found = nb::cast<std::vector<NativeArgument>>((*for_batch)(batch_shape));
  return arguments_by_batch[batch_shape] = Registers(found);
}

class NativeCall final : public Caller {
 public:
  NativeCall(const Frame& frame, NativeRoute& route)
      : route_(route), registers_(route.arguments_for(frame)) {
    std::copy(registers_.integers.begin(), registers_.integers.end(), integers_.begin());
    // A kernel in object mode leaves its exception in the thread's state.
    if (route.status == NativeRoute::Status::kNumba && !Interpreter::lasting_thread_state()) {
      throw std::runtime_error(Interpreter::kClosedMessage);
    }
  }

  void call(const Element& element) override;

 private:
  const void* address_for(const Element& element, const NativeArgument& argument);
  void* copy_of(const Element& element, size_t port);
  void fail(int status) const;

  const NativeRoute& route_;
  const Registers& registers_;
  std::array<intptr_t, kMaxArguments> integers_;
  intptr_t scratch_ = 0;
  uintptr_t exception_ = 0;
  std::vector<std::vector<std::max_align_t>> copies_;  ///< By port.
};

const void* NativeCall::address_for(const Element& element, const NativeArgument& argument) {
  using Kind = NativeArgument::Kind;
  auto port = static_cast<size_t>(argument.value);
  if (argument.kind == Kind::kPort) return element.data[port];
  if (argument.kind == Kind::kException) return &exception_;
  if (argument.kind == Kind::kScratch) return &scratch_;
  if (argument.kind == Kind::kPortList) return element.data.data() + port;
  return argument.kind == Kind::kStream ? element.frame().stream : copy_of(element, port);
}

void NativeCall::call(const Element& element) {
  for (const auto& [argument, position] : registers_.blanks) {
    integers_[position] = reinterpret_cast<intptr_t>(address_for(element, argument));
  }
  int status = kCallers[registers_.integers.size() / kArityStep](
      route_.address, registers_.floats.data(), integers_.data());
  if (status == 0 || route_.status == NativeRoute::Status::kNothing) return;
  if (route_.status != NativeRoute::Status::kNumba || status != kNumbaReturnedNone) fail(status);
}

void* NativeCall::copy_of(const Element& element, size_t port) {
  size_t bytes = element.bytes[port];
  copies_.resize(element.data.size());
  auto& copy = copies_[port];
  copy.resize(bytes / sizeof(copy[0]) + 1);
  element.frame().memory.copy(copy.data(), element.data[port], bytes);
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
            route.arguments = Registers(arguments);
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
