"""Merges the Tallies of _series.pxd. A table of them is a float64 array whose last axis is one."""

from libc.stdint cimport int64_t

from fastnorm._series cimport Tally

import numpy

cdef Py_ssize_t fields = sizeof(Tally) // sizeof(double)
FIELDS = fields
cdef double LEAST_VARIANCE = 2.0**-1074
cdef Tally NOTHING = Tally(1, 0, 0, 0, 0, 0)


cdef inline Tally at_scale(Tally own, double scale) noexcept nogil:
    cdef double ratio = scale / own.scale
    return Tally(
        scale, own.pivot * ratio, own.rest * ratio, own.mean * ratio, own.var * ratio * ratio,
        own.count,
    )


cdef inline void hand_over(double* mean, double* anchor) noexcept nogil:
    """As much as the anchor can hold, with no change to their exact sum."""
    cdef double total = anchor[0] + mean[0], taken = total - anchor[0]
    mean[0], anchor[0] = (anchor[0] - (total - taken)) + (mean[0] - taken), total


cdef Tally merged_pair(Tally a, Tally b) noexcept nogil:
    if a.count < b.count:
        a, b = b, a
    if b.count == 0:
        return a
    cdef double scale = min(a.scale, b.scale), count = a.count + b.count
    cdef bint varies = a.var > 0 or b.var > 0
    a, b = at_scale(a, scale), at_scale(b, scale)
    cdef double a_share = a.count / count, b_share = b.count / count
    cdef double gap = ((b.pivot - a.pivot) + (b.rest - a.rest)) + (b.mean - a.mean)
    a.var = a.var * a_share + b.var * b_share + (gap * a_share) * (gap * b_share)
    if a.var == 0 and (varies or gap != 0):
        a.var = LEAST_VARIANCE
    a.mean, a.count = a.mean + gap * b_share, count
    hand_over(&a.mean, &a.pivot)
    hand_over(&a.mean, &a.rest)
    return a


cdef Tally merged_range(const Tally* parts, Py_ssize_t count) noexcept nogil:
    """By halves, so that the error grows only with the depth."""
    if count < 2:
        return parts[0] if count else NOTHING
    cdef Py_ssize_t half = count // 2
    return merged_pair(merged_range(parts, half), merged_range(parts + half, count - half))


def merged(table, const int64_t[::1] bounds):
    """Along the last axis but one: row i of the result is of those from bounds[i] to the next."""
    cdef Py_ssize_t rows = table.shape[table.ndim - 2], groups = bounds.shape[0] - 1, each, group
    whole = numpy.empty((*table.shape[:table.ndim - 2], groups, FIELDS))
    cdef const double[::1] given = table.ravel()
    cdef double[::1] found = whole.ravel()
    cdef const Tally* parts = <const Tally*>&given[0]
    cdef Tally* wholes = <Tally*>&found[0]
    cdef Py_ssize_t series = whole.size // (groups * FIELDS) if groups else 0
    with nogil:
        for each in range(series):
            for group in range(groups):
                wholes[each * groups + group] = merged_range(
                    parts + each * rows + bounds[group], bounds[group + 1] - bounds[group]
                )
    return whole


def merge_into(whole, const int64_t[::1] rows, part):
    """Each row of `part` into that of `whole` which `rows` names. `whole` is dense."""
    cdef const double[::1] given = part.ravel()
    cdef double[::1] found = whole.ravel()
    cdef const Tally* parts = <const Tally*>&given[0]
    cdef Tally* wholes = <Tally*>&found[0]
    cdef Py_ssize_t groups = whole.shape[whole.ndim - 2], count = rows.shape[0], each, at
    with nogil:
        for each in range(given.shape[0] // fields):
            at = each // count * groups + rows[each % count]
            wholes[at] = merged_pair(wholes[at], parts[each])


cdef void slide(
    Tally* found, const Tally* parts, Py_ssize_t count, Py_ssize_t start, Py_ssize_t stop
) noexcept nogil:
    """By tails and heads, as _series.pxd does with values."""
    cdef Py_ssize_t first = 0, end, at
    cdef Tally tail, head
    while first < count:
        end, tail, head = min(first + stop - start, count), NOTHING, NOTHING
        for at in reversed(range(max(end + start, 0), min(first + stop, count))):
            tail = merged_pair(tail, parts[at])
        for at in reversed(range(first, end)):
            if at + start >= 0:
                tail = merged_pair(tail, parts[at + start])
            found[at] = tail
        for at in range(first, end):
            found[at] = merged_pair(found[at], head)
            if at + stop < count:
                head = merged_pair(head, parts[at + stop])
        first = end


def slid(table, const int64_t[::1] bounds, Py_ssize_t start, Py_ssize_t stop):
    """Row i of the result is of those from i + start to i + stop, within the same bounds."""
    result = numpy.empty_like(table)
    cdef const double[::1] given = table.ravel()
    cdef double[::1] found = result.ravel()
    cdef Py_ssize_t rows = table.shape[table.ndim - 2], each, group, at
    with nogil:
        for each in range(given.shape[0] // (rows * fields)):
            for group in range(bounds.shape[0] - 1):
                at = (each * rows + bounds[group]) * fields
                slide(
                    <Tally*>&found[at], <const Tally*>&given[at], bounds[group + 1] - bounds[group],
                    start, stop,
                )
    return result
