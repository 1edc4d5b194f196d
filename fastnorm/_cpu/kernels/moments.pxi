# A piece's mean and variance, and what follows from them.
#
# The sums are taken around a pivot. var = E[d^2] - E[d]^2 is trusted only once E[d]^2 is at most
# half of it, so the subtraction cannot cancel. Otherwise the pivot moves to the mean just found
# and the group, still in cache, is summed again. A sample gives the first pivot, so most data
# needs one pass.
#
# Needs scratch.pxi, pivots.pxi and dispatch.pxi.

from libc.float cimport FLT_MAX
from libc.math cimport INFINITY, NAN, fabs, sqrt
from libc.string cimport memset

from fastnorm._call cimport INSIDE_SQRT, UNSCALED
from fastnorm._cpu.job cimport CENTRED_SUMS, PIVOTS, Flag, Job, Pair, Piece, Sink, Tile
from fastnorm._cpu.kernels.simd cimport DOUBLE_PRECISION, real

cdef enum:
    ATTEMPTS = 4  # a constant settles in three
    SAMPLE_ROWS = 8  # at least, since a row's channels move together
    SAMPLED_VALUES = 2048  # below this, a sample costs about as much as summing again


cdef inline double values_in(const Job* job, const Piece* piece) noexcept nogil:
    """Of each group, or 0 where the sums count them."""
    return 0 if job.counts else piece.rows * (piece.stop - piece.start)


cdef void clear_sums(const Job* job, const Piece* piece, Tile* tile) noexcept nogil:
    cdef double count = values_in(job, piece)
    cdef Py_ssize_t i
    memset(tile.sums, 0, piece.groups * sizeof(Pair))
    for i in range(piece.groups):
        tile.count[i] = count


