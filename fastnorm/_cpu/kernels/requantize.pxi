"""The kernels from 8 bits to 8: _elementwise.pxd gives their formulas.

This file is a whole module, built once for each instruction set. Its arithmetic is float32.
"""

from cpython.pycapsule cimport PyCapsule_New
from libc.math cimport fabsf, isnan, sqrt, sqrtf

from fastnorm._cpu.kernels.simd cimport LANES, load_float32, load_quantized, splat, store_int8, vec
from fastnorm._cpu.requantizing cimport Requantizing, RequantizingKernels
from fastnorm._elementwise cimport Calibration


cdef void calibrate(const Calibration* given, float* scale, float* shift) noexcept nogil:
    cdef Calibration c = given[0]  # A copy, which no store can change.
    cdef float rstd, one = 1, int8_range = 127.5
    cdef float second_eps = sqrtf(one + <float>c.eps)
    cdef double divisor
    cdef Py_ssize_t i
    for i in range(2):
        if c.ends[i] and (fabsf(c.ends[i][0]) > c.in_range or isnan(c.ends[i][0])):
            c.in_range = fabsf(c.ends[i][0])
    for i in range(c.channels):
        divisor = sqrt(c.var[i] + c.eps)
        rstd = <float>(1 / divisor)
        rstd = rstd if divisor != 0 else 0
        scale[i] = c.gamma[i] * rstd * c.in_range / c.out_range / second_eps
        shift[i] = (c.beta[i] - c.mean[i] * c.gamma[i] * rstd) * int8_range / c.out_range


cdef inline void requantize_vector(
    const Requantizing* r, Py_ssize_t at, int n, vec scale, vec shift
) noexcept nogil:
    store_int8(r.y + at, load_quantized(r.x + at, n, r.is_unsigned) * scale + shift, n)


cdef inline void across_channels(
    const Requantizing* r, Py_ssize_t at, Py_ssize_t stop, Py_ssize_t channel
) noexcept nogil:
    cdef const float* scale = r.scale + channel
    cdef const float* shift = r.shift + channel
    while at + LANES <= stop:
        requantize_vector(r, at, LANES, load_float32(scale, LANES), load_float32(shift, LANES))
        at, scale, shift = at + LANES, scale + LANES, shift + LANES
    cdef int n = stop - at
    if n:
        requantize_vector(r, at, n, load_float32(scale, n), load_float32(shift, n))


cdef inline void within_channel(
    const Requantizing* r, Py_ssize_t at, Py_ssize_t stop, Py_ssize_t channel
) noexcept nogil:
    cdef vec scale = splat(r.scale[channel]), shift = splat(r.shift[channel])
    while at + LANES <= stop:
        requantize_vector(r, at, LANES, scale, shift)
        at += LANES
    if at < stop:
        requantize_vector(r, at, stop - at, scale, shift)


cdef void requantize(const Requantizing* given, Py_ssize_t at, Py_ssize_t stop) noexcept nogil:
    cdef Requantizing r = given[0]
    cdef Py_ssize_t length = r.run if r.run > 1 else r.channels
    cdef Py_ssize_t channel = at // r.run % r.channels, end = at - at % length
    while at < stop:
        end = min(end + length, stop)
        if r.run > 1:
            within_channel(&r, at, end, channel)
        else:
            across_channels(&r, at, end, channel)
        at, channel = end, channel + 1 if r.run > 1 and channel + 1 < r.channels else 0


cdef RequantizingKernels kernels = RequantizingKernels(calibrate, requantize)
table = PyCapsule_New(&kernels, NULL, NULL)
