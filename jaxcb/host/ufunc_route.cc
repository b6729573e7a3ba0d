#include "jaxcb/host/ufunc_route.h"

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#define NPY_TARGET_VERSION NPY_2_0_API_VERSION
#define NO_IMPORT_ARRAY
#define PY_ARRAY_UNIQUE_SYMBOL jaxcb_unused_array_api
#include <numpy/arrayobject.h>
#include <numpy/npy_math.h>
#include <numpy/ufuncobject.h>

#include <cfenv>

#include "jaxcb/handler/interpreter.h"
#include "jaxcb/handler/route.h"
#include "jaxcb/host/float_mode.h"

namespace jaxcb {
namespace {

constexpr size_t kMostPorts = 16;
constexpr size_t kMostAxes = NPY_MAXDIMS;
constexpr int64_t kSmallestShare = 16, kLargestShare = 16384, kShares = 64;

/// The batch, with neighbouring axes merged wherever every port allows it. The innermost is first.
class Walk {
 public:
  explicit Walk(const Frame& frame) : frame_(frame), ports_(frame.plan.ports.size()) {
    std::array<npy_intp, kMostPorts> extents;
    for (size_t port = 0; port < ports_; ++port) {
      extents[port] = strides_[0][port] = static_cast<npy_intp>(frame.plan.ports[port].itemsize);
    }
    sizes_[0] = 1;
    for (size_t axis = frame.plan.batch_rank; axis-- > 0;) {
      int64_t size = frame.batch_size(axis);
      if (size == 1) continue;
      bool continues = rank_ > 0;
      for (size_t port = 0; port < ports_; ++port) {
        bool is_mapped = frame.buffer(port).dims[axis] != 1;
        strides_[rank_][port] = is_mapped ? extents[port] : 0;
        if (is_mapped) extents[port] *= size;
        continues =
            continues && strides_[rank_][port] == strides_[rank_ - 1][port] * sizes_[rank_ - 1];
      }
      if (continues) {
        sizes_[rank_ - 1] *= size;
      } else {
        sizes_[rank_++] = size;
      }
      total *= size;
    }
  }

  /// Returns false if the loop has set a Python exception, which is then dropped.
  bool run(PyUFuncGenericFunction loop, void* data, int64_t start, int64_t stop) const {
    PyThreadState* thread = Interpreter::lasting_thread_state();
    if (!thread) return false;
    std::array<char*, kMostPorts> pointers;
    while (start < stop) {
      for (size_t port = 0; port < ports_; ++port) {
        pointers[port] = static_cast<char*>(frame_.buffer(port).data);
      }
      int64_t rest = start;
      for (size_t axis = 0; rest > 0; rest /= sizes_[axis++]) {
        int64_t index = rest % sizes_[axis];
        for (size_t port = 0; port < ports_; ++port) pointers[port] += index * strides_[axis][port];
      }
      npy_intp count = std::min(stop - start, sizes_[0] - (start ? start % sizes_[0] : 0));
      start += count;
      loop(pointers.data(), &count, strides_[0].data(), data);
      if (Interpreter::has_exception(*thread)) {
        if (Interpreter interpreter; interpreter) Interpreter::drop_exception();
        return false;
      }
    }
    return true;
  }

  int64_t total = 1;

