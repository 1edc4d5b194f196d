"""Brings the positions of each key together."""

from libc.stdint cimport int64_t

import numpy


cdef extern from * nogil:
    void prefetch "__builtin_prefetch"(const void* address, int for_writing)

cdef enum:
    AHEAD = 16  # positions


cdef inline int64_t group_of(int64_t code, int64_t count) noexcept nogil:
    """A missing key comes last. So does a code that another thread has put out of range."""
    return min(<size_t>code, <size_t>count)


def sorted_by(const int64_t[::1] codes, int64_t count):
    """The positions in the order of their codes, and where each group starts among them.

    The first is None if they are in that order already.
    """
    starts = numpy.zeros(count + 2, numpy.int64)
    cdef int64_t[::1] places = starts, positions
    cdef Py_ssize_t length = codes.shape[0], at = 0
    cdef int64_t group = 0, own
    with nogil:
        while at < length and group <= group_of(codes[at], count):
            own, group = at, group_of(codes[at], count)
            at += 1
            while at < length and codes[at] == codes[own]:
                at += 1
            places[group + 1] += at - own
        own = at
        for at in range(own, length):
            places[group_of(codes[at], count) + 1] += 1
    starts.cumsum(out=starts)
    if own == length:
        return None, starts

    order = numpy.zeros(length, numpy.int64)
    positions, places = order, starts.copy()
    with nogil:
        for at in range(length):
            prefetch(&positions[places[group_of(codes[min(at + AHEAD, length - 1)], count)]], 1)
            group = group_of(codes[at], count)
            positions[min(places[group], length - 1)] = at
            places[group] += 1
    return order, starts
