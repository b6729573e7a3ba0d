// Checks that a function writes every element of its results, and changes none of its inputs.
//
// A buffer is audited in full in a plan's first frame, under debug(), and whenever that is cheap
// beside the function. Otherwise it is sampled. On a device, where looking means waiting for the
// stream, it is not looked at then.
#pragma once

#include "jaxcb/handler/failure.h"
#include "jaxcb/handler/marks.h"

namespace jaxcb {

/// Memory for a copy of an input.
class Spare {
 public:
  Spare() = default;
  Spare(Spare&& other) noexcept { *this = std::move(other); }
  Spare& operator=(Spare&& other) noexcept;
  ~Spare() { release(); }

  /// Aligned as `original` is, since an FFT plan or a vector load may depend on that.
  char* like(const Extent& original, const Memory& memory);
  void release() noexcept;
  size_t capacity() const { return capacity_; }

 private:
  const Memory* memory_ = nullptr;
  char* block_ = nullptr;
  size_t capacity_ = 0;
};

/// One thread's checks. It is reused from frame to frame, so that a small call allocates nothing.
class Audit {
 public:
  void begin(const Element& element, bool debug, bool has_new_ports);
  /// Calls the function, and throws a `Misuse` for what it has done wrong.
  template <class Call>
  void call(Call& caller, Element& element) {
    is_routine_ ? call_on_small_buffers(caller, element) : call_in_general(caller, element);
  }
  /// Frees the copies, which the arrays of a failed call point at until it has been reported.
  void end() noexcept;

 private:
  struct Result {
    size_t port;
    const PlannedPort* planned;
    Extent extent;
  };

  struct Input {
    size_t port;
    Extent extent;
    /// If not, a copy that there may be is for comparing, and for putting the values back.
    bool lends_copy;
    char* copy;
    uint64_t checksum;
    Spare spare;
  };

  /// The first `size` of `items`. The others keep their memory for a later frame.
  struct Inputs {
    Input* begin() { return items.data(); }
    Input* end() { return items.data() + size; }

    std::vector<Input> items;
    size_t size = 0;
  };

  /// What `call_in_general` does once `is_routine_` holds, with its choices already made.
  template <class Call>
  void call_on_small_buffers(Call& caller, Element& element) {
    element.mark = next_mark(element.mark);
    for (Result& result : results_) {
      result.extent.data = element.data[result.port];
      mark_for(result, element).fill(result.extent.data, result.extent.bytes);
    }
    for (Input& input : inputs_) {
      input.extent.data = element.data[input.port];
      std::memcpy(input.copy, input.extent.data, input.extent.bytes);
    }
    try {
      caller.call(element);
    } catch (...) {
      check_inputs(element);
      throw;
    }
    for (const Input& input : inputs_) {
      if (std::memcmp(input.copy, input.extent.data, input.extent.bytes) == 0) continue;
      check_inputs(element);
      break;
    }
    for (const Result& result : results_) {
      Extent whole{result.extent.data, result.extent.bytes, Depth::kWhole};
      if (mark_for(result, element).survives(whole, nullptr)) return investigate(caller, element);
    }
  }

  static Mark mark_for(const Result& result, const Element& element) {
    return {*result.planned, element.mark};
  }

  void call_in_general(Caller& caller, Element& element);
  void list_buffers(const Element& element);
  bool prepare_routine();
  void choose_depths(const Element& element);
  Depth depth_for(size_t bytes, bool is_required, int64_t& budget) const;
  void run(Caller& caller, Element& element);
  void time(Caller& caller, const Element& element);
  void guard(Input& input, Element& element);
  bool has_changed(const Input& input) const;
  void check_inputs(const Element& element);
  void repair(const Input& input, const Element& element, std::optional<Misuse>& misuse);
  void investigate(Caller& caller, Element& element);

  const Frame* frame_ = nullptr;
  const Memory* device_ = nullptr;
  std::vector<Result> results_;
  Inputs inputs_;
  bool debug_ = false;
  bool is_first_frame_ = false;
  bool has_passed_one_ = false;
  bool has_large_buffer_ = false;
  /// Every buffer is small and on the host, and the function gets XLA's own.
  bool is_routine_ = false;
  unsigned untimed_calls_ = 0;
};

/// The bytes that a 0-d result starts with until it is written; empty for any other result.
std::string scalar_mark(const Element& element, size_t port);

}  // namespace jaxcb
