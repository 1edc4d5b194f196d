# A thread's working arrays, in the kernels' own precision. Needs nothing from its includer.

from libc.stdint cimport uint8_t
from libc.string cimport memset

from fastnorm._cpu.job cimport PADDED, TILE_LIMIT, Flag, Pair
from fastnorm._cpu.kernels.simd cimport LANES, load, real, store, vec


# The fields of Coefficients that come from statistics, one for each group or column.
# For CentredSums the head is the pivot.
cdef struct Statistics:
    real head[PADDED]
    real rstd[PADDED]
    real shift[PADDED]
    real gradient_mean[PADDED]
    real gradient_slope[PADDED]


# Fits SCRATCH_BYTES. A load stalls behind a recent store to the same place in another page, so
# the two arrays that a loop writes come first, and start at the same place in theirs.
cdef struct Scratch:
    real first[2 * TILE_LIMIT]
    real second[PADDED]
    real count[PADDED]
    Statistics groups, columns
    real weight[PADDED]
    real bias[PADDED]
    uint8_t mask[8 * PADDED]
    Flag settled[PADDED]  # groups whose pivots are good


cdef inline void fill(real* columns, vec value, Py_ssize_t count) noexcept nogil:
    """May overrun by less than a vector."""
    cdef Py_ssize_t i = 0
    while i < count:
        store(columns + i, value, LANES, False)
        i += LANES


cdef inline void add_into(real* sums, vec v) noexcept nogil:
    store(sums, load(sums, LANES) + v, LANES, False)


cdef inline void clear_columns(real* first, real* second, Py_ssize_t columns) noexcept nogil:
    """With the rest of a last vector, wherever that starts."""
    memset(first, 0, (columns + LANES) * sizeof(real))
    memset(second, 0, (columns + LANES) * sizeof(real))


cdef void add_columns(
    Pair* totals, const real* first, const real* second, Py_ssize_t columns
) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(columns):
        totals[i].first += first[i]
        totals[i].second += second[i]