 private:
  const Frame& frame_;
  const size_t ports_;
  size_t rank_ = 0;
  std::array<int64_t, kMostAxes> sizes_;
  std::array<std::array<npy_intp, kMostPorts>, kMostAxes> strides_;
};

int to_numpy_flags(int raised) {
  return (raised & FE_DIVBYZERO ? NPY_FPE_DIVIDEBYZERO : 0) |
         (raised & FE_OVERFLOW ? NPY_FPE_OVERFLOW : 0) |
         (raised & FE_UNDERFLOW ? NPY_FPE_UNDERFLOW : 0) |
         (raised & FE_INVALID ? NPY_FPE_INVALID : 0);
}

class UfuncRoute final : public Route {
 public:
  UfuncRoute(nb::object owner, size_t index, Function<bool()> may_use_threads,
             std::shared_ptr<Route> fallback)
      : owner_(std::move(owner)),
        may_use_threads_(std::move(may_use_threads)),
        fallback_(std::move(fallback)) {
    const auto& ufunc = *reinterpret_cast<PyUFuncObject*>(owner_.ptr());
    name_ = ufunc.name;
    loop = ufunc.functions ? ufunc.functions[index] : nullptr;
    data_ = ufunc.data ? ufunc.data[index] : nullptr;
    if (static_cast<size_t>(ufunc.nargs) > kMostPorts) loop = nullptr;
  }

  /// If the loop fails, the frame is run from Python, which gives the error its usual form.
  Outcome run(const Frame& frame) override {
    if (is_debugging() || !run_loop(frame)) {
      Frame alone = frame;  // SciPy's error settings hold only on this thread.
      alone.pool = nullptr;
      return fallback_->run(alone);
    }
    try {
      this_thread().interrupts.run_handlers();
      return std::nullopt;
    } catch (...) {
      return report_failure_of(frame);
    }
  }

  PyUFuncGenericFunction loop;

 private:
  bool run_loop(const Frame& frame) const {
    if (frame.plan.batch_rank > kMostAxes) return false;
    Walk walk(frame);
    std::atomic<int> raised{0};
    auto run_part = [&](int64_t start, int64_t stop) {
      take_float_errors();
      bool is_done = walk.run(loop, data_, start, stop);
      if (int errors = take_float_errors()) raised |= errors;
      return is_done;
    };

    if (frame.plan.parallel && frame.pool && walk.total > kSmallestShare && may_use_threads()) {
      int64_t share = std::clamp(walk.total / kShares, kSmallestShare, kLargestShare);
      auto work = [&](bool /*is_helper*/, const NextPosition& next) -> Outcome {
        for (int64_t part = next(); part >= 0; part = next()) {
          if (!run_part(part * share, std::min((part + 1) * share, walk.total))) return "";
        }
        return std::nullopt;
      };
      if (share_work(*frame.pool, (walk.total + share - 1) / share, work)) return false;
    } else if (!run_part(0, walk.total)) {
      return false;
    }
    return raised == 0 || report(raised);
  }

  bool may_use_threads() const {
    Interpreter interpreter;
    if (!interpreter) return false;
    nb::object answer = nb::steal(PyObject_CallNoArgs(may_use_threads_.ptr()));
    if (!answer.is_valid()) Interpreter::drop_exception();
    return answer.is(Py_True);
  }

  /// Follows np.errstate. Returns false if that means an exception.
  bool report(int raised) const {
    Interpreter interpreter;
    if (!interpreter) return false;
    if (PyUFunc_GiveFloatingpointErrors(name_, to_numpy_flags(raised)) == 0) return true;
    Interpreter::drop_exception();
    return false;
  }

  nb::object owner_;
  nb::object may_use_threads_;
  std::shared_ptr<Route> fallback_;
  const char* name_;
  void* data_;
};

}  // namespace

void bind_ufunc_route(nb::module_& module) {
  using namespace nb::literals;
  module.def(
      "ufunc_route",
      [](nb::object ufunc, size_t index, Function<bool()> may_use_threads,
         std::shared_ptr<Route> fallback) -> std::optional<std::shared_ptr<Route>> {
        if (PyUFunc_ImportUFuncAPI() < 0) throw nb::python_error();
        auto made = std::make_shared<UfuncRoute>(std::move(ufunc), index,
                                                 std::move(may_use_threads), std::move(fallback));
        return made->loop ? std::optional(made) : std::nullopt;
      },
      "ufunc"_a, "index"_a, "may_use_threads"_a, "fallback"_a,
      "The loop for `ufunc.types[index]`, or None if NumPy does not publish it.");
}

}  // namespace jaxcb
