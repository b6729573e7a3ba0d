#include "jaxcb/handler/native_route.h"

#include <cstring>
#include <map>
#include <stdexcept>
#include <utility>

#include "jaxcb/handler/interpreter.h"
#include "jaxcb/handler/numbers.h"
#include "jaxcb/handler/route.h"

namespace jaxcb {
namespace {

constexpr size_t kMaxArguments = 128;
constexpr size_t kMaxCArguments = 32;
constexpr size_t kMaxFloatArguments = 8;

/// A work array of up to this size gets its first values back before each call.
constexpr size_t kLargestReset = size_t{1} << 16;
constexpr size_t kWorkAlignment = 64;

/// One argument of a machine-code function, as wide as a register.
struct NativeArgument {
  enum class Kind : uint8_t {
    kConstant,
    kFloat,  ///< The bits of a constant that travels in a floating-point register.
    kPort,
    kValue,       ///< The number in a port.
    kFloatValue,  ///< The same, in a floating-point register.
    kWork,        ///< An address in `block`, of which each thread has a copy.
    kCopy,        ///< A private copy of a port.
    kPortList,
    kStream,
    kScratch,    ///< Room for a value that nobody reads.
    kException,  ///< Room for Numba's pointer to an exception.
    kResult,     ///< No argument: the port that gets the returned number.
  };
  /// An address and a size.
  using Block = std::pair<uintptr_t, size_t>;

  Kind kind;
  intptr_t value;  ///< The constant, or the index of the (first) port.
  Number in_port, in_c;
  Block block;
};

/// One thread's copies of the work arrays.
class Workspace {
 public:
  void reset() {
    for (auto& [block, copy] : copies_) {
      if (block.second <= kLargestReset) fill(block, copy);
    }
  }

  void* address_for(const NativeArgument& argument) {
    const NativeArgument::Block& block = argument.block;
    auto& copy = copies_[block];
    if (!copy) {
      copy.reset(new char[block.second + kWorkAlignment]);
      fill(block, copy);
    }
    return start(block, copy) + (static_cast<uintptr_t>(argument.value) - block.first);
  }

 private:
  using Copy = std::unique_ptr<char[]>;

  static char* start(const NativeArgument::Block& block, const Copy& copy) {
    return copy.get() + (block.first - reinterpret_cast<uintptr_t>(copy.get())) % kWorkAlignment;
  }
  static void fill(const NativeArgument::Block& block, const Copy& copy) {
    std::memcpy(start(block, copy), reinterpret_cast<const void*>(block.first), block.second);
  }

  std::map<NativeArgument::Block, Copy> copies_;
};

/// A function's arguments, sorted into the registers that they travel in.
struct Registers {
  /// A register whose value is known only during the call.
  struct Blank {
    NativeArgument argument;
    size_t position;
  };

  Registers() = default;
  explicit Registers(const std::vector<NativeArgument>& arguments);

  std::vector<intptr_t> integers;  ///< Padded to a multiple of `kArityStep`.
  std::array<double, kMaxFloatArguments> floats{};
  std::vector<Blank> blanks;
  std::optional<NativeArgument> result;
  bool has_work = false;
  /// Those that no call is using. The route's `work_mutex` guards them.
  mutable std::vector<std::unique_ptr<Workspace>> workspaces;
};

struct NativeRoute final : Route {
  /// What the function's return value means.
  enum class Status : uint8_t { kNothing, kZeroIsSuccess, kNumba };
  using Failure = Function<Any(int, uintptr_t)>;
  using ForBatch = Function<std::vector<NativeArgument>(std::vector<int64_t>)>;

