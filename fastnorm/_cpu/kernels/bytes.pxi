# The moments of dense uint8 images, as exact integer sums. It needs nothing from the includer.
#
# Integers take a quarter of the registers that floats would, and add alike in any order.

from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t, uintptr_t
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy, memset

from fastnorm._arrays.views cimport MAX_AXES, View, allocate
from fastnorm._call cimport FLOAT64, INT64
from fastnorm._cpu.kernels.simd cimport prefetch
from fastnorm._cpu.threads cimport parallel_for, threads_for


# As with `vec`, Cython takes these vectors for numbers.
cdef extern from "simd_convert.h" nogil:
    """
    VECTOR_OF(uint16_t, byte_pairs, VECTOR_BYTES / 2);
    """
    enum: VECTOR_BYTES
    ctypedef unsigned short byte_pairs
    ctypedef unsigned int uints
    ctypedef unsigned long long uint128 "unsigned __int128"


cdef enum:
    PERIOD = 12  # Any number of channels that divides this keeps its place in a block.
    BLOCK = 3 * VECTOR_BYTES
    MOST_BLOCKS = 256  # whose sum fits 16 bits
    STRIP = MOST_BLOCKS * BLOCK
    AHEAD = 2048  # bytes. Prefetching saves 4% on a large image (Zen 5).
    LEAST_BYTES = 1 << 14  # in an image, to repay the adding up of its lanes
    # As slow as one value of a norm. 150 KB take 16 us on one thread, and 17.5 on two (Skylake).
    BYTES_PER_VALUE = 8


cdef struct Sums:
    uint64_t of_values[12]  # for each place in the period
    uint64_t of_squares[12]


cdef struct Images:
    const uint8_t* data
    Py_ssize_t size, strips  # of each
    Sums* sums  # for each strip


cdef inline void add_lanes(uint64_t* to, uints first, uints second, uints third) noexcept nogil:
    """Lanes are 4 bytes apart in a block, so every third has the same place in the period."""
    cdef uint32_t lanes[48]  # of the widest block
    cdef uint32_t total
    cdef int place, i
    memcpy(lanes, &first, VECTOR_BYTES)
    memcpy(lanes + VECTOR_BYTES // 4, &second, VECTOR_BYTES)
    memcpy(lanes + VECTOR_BYTES // 2, &third, VECTOR_BYTES)
    for place in range(3):
        total = 0
        for i in range(BLOCK // PERIOD):
            total += lanes[3 * i + place]
        to[4 * place] = total


cdef inline void add_halves(uint64_t* to, const uints* whole, const uints* upper) noexcept nogil:
    """From sums of 32-bit lanes, which may have wrapped, and sums of their upper halves."""
    add_lanes(
        to, whole[0] - (upper[0] << 16), whole[1] - (upper[1] << 16), whole[2] - (upper[2] << 16)
    )
    add_lanes(to + 2, upper[0], upper[1], upper[2])


cdef inline void sum_strip(const uint8_t* x, int size, Sums* sums) noexcept nogil:
    cdef uints values[2][3]  # of the even bytes of each vector, and of the odd ones
    cdef uints squares[2][3]
    cdef uints upper[2][3]
    cdef byte_pairs pair, byte
    cdef uints square
    cdef int at = 0, v, odd, i
    memset(values, 0, sizeof(values))
    memset(squares, 0, sizeof(squares))
    memset(upper, 0, sizeof(upper))
    while at + BLOCK <= size:
        for v in range(3):
            prefetch(<uintptr_t>x + at + v * VECTOR_BYTES + AHEAD)
            memcpy(&pair, x + at + v * VECTOR_BYTES, VECTOR_BYTES)
            for odd in range(2):
                byte = pair & 0xff
                if odd:
                    byte = pair >> 8
                square = <uints>(byte * byte)
                values[odd][v] += <uints>byte
                squares[odd][v] += square
                upper[odd][v] += square >> 16
        at += BLOCK
    for odd in range(2):
        add_halves(sums.of_squares + odd, squares[odd], upper[odd])
        for v in range(3):
            upper[odd][v] = values[odd][v] >> 16
        add_halves(sums.of_values + odd, values[odd], upper[odd])
    for i in range(at, size):
        sums.of_values[i % PERIOD] += x[i]
        sums.of_squares[i % PERIOD] += x[i] * x[i]


cdef void sum_strips(void* context, Py_ssize_t start, Py_ssize_t stop, int thread) noexcept nogil:
    cdef const Images* images = <const Images*>context
    cdef Py_ssize_t strip, at
    for strip in range(start, stop):
        at = strip % images.strips * STRIP
        sum_strip(
            images.data + strip // images.strips * images.size + at,
            min(images.size - at, STRIP), images.sums + strip,
        )


cdef void measure_images(
    const uint8_t* x, Py_ssize_t count, Py_ssize_t pixels, int channels,
    int64_t* counts, double* mean, double* var,
) except *:
    """The moments of each image and channel of x[count][pixels][channels]."""
    cdef Py_ssize_t size = pixels * channels, strips = (size + STRIP - 1) // STRIP, at, strip
    cdef Sums* sums = <Sums*>malloc(count * strips * sizeof(Sums))
    cdef Images images = Images(x, size, strips, sums)
    cdef uint128 total, squares
    cdef int place
    if sums == NULL:
        raise MemoryError("fastnorm could not allocate its working memory")
    with nogil:
        parallel_for(
            sum_strips, &images, count * strips,
            threads_for(count * size // BYTES_PER_VALUE, count * strips),
        )
        for at in range(count * channels):
            total = squares = 0
            for strip in range(at // channels * strips, (at // channels + 1) * strips):
                for place in range(PERIOD // channels):
                    total += sums[strip].of_values[place * channels + at % channels]
                    squares += sums[strip].of_squares[place * channels + at % channels]
            counts[at] = pixels
            mean[at] = <double>total / pixels
            var[at] = <double>(squares * pixels - total * total) / pixels / pixels
    free(sums)


def measure_bytes(View x, tuple axes):
    """The fields of Moments over these sorted axes, or None unless x lies as images do."""
    cdef int first = axes[0], last = axes[len(axes) - 1], rank = x.rank - len(axes), axis, kept
    cdef Py_ssize_t[MAX_AXES] shape, strides
    cdef Py_ssize_t step = 1, statistics = 1, channels = 1
    cdef uintptr_t counts, mean, var
    if last - first >= len(axes) or last >= x.rank:
        return None
    for axis in reversed(range(x.rank)):
        if x.sizes[axis] != 1 and x.steps[axis] != step:
            return None
        step *= x.sizes[axis]
        if not first <= axis <= last:
            kept = axis if axis < first else axis - len(axes)
            shape[kept], strides[kept] = x.sizes[axis], statistics
            statistics *= x.sizes[axis]
        if axis > last:
            channels = statistics
    if step == 0 or PERIOD % channels or step // statistics * channels < LEAST_BYTES:
        return None
    fields = (
        allocate(x, rank, shape, strides, INT64, &counts),
        allocate(x, rank, shape, strides, FLOAT64, &mean),
        allocate(x, rank, shape, strides, FLOAT64, &var),
    )
    measure_images(
        <uint8_t*>x.pointer, statistics // channels, step // statistics, channels,
        <int64_t*>counts, <double*>mean, <double*>var,
    )
    return fields
