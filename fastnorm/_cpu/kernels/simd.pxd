# Cython takes `vec` and `four` for numbers, so their + - * / reach the C compiler as vector
# operators. Loads and stores touch only their first n lanes.

from libc.stdint cimport uint16_t, uintptr_t


cdef extern from "simd_four.h" nogil:
    ctypedef double real
    ctypedef double vec
    ctypedef int flags
    enum: LANES
    enum: REGISTERS
    enum: DOUBLE_PRECISION

    vec splat(real value)
    vec in_register(vec v)
    vec multiply_add(vec a, vec b, vec c)
    vec at_least(vec v, vec low)
    vec at_most(vec v, vec high)
    vec square_root(vec v)
    vec magnitude(vec v)
    vec low_bits_as_exponent(vec v)
    real lane_sum(vec v)
    vec with_bits_of(vec seen, vec v)
    vec trace_of(vec v)

    flags first_lanes(int n)
    flags less(vec a, vec b)
    flags numbers_among(flags where, vec v)
    vec only(flags where, vec v)
    vec choose(flags where, vec yes, vec no)

    vec load(const real* p, int n)
    vec load_float32(const void* p, int n)
    vec load_float16(const void* p, int n)
    vec load_bfloat16(const void* p, int n)
    void load_two_bfloat16(const uint16_t* p, vec* v)
    vec load_uint16(const void* p, int n)
    vec load_int16(const void* p, int n)
    vec load_uint8(const void* p, int n)
    vec load_int8(const void* p, int n)
    vec load_integer32(const void* p, int n, bint is_signed)
    vec load_integer64(const void* p, int n, bint is_signed)
    flags load_flags(const void* p, int n)
    vec load_quantized(const void* p, int n, bint is_unsigned)

    void store(real* p, vec v, int n, bint stream)
    void store_float32(void* p, vec v, int n, bint stream)
    void store_float16(void* p, vec v, int n, bint stream)
    void store_bfloat16(void* p, vec v, int n, bint stream)
    void store_two_bfloat16(uint16_t* p, const vec* v, bint stream)
    void store_int8(void* p, vec v, int n)
    bint rarely(bint condition)
    void finish_streaming()
    void prefetch(uintptr_t address)

    ctypedef double four
    four four_of(double value)
    four root(four v)
    four as_reals(four v)
    four lane_sums(vec a, vec b, vec c, vec d)

    four below(four a, four b)
    four within(four a, four b)
    four equal(four a, four b)
    four both(four a, four b)
    four either(four a, four b)
    four unless(four where, four v)
    four pick(four where, four yes, four no)
    int true_lanes(four where)

    four load_four(const void* p)
    four load_reals(const real* p)
    four of_pairs(const double* pairs, int second)
    void store_four(void* p, four v)
    void store_reals(real* p, four v)
    void add_half(double* pair, four v, int upper)
