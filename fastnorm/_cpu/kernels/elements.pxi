# Reads any type as float64, and writes any float type. It needs nothing from the includer.

from libc.stdint cimport int8_t, int32_t, int64_t, uint32_t, uint64_t
from libc.string cimport memcpy

from fastnorm._call cimport (
    BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, INT8, INT16, INT32, INT64, UINT16, UINT32, UINT64,
)
from fastnorm._cpu.kernels.simd cimport (
    LANES, load, load_bfloat16, load_float16, load_float32, load_int16, load_uint16, real, store,
    store_bfloat16, store_float16, store_float32, vec,
)


cdef extern from "simd_gather.h" nogil:
    ctypedef struct Stage:
        real* values
    vec load_bytes(const void* p, int n)


cdef inline vec read(const char* x, int dtype, Py_ssize_t at, int n) noexcept nogil:
    if dtype == FLOAT64:
        return load(<const real*>(x + 8 * at), n)
    if dtype == FLOAT32:
        return load_float32(x + 4 * at, n)
    if dtype == FLOAT16:
        return load_float16(x + 2 * at, n)
    if dtype == BFLOAT16:
        return load_bfloat16(x + 2 * at, n)
    if dtype == INT16:
        return load_int16(x + 2 * at, n)
    if dtype == UINT16:
        return load_uint16(x + 2 * at, n)
    return load_bytes(x + at, n)


cdef inline void write(char* y, int dtype, Py_ssize_t at, vec v, int n, bint stream) noexcept nogil:
    if dtype == FLOAT64:
        store(<real*>(y + 8 * at), v, n, stream)
    elif dtype == FLOAT32:
        store_float32(y + 4 * at, v, n, stream)
    elif dtype == FLOAT16:
        store_float16(y + 2 * at, v, n, stream)
    else:
        store_bfloat16(y + 2 * at, v, n, stream)


ctypedef fused whole_t:
    int8_t
    int32_t
    uint32_t
    int64_t
    uint64_t


cdef inline void widen_each(whole_t value, real* to, const char* x, int count) noexcept nogil:
    cdef int i
    for i in range(count):
        memcpy(&value, x + i * sizeof(value), sizeof(value))
        to[i] = value


cdef inline void widen_vectors(real* to, const char* x, int dtype, int count) noexcept nogil:
    cdef Py_ssize_t at = 0
    while at + LANES <= count:
        store(to + at, read(x, dtype, at, LANES), LANES, False)
        at += LANES
    if at < count:
        store(to + at, read(x, dtype, at, count - at), count - at, False)


cdef void widen(real* to, const char* x, int dtype, int count) noexcept nogil:
    cdef int at = 0
    if dtype == BOOL:
        for at in range(count):
            to[at] = x[at] != 0  # Pillow's True is 255.
    elif dtype == INT8:
        widen_each[int8_t](0, to, x, count)
    elif dtype == INT32:
        widen_each[int32_t](0, to, x, count)
    elif dtype == UINT32:
        widen_each[uint32_t](0, to, x, count)
    elif dtype == INT64:
        widen_each[int64_t](0, to, x, count)
    elif dtype == UINT64:
        widen_each[uint64_t](0, to, x, count)
    elif dtype == FLOAT32:
        widen_vectors(to, x, FLOAT32, count)
    elif dtype == FLOAT64:
        widen_vectors(to, x, FLOAT64, count)
    else:
        widen_vectors(to, x, dtype, count)


cdef inline void narrow_vectors(char* y, const real* values, int dtype, int count) noexcept nogil:
    cdef Py_ssize_t at = 0
    while at + LANES <= count:
        write(y, dtype, at, load(values + at, LANES), LANES, False)
        at += LANES
    if at < count:
        write(y, dtype, at, load(values + at, count - at), count - at, False)


cdef inline void narrow(char* y, const real* values, int dtype, int count) noexcept nogil:
    if dtype == FLOAT32:
        narrow_vectors(y, values, FLOAT32, count)
    elif dtype == FLOAT64:
        narrow_vectors(y, values, FLOAT64, count)
    else:
        narrow_vectors(y, values, dtype, count)
