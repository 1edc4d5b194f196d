"""Brings the positions of each key together, by two counting sorts that each stay in the cache."""

from libc.stdint cimport int64_t
from libc.string cimport memcpy

import numpy


cdef extern from * nogil:
    void prefetch "__builtin_prefetch"(const void* address)

cdef enum:
    BUCKET_BITS = 8  # The first sort goes by this many of a code's upper bits.
    MOST_LOW_BITS = 15  # The others ride above the position until the second.
    POSITION_BITS = 48


cdef inline int64_t group_of(int64_t code, int64_t groups) noexcept nogil:
    """A missing key comes last. So does a code that another thread has put out of range."""
    return min(<size_t>code, <size_t>groups)


cdef bint count_runs(const int64_t[::1] codes, int64_t groups, int64_t* sizes) noexcept nogil:
    """False as soon as the codes prove to be out of order."""
    cdef Py_ssize_t length = codes.shape[0], at = 0, start
    cdef int64_t group = 0
    while at < length and group <= group_of(codes[at], groups):
        start, group = at, group_of(codes[at], groups)
        at += 1
        while at < length and codes[at] == codes[start]:
            at += 1
        sizes[group] += at - start
    return at == length


cdef void fill_buckets(
    int64_t* order, int64_t* ends, const int64_t[::1] codes, int64_t groups, int low_bits
) noexcept nogil:
    cdef Py_ssize_t length = codes.shape[0], at
    cdef int64_t group, bucket, low = (1 << low_bits) - 1
    for at in range(length):
        ends[(group_of(codes[at], groups) >> low_bits) + 1] += 1
    for bucket in range(groups >> low_bits):
        ends[bucket + 1] += ends[bucket]
    for at in range(length):  # Each bucket's start moves on to its end.
        group = group_of(codes[at], groups)
        bucket = group >> low_bits
        order[min(ends[bucket], length - 1)] = (group & low) << POSITION_BITS | at
        prefetch(order + min(ends[bucket] + 16, length))  # The hardware cannot follow so many.
        ends[bucket] += 1


cdef void sort_bucket(
    int64_t* order, int64_t* ends, int64_t* spare, Py_ssize_t start, Py_ssize_t stop, int low_bits
) noexcept nogil:
    """`ends` comes as zeros, and is left with the end of each of the bucket's groups."""
    cdef Py_ssize_t at
    cdef int64_t group, size, place = start
    memcpy(spare, order + start, (stop - start) * sizeof(int64_t))
    for at in range(stop - start):
        ends[spare[at] >> POSITION_BITS] += 1
    for group in range(1 << low_bits):
        size, ends[group] = ends[group], place
        place += size
    for at in range(stop - start):
        group = spare[at] >> POSITION_BITS
        order[ends[group]] = spare[at] - (group << POSITION_BITS)
        ends[group] += 1


def sorted_by(const int64_t[::1] codes, int64_t groups):
    """The positions in the order of their codes, and where each group starts among them.

    The first is None if they are in that order already.
    """
    cdef int low_bits = min(max((<object>groups).bit_length() - BUCKET_BITS, 0), MOST_LOW_BITS)
    cdef Py_ssize_t buckets = (groups >> low_bits) + 1, bucket, start = 0
    starts = numpy.zeros((buckets << low_bits) + 1, numpy.int64)
    cdef int64_t[::1] ends = starts[1:], positions, bucket_ends, spare
    cdef bint is_sorted
    with nogil:
        is_sorted = count_runs(codes, groups, &ends[0])
    if is_sorted:
        return None, starts[:groups + 2].cumsum()

    starts[:] = 0
    order = numpy.zeros(codes.shape[0], numpy.int64)
    positions, bucket_ends = order, numpy.zeros(buckets + 1, numpy.int64)
    with nogil:
        fill_buckets(&positions[0], &bucket_ends[0], codes, groups, low_bits)
    bounds = numpy.minimum(numpy.maximum.accumulate(bucket_ends[:buckets]), len(order))
    if low_bits == 0:  # Each bucket is a group.
        return order, numpy.concatenate([[0], bounds])
    bucket_ends, spare = bounds, numpy.empty(numpy.diff(bounds, prepend=0).max(), numpy.int64)
    with nogil:
        for bucket in range(buckets):
            sort_bucket(
                &positions[0], &ends[bucket << low_bits], &spare[0], start, bucket_ends[bucket],
                low_bits,
            )
            start = bucket_ends[bucket]
    return order, starts[:groups + 2]
