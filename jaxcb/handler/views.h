// The arrays that a Python function gets over XLA's buffers.
#pragma once

#include <vector>

#include "jaxcb/handler/frame.h"

namespace jaxcb {

/// How the handler makes the arrays of one library.
struct ArrayLibrary {
  enum class Kind : uint8_t {
    kNumpy,
    kOverNumpy,    ///< `make` converts a NumPy view, and `store` converts an array to NumPy.
    kOverBuffers,  ///< `make` converts a Buffer.
    /// `make` turns a Buffer into a tuple. Its first item moves the others to an address, and gives
    /// the array among them to use there. They are all the objects that could keep the memory.
    /// If it gives no tuple, that is an array for this call alone.
    kMovable,
  };

  Kind kind;
  std::optional<Function<Any(Any)>> make;
  /// `store(out, value)` copies a value that needs no conversion, and says whether it has.
  std::optional<nb::object> store;
  /// If writing to an array can move it: something that changes when it does.
  std::optional<Function<Any(Any)>> fingerprint;
};

/// Used by one call at a time, with the GIL held.
class Views {
 public:
  virtual ~Views() = default;

  /// Points `arrays` at an element, or leaves them null until `make` is asked.
  virtual void open(const Element& element) = 0;
  virtual nb::object make(size_t port) { return arrays[port]; }
  /// A private copy of a port's array, or null if the library's own way is as good.
  virtual nb::object copy(size_t /*port*/) { return {}; }
  /// Copies a returned value into a port if that needs no conversion.
  virtual bool try_store(size_t port, nb::handle value) = 0;
  /// Lets go of whatever should not outlive the call.
  virtual void close() = 0;
  /// After `close`: whether somebody can still reach a port's memory.
  virtual bool is_held(size_t port) const = 0;
  virtual bool is_any_held() const = 0;
  /// After `close`: whether a slice or an export of an array may be alive.
  virtual bool has_offspring() const = 0;
  /// The objects that every NumPy slice of the arrays has among its bases.
  virtual nb::list anchors() const { return {}; }
  /// After a failure: cuts the arrays off from XLA's memory, for good.
  virtual void abandon() noexcept = 0;

  std::vector<nb::object> arrays;  ///< By port; null where the function gets none.
  std::vector<nb::object> copies;  ///< By port; null unless the function has got a private copy.
};

}  // namespace jaxcb
