"""Which float64 statistics cannot be trusted. As array operations, this doubles a small call."""

cimport numpy as cnp
from libc.math cimport fabs

cnp.import_array()

# A mean's rounding costs a z-score up to 1.1e-16 * |mean| / std, and merges add to that. This
# leaves room for four such roundings within 1e-14.
cdef double MOST_DEVIATIONS = 20
cdef double large = 2.0**51, most_rstd = 2.0**450

LARGE = large  # From about here, integers that differ can round to one float64.
MOST_RSTD = most_rstd  # Beyond it, squares begin to underflow.


cdef inline bint is_doubtful(double mean, double rstd) noexcept:
    return not (
        (fabs(mean) * rstd <= MOST_DEVIATIONS) & (rstd <= most_rstd)
        & ((rstd != 0) | (fabs(mean) < large))
    )


def doubts(mean, rstd):
    """True where the statistic is doubtful, NaN included. None if none is."""
    cdef cnp.ndarray means = cnp.PyArray_FROM_OTF(mean, cnp.NPY_FLOAT64, cnp.NPY_ARRAY_IN_ARRAY)
    cdef cnp.ndarray rstds = cnp.PyArray_FROM_OTF(rstd, cnp.NPY_FLOAT64, cnp.NPY_ARRAY_IN_ARRAY)
    assert cnp.PyArray_SAMESHAPE(means, rstds)
    cdef cnp.ndarray found = cnp.PyArray_EMPTY(means.ndim, means.shape, cnp.NPY_BOOL, False)
    cdef const double* each_mean = <double*>cnp.PyArray_DATA(means)
    cdef const double* each_rstd = <double*>cnp.PyArray_DATA(rstds)
    cdef cnp.npy_bool* flags = <cnp.npy_bool*>cnp.PyArray_DATA(found)
    cdef bint has_any = False
    cdef Py_ssize_t i
    for i in range(cnp.PyArray_SIZE(found)):
        flags[i] = is_doubtful(each_mean[i], each_rstd[i])
        has_any |= flags[i]
    return found if has_any else None
