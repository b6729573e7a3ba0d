#include "jaxcb/host/numpy_views.h"

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#define NPY_TARGET_VERSION NPY_2_0_API_VERSION
#include <numpy/arrayobject.h>

namespace jaxcb {
namespace {

constexpr npy_intp kLargestDetachedCopy = npy_intp{64} << 20;

// NumPy would allocate for a null pointer, which XLA may give for an empty buffer.
alignas(16) char nowhere[16];

PyArrayObject* as_array(nb::handle array) { return reinterpret_cast<PyArrayObject*>(array.ptr()); }

PyArrayObject_fields& fields(nb::handle array) {
  return *reinterpret_cast<PyArrayObject_fields*>(array.ptr());
}

nb::object typed_view(nb::handle type, char* data, const Layout& layout, nb::handle dtype,
                      bool writable, nb::handle owner) {
  auto* descriptor = reinterpret_cast<PyArray_Descr*>(dtype.inc_ref().ptr());
  std::vector<npy_intp> shape(layout.shape.begin(), layout.shape.end()), strides;
  for (int64_t stride : layout.strides) strides.push_back(stride * PyDataType_ELSIZE(descriptor));
  nb::object array = nb::steal(
      PyArray_NewFromDescr(reinterpret_cast<PyTypeObject*>(type.ptr()), descriptor,
                           static_cast<int>(shape.size()), shape.data(), strides.data(),
                           data ? data : nowhere, writable ? NPY_ARRAY_WRITEABLE : 0, nullptr));
  if (!array.is_valid() || PyArray_SetBaseObject(as_array(array), owner.inc_ref().ptr()) < 0) {
    throw nb::python_error();
  }
  return array;
}

/// The same array objects serve call after call; only their data pointers move.
class NumpyViews final : public Views {
 public:
  NumpyViews(const Plan& plan, bool protects_inputs)
      : plan_(plan), protects_inputs_(protects_inputs), states_(plan.ports.size()) {
    arrays.resize(states_.size());
    for (size_t port = 0; port < states_.size(); ++port) {
      if (plan.ports[port].passed) passed_.push_back(port);
    }
  }

  void open(const Element& element) override {
    for (size_t port : passed_) {
      if (!is_reusable(element.frame(), port)) rebuild(element.frame(), port);
      fields(arrays[port]).data = element.data[port] ? element.data[port] : nowhere;
    }
  }

  bool try_store(size_t port, nb::handle value) override {
    if (PyArray_IsScalar(value.ptr(), Generic)) {
      nb::object array = nb::steal(PyArray_FromScalar(value.ptr(), nullptr));
      if (!array.is_valid()) throw nb::python_error();
      return try_store(port, array);
    }
    if (!PyArray_CheckExact(value.ptr())) return false;
    PyArrayObject *from = as_array(value), *to = as_array(arrays[port]);
    if (PyArray_DESCR(from) != PyArray_DESCR(to) || !PyArray_SAMESHAPE(from, to)) return false;
    if (PyArray_CopyInto(to, from) < 0) throw nb::python_error();
    return true;
  }

  void close() override {
    for (size_t port : passed_) {
      // A weak reference could reach the array between calls, so it has to die.
      nb::object& array = arrays[port];
      if (array.is_valid() && fields(array).weakreflist && Py_REFCNT(array.ptr()) == 1) {
        array.reset();
      }
    }
  }

  bool is_held(size_t port) const override { return is_shared(port) || has_slices(port); }

  bool is_any_held() const override {
    return std::any_of(passed_.begin(), passed_.end(),
                       [this](size_t port) { return is_held(port); });
  }

  bool has_offspring() const override {
    return std::any_of(passed_.begin(), passed_.end(), [this](size_t port) {
      // NumPy makes an array of a subclass the base of its own slices.
      return has_slices(port) || (is_shared(port) && (fields(arrays[port])._buffer_info ||
                                                      !PyArray_CheckExact(arrays[port].ptr())));
    });
  }

  nb::list anchors() const override {
    nb::list anchors;
    for (const State& state : states_) {
      if (state.anchor.is_valid()) anchors.append(state.anchor);
    }
    return anchors;
  }

  void abandon() noexcept override {
    for (size_t port : passed_) {
      if (is_shared(port)) detach_array(arrays[port]);
      arrays[port].reset();
    }
  }

 private:
  struct State {
    /// The array's base. NumPy makes it the base of every slice too, so it counts them. Being
    /// read-only for an input, it also stops setflags(write=True).
    nb::object anchor;
    Layout layout;
    int flags = 0;
  };

  bool is_shared(size_t port) const {
    return arrays[port].is_valid() && Py_REFCNT(arrays[port].ptr()) > 1;
  }

  bool has_slices(size_t port) const {
    nb::handle anchor = states_[port].anchor;
    if (!anchor.is_valid()) return false;
    bool is_base = arrays[port].is_valid() && fields(arrays[port]).base == anchor.ptr();
    return Py_REFCNT(anchor.ptr()) > 1 + is_base;
  }

