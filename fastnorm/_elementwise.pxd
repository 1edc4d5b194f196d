# What the front end hands to a back end for the two passes that measure nothing.

cdef enum:
    MOST_LOOPS = 64  # Each has two or more turns, so no memory holds an array with more.

# The arrays of a StridedCall.
cdef enum:
    X, Y, MEAN, SCALE, OPERANDS


cdef struct Loop:
    Py_ssize_t size
    Py_ssize_t step[4]  # in bytes, for each operand


# Rescale: y = (x - mean) * scale, or x * scale + mean if `inverse`, between arrays of any strides.
#
# mean and scale are float64, as the arithmetic is. y is of a float type, and may be the very
# memory of x. No array is empty, and on a GPU all are aligned. On the CPU, mean and scale may both
# be NULL: y, of x's own type, is then a copy.
cdef struct StridedCall:
    char* data[4]
    int x_type, y_type
    int x_item, y_item  # in bytes
    bint inverse
    int rank
    Loop loops[MOST_LOOPS]  # innermost in y first


cdef inline void start_loops(StridedCall* call) noexcept nogil:
    call.rank = 1
    call.loops[0] = Loop(1, [0, 0, 0, 0])


cdef inline void add_loop(StridedCall* call, Loop outer) noexcept nogil:
    """Around those so far. It joins the last one if every array runs on from that."""
    cdef Loop* inner = &call.loops[call.rank - 1]
    cdef bint continues = True
    cdef int operand
    for operand in range(OPERANDS):
        continues &= outer.step[operand] == inner.size * inner.step[operand]
    if continues or outer.size == 1:
        inner.size *= outer.size
    else:
        call.rank += inner.size > 1
        call.loops[call.rank - 1] = outer


# Requantize: MXNet's batch norm from 8 bits to 8. Its Call has batch norm's loops, x and y.
#
#     y = clamp(round_half_even(q * scale + shift), -128, 127), and -128 for NaN
#     scale = gamma * rstd * in_range / out_range / sqrt(1 + eps)
#     shift = (beta - mean * gamma * rstd) * 127.5 / out_range
#
# y is INT8, and q is x if that is INT8, and x >> 1 if UINT8. rstd is worked out in float64, and is
# 0 where var + eps is. Every other step is rounded to float32, from left to right, for that decides
# how a near tie falls.
cdef struct Calibration:
    const float* gamma
    const float* beta
    const float* mean
    const float* var
    const float* ends[2]  # in_range grows to the magnitude of each that is not NULL
    float in_range, out_range
    double eps
    Py_ssize_t channels
