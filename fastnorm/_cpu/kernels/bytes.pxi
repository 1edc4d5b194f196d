# The moments of dense uint8 images, as exact integer sums. It needs nothing from the includer.
#
# Integers take a quarter of the registers that floats would, and add alike in any order.

from libc.stdint cimport int64_t, uint8_t, uint64_t, uintptr_t
from libc.stdlib cimport calloc, free
from libc.string cimport memcpy, memset

from fastnorm._cpu.threads cimport parallel_for, threads_for


# As with `vec`, Cython takes these vectors for numbers.
cdef extern from "simd_convert.h" nogil:
    """
    VECTOR_OF(uint16_t, byte_pairs, VECTOR_BYTES / 2);
    #define LANE(v, i) (v)[i]
    """
    enum: VECTOR_BYTES
    ctypedef unsigned short byte_pairs
    ctypedef unsigned int uints
    ctypedef unsigned long long uint128 "unsigned __int128"
    uint64_t lane "LANE"(...)


cdef enum:
    PERIOD = 12  # Any number of channels that divides this keeps its place in a block.
    BLOCK = 3 * VECTOR_BYTES
    MOST_BLOCKS = 256  # whose sum fits 16 bits
    STRIP = MOST_BLOCKS * BLOCK
    BYTES_PER_VALUE = 4  # that take as long as one value of a norm


cdef struct Sums:
    uint64_t of_values[12]  # for each place in the period
    uint64_t of_squares[12]


cdef struct Images:
    const uint8_t* data
    Py_ssize_t size, strips  # of each
    Sums* sums  # for each strip


cdef inline void sum_strip(const uint8_t* x, int size, Sums* sums) noexcept nogil:
    cdef byte_pairs values[3][2]  # of the even bytes of each vector, and of the odd ones
    cdef uints squares[3][4]
    cdef byte_pairs pair, byte
    cdef uints square
    cdef int at = 0, v, odd, i
    memset(values, 0, sizeof(values))
    memset(squares, 0, sizeof(squares))
    while at + BLOCK <= size:
        for v in range(3):
            memcpy(&pair, x + at + v * VECTOR_BYTES, VECTOR_BYTES)
            for odd in range(2):
                byte = (pair >> (8 * odd)) & 0xff
                values[v][odd] += byte
                square = <uints>(byte * byte)
                squares[v][odd] += square & 0xffff
                squares[v][odd + 2] += square >> 16
        at += BLOCK
    for v in range(3):
        for i in range(VECTOR_BYTES):
            sums.of_values[(v * VECTOR_BYTES + i) % PERIOD] += lane(values[v][i % 2], i // 2)
            sums.of_squares[(v * VECTOR_BYTES + i) % PERIOD] += lane(squares[v][i % 4], i // 4)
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


def measure_bytes(
    uintptr_t x, uintptr_t counts, uintptr_t mean, uintptr_t var,
    Py_ssize_t count, Py_ssize_t pixels, int channels,
):
    """The moments of each image and channel of x[count][pixels][channels]."""
    cdef Py_ssize_t size = pixels * channels, strips = (size + STRIP - 1) // STRIP, at, strip
    cdef Sums* sums = <Sums*>calloc(count * strips, sizeof(Sums))
    cdef Images images = Images(<uint8_t*>x, size, strips, sums)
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
            (<int64_t*>counts)[at] = pixels
            (<double*>mean)[at] = <double>total / pixels
            (<double*>var)[at] = <double>(squares * pixels - total * total) / pixels / pixels
    free(sums)
