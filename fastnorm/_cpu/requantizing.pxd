# What the driver and the requantizing kernels share.

from libc.stdint cimport uint8_t

from fastnorm._elementwise cimport Calibration


# x and y are [row][channel][run], and scale and shift [channel]. The last row may be cut short.
cdef struct Requantizing:
    const uint8_t* x
    uint8_t* y
    bint is_unsigned
    float* scale
    float* shift
    Py_ssize_t channels, run


cdef struct RequantizingKernels:
    void (*calibrate)(const Calibration*, float* scale, float* shift) noexcept nogil
    void (*run)(const Requantizing*, Py_ssize_t start, Py_ssize_t stop) noexcept nogil