  /// The function may have changed the array's shape, dtype or flags, and XLA the buffer's shape.
  bool is_reusable(const Frame& frame, size_t port) const {
    if (!arrays[port].is_valid()) return false;
    const PyArrayObject_fields& array = fields(arrays[port]);
    const State& state = states_[port];
    size_t rank = state.layout.shape.size();
    if (array.flags != state.flags || array.base != state.anchor.ptr() ||
        static_cast<size_t>(array.nd) != rank ||
        reinterpret_cast<PyObject*>(array.descr) != plan_.ports[port].dtype.ptr()) {
      return false;
    }
    const int64_t* shape = frame.buffer(port).dims + plan_.loop_rank;
    auto itemsize = static_cast<int64_t>(plan_.ports[port].itemsize);
    for (size_t axis = 0; axis < rank; ++axis) {
      if (shape[axis] != state.layout.shape[axis] || shape[axis] != array.dimensions[axis] ||
          array.strides[axis] != state.layout.strides[axis] * itemsize) {
        return false;
      }
    }
    return true;
  }

  void rebuild(const Frame& frame, size_t index) {
    const PlannedPort& port = plan_.ports[index];
    State& state = states_[index];
    Layout empty;
    empty.shape = {0};
    empty.strides = {1};
    bool writable = port.writable() || !protects_inputs_;
    state.anchor = numpy_view(nowhere, empty, port.dtype, writable, nb::capsule(nowhere));
    state.layout = Layout(frame, index);
    arrays[index] =
        typed_view(port.array_type, nowhere, state.layout, port.dtype, writable, state.anchor);
    state.flags = fields(arrays[index]).flags;
  }

  const Plan& plan_;
  const bool protects_inputs_;
  std::vector<size_t> passed_;
  std::vector<State> states_;
};

/// Another library's arrays, each of which holds a NumPy view. They are made only if they are used.
class ConvertedViews final : public Views {
 public:
  // PyTorch has no read-only tensors, and warns of a read-only array.
  ConvertedViews(const Plan& plan, const ArrayLibrary& library)
      : library_(library), numpy_(plan, false) {
    arrays.resize(plan.ports.size());
  }

  void open(const Element& element) override { numpy_.open(element); }
  nb::object make(size_t port) override { return (*library_.make)(numpy_.arrays[port]); }

  nb::object copy(size_t port) override {
    nb::object copy = nb::steal(PyArray_NewCopy(as_array(numpy_.arrays[port]), NPY_KEEPORDER));
    if (!copy.is_valid()) throw nb::python_error();
    return (*library_.make)(copy);
  }

  bool try_store(size_t port, nb::handle value) override {
    nb::object converted = nb::steal(PyObject_CallOneArg(library_.store->ptr(), value.ptr()));
    if (converted.is_valid()) return numpy_.try_store(port, converted);
    if (!PyErr_ExceptionMatches(PyExc_Exception)) throw nb::python_error();
    PyErr_Clear();
    return false;
  }

  void close() override {
    for (nb::object& array : arrays) array.reset();
    numpy_.close();
  }

  bool is_held(size_t port) const override { return numpy_.is_held(port); }
  bool is_any_held() const override { return numpy_.is_any_held(); }
  bool has_offspring() const override { return numpy_.has_offspring(); }
  nb::list anchors() const override { return numpy_.anchors(); }

  void abandon() noexcept override {
    close();
    numpy_.abandon();
  }

 private:
  const ArrayLibrary& library_;
  NumpyViews numpy_;
};

}  // namespace

void import_numpy() {
  if (PyArray_ImportNumPyAPI() < 0) throw nb::python_error();
}

std::unique_ptr<Views> make_numpy_views(const Plan& plan, const ArrayLibrary& library) {
  if (library.kind == ArrayLibrary::Kind::kOverNumpy) {
    return std::make_unique<ConvertedViews>(plan, library);
  }
  return std::make_unique<NumpyViews>(plan, true);
}

nb::object numpy_view(char* data, const Layout& layout, nb::handle dtype, bool writable,
                      nb::handle owner) {
  return typed_view(nb::handle(&PyArray_Type), data, layout, dtype, writable, owner);
}

void detach_array(nb::handle array) noexcept {
  if (!PyArray_Check(array.ptr()) || PyArray_CHKFLAGS(as_array(array), NPY_ARRAY_OWNDATA)) return;
  PyArrayObject_fields& view = fields(array);
  PyObject* copy = nullptr;
  if (PyArray_NBYTES(as_array(array)) <= kLargestDetachedCopy) {
    copy =
        PyArray_FromArray(as_array(array), nullptr, NPY_ARRAY_ENSURECOPY | NPY_ARRAY_ENSUREARRAY);
    if (!copy) PyErr_Clear();
  }
  for (int axis = 0; axis < view.nd; ++axis) {
    if (copy) {
      view.strides[axis] = fields(copy).strides[axis];
    } else {
      view.dimensions[axis] = 0;
    }
  }
  view.data = copy ? fields(copy).data : nowhere;
  PyArray_UpdateFlags(as_array(array), NPY_ARRAY_UPDATE_ALL);
  Py_XSETREF(view.base, copy);
}

}  // namespace jaxcb
