cimport cython
from libc.stdint cimport uintptr_t

from fastnorm._call cimport DType

cdef enum:
    MAX_AXES = 64
    HOST = -1  # the device that Python code calls CPU


@cython.final
cdef class Element:
    cdef str spelling
    cdef DType dtype
    cdef DType float_type  # what it computes as
    cdef Py_ssize_t size


@cython.final
cdef class View:
    cdef readonly object obj  # the library's own array, which keeps the memory alive
    cdef readonly object library
    cdef readonly uintptr_t pointer
    cdef readonly int device
    cdef readonly bint native  # its memory holds its values as `dtype`, in native byte order
    cdef readonly bint writable
    cdef Element element
    cdef int rank
    cdef Py_ssize_t sizes[MAX_AXES]
    cdef Py_ssize_t steps[MAX_AXES]  # in bytes
    cdef uintptr_t start, stop  # of its memory; equal if it is empty

    cdef bint has_shape(self, int rank, const Py_ssize_t* shape) noexcept
    cdef bint has_strides(self, const Py_ssize_t* strides) noexcept


cdef class Operands:
    cdef readonly View x
    cdef list targets  # (name, view)

    cdef View take(self, obj, str name, int rank, const Py_ssize_t* shape)
    cdef View take_target(self, obj, str name, int rank, const Py_ssize_t* shape, int dtype)


cpdef View view(obj, str name)
# A torch tensor's view, or None unless it is an ordinary one. Gradients and tracers are left to the
# caller, which is fastnorm.torch.
cdef View view_of_tensor(tensor)
# A new array of x's library and device, with dense strides in elements. It sets `address`.
cdef allocate(
    View x, int rank, const Py_ssize_t* shape, const Py_ssize_t* strides, DType dtype,
    uintptr_t* address,
)
cdef tuple as_tuple(int count, const Py_ssize_t* values)
