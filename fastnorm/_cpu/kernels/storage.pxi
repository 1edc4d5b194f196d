# Reading and writing an array in its own type. Needs format_t and tags.pxi.

from libc.stdint cimport uint8_t, uint16_t

from fastnorm._call cimport (
    BFLOAT16, FLOAT16, FLOAT32, FLOAT64, INT8, INT16, INT32, INT64, UINT8, Buffer, item_size,
)
from fastnorm._cpu.kernels.simd cimport (
    DOUBLE_PRECISION, LANES, in_register, load, load_bfloat16, load_flags, load_float16,
    load_float32, load_int8, load_int16, load_integer32, load_integer64, load_two_bfloat16,
    load_uint8, load_uint16, only, rarely, real, splat, store, store_bfloat16, store_float16,
    store_float32, store_two_bfloat16, vec,
)


cdef inline Buffer reals(real* data) noexcept nogil:
    return Buffer(data, FLOAT64 if DOUBLE_PRECISION else FLOAT32)


cdef inline bint is_activated(format_t* form) noexcept nogil:
    return (
        format_t is ActivatedReal or format_t is ActivatedFloat16 or format_t is ActivatedBFloat16
    )


cdef inline bint is_integer(format_t* form) noexcept nogil:
    return format_t is Bytes or format_t is Shorts or format_t is Ints


cdef inline Py_ssize_t size_of(format_t* form, Buffer array) noexcept nogil:
    """For the integer formats, that of x."""
    if format_t is Mixed:
        return item_size(array.dtype)
    elif format_t is Bytes:
        return 1
    elif format_t is Ints:
        return 4
    elif format_t is Real or format_t is ActivatedReal or format_t is Masked or format_t is Gapped:
        return sizeof(real)
    else:
        return 2


cdef inline vec read(format_t* form, Buffer array, Py_ssize_t at, int n) noexcept nogil:
    if format_t is Mixed:
        if DOUBLE_PRECISION and array.dtype == FLOAT64:
            return load(<const real*>array.data + at, n)
        if array.dtype == FLOAT32:
            return load_float32(<const float*>array.data + at, n)
        if array.dtype == BFLOAT16:
            return load_bfloat16(<const uint16_t*>array.data + at, n)
        return load_float16(<const uint16_t*>array.data + at, n)
    elif format_t is Float16 or format_t is ActivatedFloat16:
        return load_float16(<const uint16_t*>array.data + at, n)
    elif format_t is BFloat16 or format_t is ActivatedBFloat16:
        return load_bfloat16(<const uint16_t*>array.data + at, n)
    else:
        return load(<const real*>array.data + at, n)


cdef inline vec read_number(format_t* form, Buffer array, Py_ssize_t at, int n) noexcept nogil:
    """As read, where the array may also hold integers."""
    cdef Py_ssize_t size = size_of(form, array)
    cdef const char* items = <const char*>array.data + at * size
    if not (is_integer(form) or (format_t is Mixed and array.dtype > FLOAT64)):
        return read(form, array, at, n)
    if size == 1 and rarely(array.dtype != UINT8):
        return load_int8(items, n) if array.dtype == INT8 else only(load_flags(items, n), splat(1))
    if size == 1:
        return load_uint8(items, n)
    if size == 2 or not DOUBLE_PRECISION:
        return load_int16(items, n) if array.dtype == INT16 else load_uint16(items, n)
    if size == 4:
        return load_integer32(items, n, format_t is Ints or array.dtype == INT32)
    return load_integer64(items, n, array.dtype == INT64)


cdef inline void write(
    format_t* form, Buffer array, Py_ssize_t at, vec v, int n, bint stream
) noexcept nogil:
    if format_t is Mixed:
        if DOUBLE_PRECISION and array.dtype == FLOAT64:
            store(<real*>array.data + at, v, n, stream)
        elif array.dtype == FLOAT32:
            store_float32(<float*>array.data + at, v, n, stream)
        elif array.dtype == BFLOAT16:
            store_bfloat16(<uint16_t*>array.data + at, v, n, stream)
        else:
            store_float16(<uint16_t*>array.data + at, v, n, stream)
    elif format_t is Float16 or format_t is ActivatedFloat16:
        store_float16(<uint16_t*>array.data + at, v, n, stream)
    elif format_t is BFloat16 or format_t is ActivatedBFloat16:
        store_bfloat16(<uint16_t*>array.data + at, v, n, stream)
    else:
        store(<real*>array.data + at, v, n, stream)


cdef inline bint comes_in_twos(format_t* form, int vectors) noexcept nogil:
    """With AVX-512, bfloat16 takes fewer shuffles so."""
    return format_t is BFloat16 and LANES == 16 and vectors > 1


cdef inline void read_vectors(
    format_t* form, Buffer array, Py_ssize_t at, vec* v, int vectors, int n
) noexcept nogil:
    """Neighbours. Only a single one may have fewer than all lanes."""
    cdef int k
    for k in range(vectors):
        if not comes_in_twos(form, vectors):
            v[k] = in_register(read_number(form, array, at + k * LANES, n))
        elif k % 2 == 0:
            load_two_bfloat16(<const uint16_t*>array.data + at + k * LANES, v + k)


cdef inline void write_vectors(
    format_t* form, Buffer array, Py_ssize_t at, const vec* v, int vectors, int n, bint stream
) noexcept nogil:
    cdef int k
    for k in range(vectors):
        if not comes_in_twos(form, vectors):
            write(form, array, at + k * LANES, v[k], n, stream)
        elif k % 2 == 0:
            store_two_bfloat16(<uint16_t*>array.data + at + k * LANES, v + k, stream)


cdef inline vec splat_parameter(Buffer array, Py_ssize_t at) noexcept nogil:
    if DOUBLE_PRECISION and array.dtype == FLOAT32:
        return splat((<const float*>array.data)[at])
    return splat((<const real*>array.data)[at])


cdef void convert(Buffer source, Buffer target, Py_ssize_t count) noexcept nogil:
    cdef Mixed* form = NULL
    cdef Py_ssize_t at = 0
    while at + LANES <= count:
        write(form, target, at, read(form, source, at, LANES), LANES, False)
        at += LANES
    if at < count:
        write(form, target, at, read(form, source, at, count - at), count - at, False)