  Outcome run(const Frame& frame) override;
  const Registers& arguments_for(const Frame& frame) {
    return for_batch ? arguments_for_shard(frame) : arguments;
  }
  const Registers& arguments_for_shard(const Frame& frame);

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
  std::mutex work_mutex;
};

template <size_t>
using Register = intptr_t;

// In the calling conventions of x86-64 and Arm64, pointers and integers travel alike, the first
// eight floats have registers of their own, and extra arguments do no harm. The result is garbage
// for a void function, and so are its upper bits for a narrower type.
template <class Result, size_t... kIndex>
Result call_with(uintptr_t address, const double* f, [[maybe_unused]] const intptr_t* arguments,
                 std::index_sequence<kIndex...>) {
  using D = double;
  return reinterpret_cast<Result (*)(D, D, D, D, D, D, D, D, Register<kIndex>...)>(address)(
      f[0], f[1], f[2], f[3], f[4], f[5], f[6], f[7], arguments[kIndex]...);
}

constexpr size_t kArityStep = 4;

template <class Result, size_t kSteps>
Result call_with_steps(uintptr_t address, const double* floats, const intptr_t* arguments) {
  return call_with<Result>(address, floats, arguments,
                           std::make_index_sequence<kSteps * kArityStep>());
}

template <class Result, size_t... kSteps>
constexpr auto make_callers(std::index_sequence<kSteps...>) {
  return std::array{&call_with_steps<Result, kSteps>...};
}

constexpr auto kCallers =
    make_callers<int64_t>(std::make_index_sequence<kMaxArguments / kArityStep + 1>());
constexpr auto kFloatCallers =
    make_callers<double>(std::make_index_sequence<kMaxCArguments / kArityStep + 1>());

constexpr int kNumbaReturnedNone = -2;

Registers::Registers(const std::vector<NativeArgument>& arguments) {
  size_t num_floats = 0;
  for (const NativeArgument& argument : arguments) {
    using Kind = NativeArgument::Kind;
    has_work |= argument.kind == Kind::kWork;
    if (argument.kind == Kind::kResult) {
      result = argument;
    } else if (argument.kind == Kind::kFloat || argument.kind == Kind::kFloatValue) {
      if (argument.kind == Kind::kFloatValue) blanks.push_back({argument, num_floats});
      std::memcpy(&floats.at(num_floats++), &argument.value, sizeof(double));
    } else {
      if (argument.kind != Kind::kConstant) blanks.push_back({argument, integers.size()});
      integers.push_back(argument.value);
    }
  }
  while (integers.size() % kArityStep) integers.push_back(0);
}

const Registers& NativeRoute::arguments_for_shard(const Frame& frame) {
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
    // In blocks of a known size, which need no call of memcpy.
    for (size_t at = 0; at < registers_.integers.size(); at += kArityStep) {
      std::copy_n(&registers_.integers[at], kArityStep, &integers_[at]);
    }
    // A kernel in object mode leaves its exception in the thread's state.
    if (route.status == NativeRoute::Status::kNumba && !Interpreter::lasting_thread_state()) {
      throw std::runtime_error(Interpreter::kClosedMessage);
    }
    if (!registers_.has_work) return;
    std::lock_guard guard(route_.work_mutex);
    if (registers_.workspaces.empty()) {
      workspace_ = std::make_unique<Workspace>();
    } else {
      workspace_ = std::move(registers_.workspaces.back());
      registers_.workspaces.pop_back();
    }
  }
  ~NativeCall() {
    if (!workspace_) return;
    std::lock_guard guard(route_.work_mutex);
    registers_.workspaces.push_back(std::move(workspace_));
  }

  void call(const Element& element) override;

 private:
  const void* address_for(const Element& element, const NativeArgument& argument);
  void* copy_of(const Element& element, size_t port);
  void fail(int status) const;

