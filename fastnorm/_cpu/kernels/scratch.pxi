# A thread's working arrays, in the kernels' own precision. Needs nothing from its includer.

from libc.stdint cimport uint8_t
from libc.string cimport memset

from fastnorm._cpu.job cimport (
    CENTRED_SUMS, GRADIENT, PADDED, TILE_LIMIT, Flag, Pair, Pass, Piece, Tile,
)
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
    bint again  # CentredSums is being repeated
    Flag settled[PADDED]  # groups that the rows family then passes over


cdef void round_statistics(
    Pass step, const Piece* piece, const Tile* tile, Statistics* rounded, Py_ssize_t first
) noexcept nogil:
    """The piece's groups go to `first` and on."""
    cdef Py_ssize_t i, slot = piece.slot, groups = piece.groups
    cdef real head
    if step == CENTRED_SUMS:
        return
    for i in range(groups):
        head = tile.mean[slot + i]
        rounded.head[first + i] = head
        rounded.rstd[first + i] = tile.rstd[slot + i]
        rounded.shift[first + i] = (head - tile.mean[slot + i]) * tile.rstd[slot + i]
    if step == GRADIENT:
        for i in range(groups):
            rounded.gradient_mean[first + i] = tile.sums[slot + i].first
            rounded.gradient_slope[first + i] = -tile.sums[slot + i].second


cdef inline void fill(real* columns, vec value, Py_ssize_t count) noexcept nogil:
    """May overrun by less than a vector."""
    cdef Py_ssize_t i = 0
    while i < count:
        store(columns + i, value, LANES, False)
        i += LANES


cdef inline void add_into(real* sums, vec v) noexcept nogil:
    store(sums, load(sums, LANES) + v, LANES, False)


cdef void clear_columns(Scratch* scratch, Py_ssize_t columns) noexcept nogil:
    """With the rest of a last vector, wherever that starts."""
    memset(scratch.first, 0, (columns + LANES) * sizeof(real))
    memset(scratch.second, 0, (columns + LANES) * sizeof(real))


cdef void add_columns(Pair* totals, const Scratch* scratch, Py_ssize_t columns) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(columns):
        totals[i].first += scratch.first[i]
        totals[i].second += scratch.second[i]