cdef void sample_pivots(const Job* job, Piece sample, Tile* tile, const Sink* sink) noexcept nogil:
    """The mean of some rows, or of the start of each. The pivots stay 0 if the piece is small."""
    cdef Py_ssize_t length = sample.stop - sample.start, rows, i
    if job.tiling.columns:
        rows = max((SAMPLE_VALUES + length - 1) // length, SAMPLE_ROWS)
        if sample.rows < 3 * rows or sample.rows * length * sample.groups < SAMPLED_VALUES:
            return
        sample.rows, sample.row_step, sample.ahead = rows, sample.rows // rows, 0
    elif sample.rows * length < SAMPLED_VALUES:
        return
    else:
        sample.stop = sample.start + min(max(length // 32, 2 * SAMPLE_VALUES), length)
    clear_sums(job, &sample, tile)
    run(CENTRED_SUMS, job, &sample, tile, sink)
    cdef real* pivots = (<Scratch*>sink.scratch).groups.head
    for i in range(sample.groups):
        pivots[i] = <real>tile.sums[i].first / <real>tile.count[i]


cdef inline bint judge_pivots(
    const Job* job, const Piece* piece, Tile* tile, Scratch* scratch, bint counted
) noexcept nogil:
    """Turn the sums into moments, and move the pivots that were poor. True if none moved."""
    cdef double centred = job.call.centred, even_share = 1 / max(values_in(job, piece), 1.0)
    cdef double share, offset, var, mean, pivot, better
    cdef Flag moves, moved = 0
    cdef Py_ssize_t i
    for i in range(piece.groups):
        pivot = scratch.groups.head[i]
        share = 1 / max(tile.count[i], 1.0) if counted else even_share
        offset = tile.sums[i].first * share if centred else 0
        var = tile.sums[i].second * share - offset * offset
        mean = pivot + offset
        better = <real>mean
        moves = (not 2 * offset * offset <= var) & (fabs(better - pivot) > 0)
        moves &= better - better == 0
        tile.mean[i] = mean
        tile.var[i] = 0 if var < 0 else var
        scratch.settled[i] = not moves
        moved |= moves
    return not moved


cdef void move_pivots(
    const Job* job, const Piece* piece, Tile* tile, Scratch* scratch
) noexcept nogil:
    """The rows family sums again only the groups that moved, and the columns family all."""
    cdef Py_ssize_t i
    cdef real pivot, better
    scratch.again = True
    for i in range(piece.groups):
        pivot, better = scratch.groups.head[i], tile.mean[i]
        scratch.groups.head[i] = pivot if scratch.settled[i] else better
    if job.tiling.columns:
        clear_sums(job, piece, tile)
        return
    for i in range(piece.groups):
        if not scratch.settled[i]:
            tile.sums[i], tile.count[i] = Pair(0, 0), values_in(job, piece)


cdef bint measure(const Job* job, const Piece* piece, Tile* tile, void* space) noexcept nogil:
    cdef Scratch* scratch = <Scratch*>space
    cdef Sink sink = Sink(&tile.sums[0], &tile.count[0], NULL, scratch)
    cdef Py_ssize_t i, groups = piece.groups
    cdef real pivot
    cdef int attempt
    scratch.again = False
    if job.call.centred and not (job.tiling.columns or job.counts):
        run(PIVOTS, job, piece, tile, &sink)
    else:
        memset(scratch.groups.head, 0, groups * sizeof(real))
        if job.call.centred:
            sample_pivots(job, piece[0], tile, &sink)
    for i in range(groups):
        pivot = scratch.groups.head[i]
        scratch.groups.head[i] = pivot if pivot - pivot == 0 else 0

    clear_sums(job, piece, tile)
    for attempt in range(ATTEMPTS):
        if attempt:
            move_pivots(job, piece, tile, scratch)
        run(CENTRED_SUMS, job, piece, tile, &sink)
        if judge_pivots(job, piece, tile, scratch, True) if job.counts else (
            judge_pivots(job, piece, tile, scratch, False)
        ):
            break
    if DOUBLE_PRECISION:
        return False

    # Overflow shows as inf or NaN. Underflow needs a small mean too, or values differ by more.
    cdef double tiny = 2.0**-80 if job.tiny_var_matters else 0
    cdef Flag found = 0
    for i in range(groups):
        tile.extreme[i] = (not tile.var[i] <= FLT_MAX) | (
            (tile.var[i] < tiny) & (fabs(tile.mean[i]) < 2.0**-16) & (tile.count[i] > 0)
        )
        found |= tile.extreme[i]
    return found


cdef void invert(const Job* job, Tile* tile, Py_ssize_t groups) noexcept nogil:
    cdef double inside = job.call.eps if job.call.scaling == INSIDE_SQRT else 0
    cdef double outside = job.call.eps - inside, ddof = job.call.ddof, count, var, divisor
    # An infinite variance of x's own has overflowed, and an rstd of 0 would hide that.
    cdef double beyond = 0 if job.call.given_var.data else NAN
    cdef Py_ssize_t i
    if job.call.scaling == UNSCALED:
        for i in range(groups):
            tile.rstd[i] = 1
        return
    if ddof:
        for i in range(groups):
            count = tile.count[i]
            tile.rstd[i] = tile.var[i] * (count / (count - ddof)) if count > ddof else NAN
    for i in range(groups):
        var = tile.rstd[i] if ddof else tile.var[i]
        divisor = sqrt(var + inside) + outside
        tile.rstd[i] = 0 if (divisor == 0) | (tile.count[i] == 0) else (
            beyond if var == INFINITY else 1 / divisor
        )


cdef bint mark_extremes(const Job* job, Tile* tile, Py_ssize_t groups) noexcept nogil:
    """Within these limits x - head, and rstd times a tame weight, stay in float32's normal range.

    Backward has a lower one, since rstd multiplies what g * weight has lost to underflow.
    """
    cdef double rstd, largest = 2.0**20 if job.call.dy.data else 2.0**60
    cdef Flag found = 0
    cdef Py_ssize_t i
    for i in range(groups):
        rstd = tile.rstd[i]
        tile.extreme[i] = (
            (rstd > largest) | ((rstd < 2.0**-60) & (rstd > 0)) | (fabs(tile.mean[i]) > 2.0**100)
        )
        found |= tile.extreme[i]
    return found
