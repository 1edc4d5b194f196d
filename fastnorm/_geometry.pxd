from fastnorm._call cimport Level, Loops


cdef struct Axis:
    Py_ssize_t size
    bint kept      # not reduced
    bint weighted  # the weight and bias vary along it
    bint masked    # the mask varies along it
    bint batch     # it is the array's axis 0
    Level level    # set by fit


cdef bint fit(Axis* axes, int rank, Loops* loops) noexcept nogil


cdef class Geometry:
    cdef Loops loops
    cdef readonly tuple sizes, weight_strides, mask_strides, levels
    cdef readonly Py_ssize_t weight_size
