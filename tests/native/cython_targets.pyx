from cpython.pycapsule cimport PyCapsule_New


cdef void _multiply_add(void* out, void** inputs) noexcept nogil:
    cdef float** values = <float**>inputs
    (<float*>out)[0] = values[0][0] * values[1][0] + values[2][0]


multiply_add = PyCapsule_New(<void*>_multiply_add, b"xla._CUSTOM_CALL_TARGET", NULL)


def first(float[:] x):
    """Demands a writable buffer, though it only reads."""
    return x[0]
