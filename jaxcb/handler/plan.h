// Everything about a call that is decided before run time. Built by jaxcb/_routes/route.py.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>
#include <nanobind/typing.h>

#include <array>
#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "jaxcb/handler/interrupts.h"
#include "jaxcb/handler/quick_mutex.h"

namespace jaxcb {

namespace nb = nanobind;

class Route;

/// A Python function. Its signature goes into the type stub.
template <class Signature>
using Function = nb::typed<nb::callable, Signature>;

/// Stands for Python's `Any` in such a signature.
using Any = nb::any;

using Sizes = nb::typed<nb::tuple, int, nb::ellipsis>;

inline Sizes to_tuple(const std::vector<int64_t>& sizes) { return nb::tuple(nb::cast(sizes)); }

/// What the function may do with a buffer, and what is in it beforehand.
enum class Role : uint8_t {
  kInput,    ///< Read-only.
  kDonor,    ///< An operand whose memory is also a result's.
  kFresh,    ///< A result that must be written.
  kScratch,  ///< A result that nobody reads.
  kZeroed,   ///< A result that starts as zeros.
  kUpdated,  ///< A result that starts as its donor's values.
};

/// How the audit keeps a function from changing an input.
enum class Guard : uint8_t {
  kNone,  ///< It need not, since the function cannot write to it.
  kAlone,
  kShared,  ///< Other calls read it at the same time, so to put its values back would be too late.
};

/// One operand or result.
struct PlannedPort {
  Role role;
  size_t donor;  ///< The operand that a kUpdated port aliases.
  bool passed;   ///< Whether the function gets an array for it.
  Guard guard;
  bool fortran;
  nb::object array_type;  ///< Of its NumPy view.
  nb::object dtype;
  nb::dlpack::dtype dlpack_dtype;  ///< Has no bits if DLPack lacks the type.
  size_t itemsize;
  size_t component_size;  ///< Half the item size for complex types.
  uint64_t invalid_bits;  ///< Turn any word into NaNs, or into values that the type never takes.

  bool writable() const { return role != Role::kInput && role != Role::kDonor; }
};

/// Keeps the calls of a function from overlapping. GPUs do not share a mutex, because one that
/// waits for another can deadlock against a collective.
struct Lock {
  std::array<QuickMutex, 64> by_device;
};

/// The first and last address of each buffer of a call.
using Ranges = std::vector<std::pair<uintptr_t, uintptr_t>>;

/// What the handler needs of Python when a call fails.
struct Reporter {
  /// The exception for a `Misuse`.
  Function<Any(std::string, size_t, int64_t)> misuse;
  /// From an exception, its element's index and the call's memory: the text of XLA's error.
  Function<std::string(Any, std::vector<int64_t>, Ranges, std::vector<Any>)> report;
  /// Cuts every array in the process off from the call's memory.
  Function<void(Ranges, std::vector<Any>)> rescue;
};

/// What the audit has learnt of a plan's function.
struct AuditRecord {
  std::vector<std::atomic<bool>> overwrites;  ///< By port. It gets copies of those.
  std::atomic<bool> has_passed{false};        ///< An audit in full.
  std::atomic<bool> meets_marks{false};       ///< A value of its own has been taken for a mark.
  std::atomic<int64_t> nanoseconds{0};        ///< That a call takes.
};

struct Plan {
  ~Plan();

  /// Makes the plan findable under the first free key from `preferred_key` on.
  void publish(uint64_t preferred_key);
  /// Returns null if no live plan has the key.
  static Plan* find(uint64_t key) noexcept;

  std::vector<PlannedPort> ports;  ///< Operands, then results.
  size_t num_operands;
  size_t batch_rank;  ///< Leading axes of every buffer; an operand's may be 1, to broadcast.
  size_t loop_rank;   ///< Those of them that the handler loops over.
  bool parallel;
  bool pure;
  bool has_peers;  ///< Whether other devices run the same program.
  bool may_nest;   ///< Whether the function may enter the handler again on its own thread.
  std::vector<std::shared_ptr<Lock>> locks;  ///< Sorted, so that all take them in one order.
  std::shared_ptr<Route> route;
  Reporter reporter;
  nb::object running_call;  ///< What Python is told of the call that a thread is in.

  uint64_t key = 0;
  uint64_t serial = 0;  ///< Unlike its address and its key, this never goes to a later plan.
  AuditRecord record{std::vector<std::atomic<bool>>(ports.size())};
  Peers peers{};
};

}  // namespace jaxcb
