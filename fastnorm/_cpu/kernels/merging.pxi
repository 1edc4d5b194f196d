# Arithmetic on arrays of float64 statistics. It runs between parallel regions, where the other
# threads wait for it, so it is vectorized too.
#
# Needs `real` to be float64.

from fastnorm._cpu.kernels.simd cimport (
    LANES, at_least, choose, less, load, only, real, splat, store, trace_of, vec, with_bits_of,
)


cdef void add_arrays(double* into, const double* other, Py_ssize_t size) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(size):
        into[i] += other[i]


cdef inline void merge_lanes(
    real* into, const real* other, Py_ssize_t groups, int n
) noexcept nogil:
    cdef vec own_count = load(into, n), other_count = load(other, n)
    cdef vec count = own_count + other_count, per_value = splat(1) / at_least(count, splat(1))
    cdef vec own_share = own_count * per_value
    cdef vec other_share = choose(less(splat(0), own_count), other_count * per_value, splat(1))
    cdef vec mean = load(into + groups, n), gap = load(other + groups, n) - mean
    cdef vec own_var = load(into + 2 * groups, n), other_var = load(other + 2 * groups, n)
    cdef vec var = own_var * own_share + other_var * other_share
    var = var + gap * own_share * gap * other_share
    # Values that differ keep a variance, however small.
    cdef vec differs = with_bits_of(own_var, other_var)
    differs = with_bits_of(differs, only(less(splat(0), own_count * other_count), gap))
    var = at_least(var, trace_of(differs))
    store(into, count, n, False)
    store(into + groups, mean + gap * other_share, n, False)
    store(into + 2 * groups, var, n, False)


cdef void merge_moments(double* into, const double* other, Py_ssize_t groups) noexcept nogil:
    """Both hold the groups' counts, then their means, then their variances."""
    cdef Py_ssize_t i = 0
    while i + LANES <= groups:
        merge_lanes(<real*>into + i, <const real*>other + i, groups, LANES)
        i += LANES
    if i < groups:
        merge_lanes(<real*>into + i, <const real*>other + i, groups, groups - i)


cdef void blend(
    double* running, const double* batch, const double* counts, Py_ssize_t groups, double momentum,
    bint unbiased,
) noexcept nogil:
    cdef double blended
    cdef Py_ssize_t i
    for i in range(groups):
        blended = (1 - momentum) * running[i] + momentum * batch[i] * (
            counts[i] / (counts[i] - unbiased)
        )
        running[i] = blended if counts[i] > unbiased else running[i]
