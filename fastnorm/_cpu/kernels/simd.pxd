# Cython takes `vec` for a number, so its + - * / reach the C compiler as vector operators.
# Loads and stores touch only their first n lanes.

from libc.stdint cimport uintptr_t


cdef extern from "simd_convert.h" nogil:
    ctypedef double real
    ctypedef double vec
    ctypedef int flags
    enum: LANES
    enum: REGISTERS
    enum: DOUBLE_PRECISION

    vec splat(real value)
    vec multiply_add(vec a, vec b, vec c)
    vec at_least(vec v, vec low)
    vec at_most(vec v, vec high)
    vec magnitude(vec v)
    vec low_bits_as_exponent(vec v)
    real lane_sum(vec v)
    void add_lane_sums(double* totals, vec a, vec b)

    flags first_lanes(int n)
    flags less(vec a, vec b)
    flags numbers_among(flags where, vec v)
    vec only(flags where, vec v)
    vec choose(flags where, vec yes, vec no)

    vec load(const real* p, int n)
    vec load_float32(const void* p, int n)
    vec load_float16(const void* p, int n)
    vec load_bfloat16(const void* p, int n)
    vec load_uint16(const void* p, int n)
    vec load_int16(const void* p, int n)
    vec load_uint8(const void* p, int n)
    flags load_flags(const void* p, int n)
    vec load_quantized(const void* p, int n, bint is_unsigned)

    void store(real* p, vec v, int n, bint stream)
    void store_float32(void* p, vec v, int n, bint stream)
    void store_float16(void* p, vec v, int n, bint stream)
    void store_bfloat16(void* p, vec v, int n, bint stream)
    void store_int8(void* p, vec v, int n)
    void finish_streaming()
    void prefetch(uintptr_t address)
