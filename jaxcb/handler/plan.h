// Everything about a call that is decided before run time. Built by jaxcb/_lowering/plan.py.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <array>
#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

namespace jaxcb {

namespace nb = nanobind;

class Shortcut;
class Views;

/// What the function may do with a buffer, and what is in it beforehand.
enum class Role : uint8_t {
  kInput,    ///< Read-only.
  kDonor,    ///< An operand whose memory is also a result's.
  kFresh,    ///< A result that must be written.
  kScratch,  ///< A result that nobody reads.
  kZeroed,   ///< A result that starts as zeros.
  kUpdated,  ///< A result that starts as its donor's values.
};

/// One operand or result.
struct PlannedPort {
  Role role;
  size_t donor;  ///< The operand that a kUpdated port aliases.
  bool passed;   ///< Whether the function gets an array for it.
  bool fortran;
  nb::object dtype;
  nb::dlpack::dtype dlpack_dtype;  ///< Has no bits if DLPack lacks the type.
  size_t itemsize;
  size_t component_size;  ///< Half the item size for complex types.
  uint64_t invalid_bits;  ///< Turn any word into NaNs, or into values that the type never takes.

  bool writable() const { return role != Role::kInput && role != Role::kDonor; }
};

/// How to build one Python argument from the ports' arrays.
struct Recipe {
  enum class Kind : uint8_t { kConstant, kWeakConstant, kPort, kCopy, kTuple, kTree };

  Kind kind;
  /// By kind: the constant, a weak reference, None, a function of the port's array, the tuple's
  /// type, or a function of a list of leaves.
  nb::object object;
  size_t port;
  std::vector<Recipe> children;
  /// For a tree in which the function could rebind a result: lists its leaves. Otherwise None.
  nb::object list_leaves;
};

/// How the handler makes the arrays of one library. The objects are Python functions, or None.
struct ArrayLibrary {
  enum class Kind : uint8_t {
    kNumpy,
    kOverNumpy,    ///< `make` converts a NumPy view, and `store` converts an array to NumPy.
    kOverBuffers,  ///< `make` converts a Buffer.
    /// `make` turns a Buffer into a tuple. Its first item moves the others to an address, and gives
    /// the array among them to use there. They are all the objects that could keep the memory.
    kMovable,
  };

  Kind kind;
  nb::object make;
  /// `store(out, value)` copies a value that needs no conversion, and says whether it has.
  nb::object store;
  /// If writing to an array can move it: something that changes when it does.
  nb::object fingerprint;
};

struct PythonTarget {
  nb::object function;
  bool weak;                      ///< `function` is a weak reference.
  std::vector<Recipe> arguments;  ///< Positional ones, then those in `keywords`.
  nb::tuple keywords;
  ArrayLibrary library;
  bool returns_result;  ///< The function has no `out`.
  /// Where the parts of a returned result go, if the handler may copy them by itself. The object of
  /// a tree lists a value's leaves, or gives None if it has another structure.
  std::optional<Recipe> returned;
  /// None, or a function of the device and the stream. It gives None, or a context it has entered.
  nb::object enter_scope;
  bool through_hook;  ///< The `invoke` hook makes the calls. Guarded by the GIL, since it can
                      ///< change.
  bool calls_jax;
};

/// One machine word passed to a native function.
struct Word {
  enum class Kind : uint8_t {
    kConstant,
    kFloat,  ///< The bits of a constant that travels in a floating-point register.
    kPort,
    kCopy,  ///< A private copy of a port.
    kPortList,
    kStream,
    kScratch,    ///< Room for a word that nobody reads.
    kException,  ///< Room for Numba's pointer to an exception.
  };

  Kind kind;
  intptr_t value;  ///< The constant, or the index of the (first) port.
};

struct NativeTarget {
  /// What the function's return value means.
  enum class Status : uint8_t { kNothing, kZeroIsSuccess, kNumba };

  uintptr_t address;
  std::vector<Word> words;
  Status status;
  bool words_follow_shapes;  ///< Ask the `native_words` hook once for each new set of shapes.
};

/// Keeps the calls of a function from overlapping. GPUs do not share a mutex, because one that
/// waits for another can deadlock against a collective.
struct Lock {
  std::array<std::mutex, 64> by_device;
};

struct Plan {
  Plan();
  ~Plan();

  /// Makes the plan findable under the first free key from `preferred_key` on.
  void publish(uint64_t preferred_key);
  /// Returns null if no live plan has the key.
  static Plan* find(uint64_t key) noexcept;

  uint64_t key = 0;
  std::vector<PlannedPort> ports;  ///< Operands, then results.
  size_t num_operands = 0;
  size_t batch_rank = 0;  ///< Leading axes of every buffer; an operand's may be 1, to broadcast.
  size_t loop_rank = 0;   ///< Those of them that the handler loops over.
  bool parallel = false;
  bool pure = true;
  std::optional<size_t> mask;  ///< A boolean operand. Where it is all false, a call gives zeros.
  std::vector<std::shared_ptr<Lock>> locks;  ///< Sorted, so that all take them in one order.
  nb::object hooks;                          ///< A jaxcb._runtime.hooks.Hooks.
  std::optional<PythonTarget> python;
  std::optional<NativeTarget> native;  ///< Beside `python`, it is the same function's machine code.
  std::shared_ptr<Shortcut> shortcut;  ///< May be null.

  // What earlier calls have left or found out.
  std::vector<std::unique_ptr<Views>> idle_views;  ///< Guarded by the GIL.
  std::atomic<bool> writes_sparsely{false};        ///< Samples miss its writes, so mark everything.
  std::mutex words_mutex;
  std::map<std::vector<int64_t>, std::vector<Word>> words_by_shapes;
};

}  // namespace jaxcb
