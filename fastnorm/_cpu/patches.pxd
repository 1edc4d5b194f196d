# What the driver and the strided kernel share.
#
# The arrays are crossed a *patch* at a time: a stretch of the `line`, which is y's innermost long
# loop, by all of the short `inner` loop within it, such as a pixel's channels.

from fastnorm._elementwise cimport MOST_LOOPS, Loop

cdef enum:
    PATCH_VALUES = 1024  # at most


cdef struct Patches:
    char* data[4]
    int item[4]  # sizes in bytes
    int x_type, y_type
    bint inverse, streams
    Loop inner, line
    Py_ssize_t stretch
    Loop outer[MOST_LOOPS]  # over the patches, innermost first
    int rank
    int along  # the outer loop that moves along the line


cdef inline bint is_dense(const Patches* r, int operand) noexcept nogil:
    cdef Py_ssize_t item = r.item[operand]
    return (
        (r.inner.size == 1 or r.inner.step[operand] == item)
        and r.line.step[operand] == item * r.inner.size
    )