  NativeRoute& route_;
  const Registers& registers_;
  std::array<double, kMaxFloatArguments> floats_ = registers_.floats;
  std::unique_ptr<Workspace> workspace_;
  std::array<intptr_t, kMaxArguments> integers_;
  intptr_t scratch_ = 0;
  uintptr_t exception_ = 0;
  std::vector<std::vector<std::max_align_t>> copies_;  ///< By port.
};

const void* NativeCall::address_for(const Element& element, const NativeArgument& argument) {
  using Kind = NativeArgument::Kind;
  auto port = static_cast<size_t>(argument.value);
  if (argument.kind == Kind::kPort) return element.data[port];
  if (argument.kind == Kind::kWork) return workspace_->address_for(argument);
  if (argument.kind == Kind::kException) return &exception_;
  if (argument.kind == Kind::kScratch) return &scratch_;
  if (argument.kind == Kind::kPortList) return element.data.data() + port;
  return argument.kind == Kind::kStream ? element.frame().stream : copy_of(element, port);
}

void store(const Element& element, const NativeArgument& result, const void* number) {
  auto port = static_cast<size_t>(result.value);
  std::optional<uint64_t> word = convert(number, result.in_c, result.in_port);
  if (!word) throw Misuse{"too large to return", port};
  std::memcpy(element.data[port], &*word, result.in_port.size);
}

void NativeCall::call(const Element& element) {
  using Kind = NativeArgument::Kind;
  if (workspace_) workspace_->reset();
  for (const auto& [argument, position] : registers_.blanks) {
    if (argument.kind != Kind::kValue && argument.kind != Kind::kFloatValue) {
      integers_[position] = reinterpret_cast<intptr_t>(address_for(element, argument));
      continue;
    }
    auto port = static_cast<size_t>(argument.value);
    std::optional<uint64_t> word = convert(element.data[port], argument.in_port, argument.in_c);
    if (!word) throw Misuse{"too large to pass", port};
    void* place = argument.kind == Kind::kValue ? static_cast<void*>(&integers_[position])
                                                : &floats_[position];
    std::memcpy(place, &*word, sizeof(*word));
  }
  size_t steps = registers_.integers.size() / kArityStep;
  const std::optional<NativeArgument>& result = registers_.result;
  if (result && result->in_c.is_float()) {
    double number = kFloatCallers.at(steps)(route_.address, floats_.data(), integers_.data());
    return store(element, *result, &number);
  }
  int64_t returned = kCallers[steps](route_.address, floats_.data(), integers_.data());
  if (result) return store(element, *result, &returned);
  auto status = static_cast<int>(returned);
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

// Inlining all of it saves a small function 4% of its call.
[[gnu::flatten]] Outcome NativeRoute::run(const Frame& frame) {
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
  module.attr("MAX_C_ARGUMENTS") = kMaxCArguments;
  module.attr("MAX_FLOAT_ARGUMENTS") = kMaxFloatArguments;
  nb::enum_<NativeArgument::Kind>(module, "ArgumentKind")
      .value("CONSTANT", NativeArgument::Kind::kConstant)
      .value("FLOAT", NativeArgument::Kind::kFloat)
      .value("PORT", NativeArgument::Kind::kPort)
      .value("VALUE", NativeArgument::Kind::kValue)
      .value("FLOAT_VALUE", NativeArgument::Kind::kFloatValue)
      .value("WORK", NativeArgument::Kind::kWork)
      .value("RESULT", NativeArgument::Kind::kResult)
      .value("COPY", NativeArgument::Kind::kCopy)
      .value("PORT_LIST", NativeArgument::Kind::kPortList)
      .value("STREAM", NativeArgument::Kind::kStream)
      .value("SCRATCH", NativeArgument::Kind::kScratch)
      .value("EXCEPTION", NativeArgument::Kind::kException);
  nb::class_<NativeArgument>(module, "NativeArgument")
      .def(
          "__init__",
          [](NativeArgument* self, NativeArgument::Kind kind, intptr_t value, std::string in_port,
             std::string in_c, NativeArgument::Block block) {
            new (self) NativeArgument{kind, value, Number(in_port), Number(in_c), block};
          },
          "kind"_a, "value"_a = 0, "in_port"_a = "i8", "in_c"_a = "i8",
          "block"_a = NativeArgument::Block())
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
