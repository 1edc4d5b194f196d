# Reading and writing an array in its own type. Needs format_t and tags.pxi.

from libc.stdint cimport uint8_t, uint16_t

from fastnorm._call cimport BFLOAT16, FLOAT16, FLOAT32, FLOAT64, INT16, UINT8, Buffer, item_size
from fastnorm._cpu.kernels.simd cimport (
    DOUBLE_PRECISION, LANES, load, load_bfloat16, load_float16, load_float32, load_int16,
    load_quantized, load_uint8, load_uint16, real, splat, store, store_bfloat16, store_float16,
    store_float32, store_int8, vec,
)


cdef inline Buffer reals(real* data) noexcept nogil:
    return Buffer(data, FLOAT64 if DOUBLE_PRECISION else FLOAT32)


cdef inline bint is_activated(format_t* form) noexcept nogil:
    return (
        format_t is ActivatedReal or format_t is ActivatedFloat16 or format_t is ActivatedBFloat16
    )


cdef inline Py_ssize_t size_of(format_t* form, Buffer array) noexcept nogil:
    """For the integer formats, that of x."""
    if format_t is Mixed:
        return item_size(array.dtype)
    elif format_t is Bytes or format_t is Quantized:
        return 1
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
    elif format_t is Quantized:
        return load_quantized(<const uint8_t*>array.data + at, n, array.dtype == UINT8)
    else:
        return load(<const real*>array.data + at, n)


cdef inline vec read_number(format_t* form, Buffer array, Py_ssize_t at, int n) noexcept nogil:
    """As read, where the array may also hold integers."""
    if format_t is Bytes or (format_t is Mixed and array.dtype == UINT8):
        return load_uint8(<const uint8_t*>array.data + at, n)
    if format_t is Shorts or (format_t is Mixed and array.dtype > FLOAT64):
        if array.dtype == INT16:
            return load_int16(<const uint16_t*>array.data + at, n)
        return load_uint16(<const uint16_t*>array.data + at, n)
    return read(form, array, at, n)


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
    elif format_t is Quantized:
        store_int8(<uint8_t*>array.data + at, v, n)
    else:
        store(<real*>array.data + at, v, n, stream)


cdef inline vec read_parameters(format_t* form, Buffer array, Py_ssize_t at, int n) noexcept nogil:
    """Weights or biases. They are reals, except float32's for the extreme groups."""
    if format_t is Mixed and DOUBLE_PRECISION:
        return read(form, array, at, n)
    return load(<const real*>array.data + at, n)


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
