# A piece's mean and variance, and what follows from them.
#
# The sums are taken around a pivot. var = E[d^2] - E[d]^2 is trusted only once E[d]^2 is at most
# half of it, so the subtraction cannot cancel. Otherwise the pivot moves to the mean just found
# and the group, still in cache, is summed again. Most data needs one pass.

from libc.float cimport FLT_MAX
from libc.math cimport NAN, fabs, sqrt
from libc.string cimport memcpy, memset

from fastnorm._call cimport INSIDE_SQRT, OUTSIDE_SQRT
from fastnorm._cpu.job cimport CENTRED_SUMS, Flag, Job, Piece, Sink, Tile
from fastnorm._cpu.kernels.simd cimport DOUBLE_PRECISION, real

cdef enum:
    ATTEMPTS = 4  # a constant settles in three
    SAMPLE_VALUES = 48  # enough to bring E[d]^2 below var / 2, five standard errors away
    SAMPLED_ROWS = 256  # values in a group from which a sample costs less than it saves
    SAMPLED_RUN = 2048


cdef bint attempt(const Job* job, const Piece* piece, Tile* tile, void* scratch) noexcept nogil:
    """Sum the unsettled groups around their pivots, and move those that were poor.

    True if none moved.
    """
    cdef Flag* settled = (<Scratch*>scratch).settled
    cdef Py_ssize_t i, groups = piece.groups
    cdef double count = 0 if job.counts else piece.rows * (piece.stop - piece.start)
    cdef Sink sink = Sink(&tile.sums[0], &tile.count[0], NULL, scratch)
    for i in range(groups):
        tile.count[i] = tile.count[i] if settled[i] else count
        tile.sums[i].first = tile.sums[i].first if settled[i] else 0
        tile.sums[i].second = tile.sums[i].second if settled[i] else 0
    run(CENTRED_SUMS, job, piece, tile, &sink)

    cdef double centred = job.call.centred, share, offset, var, mean, better
    cdef double even_share = 1 / max(count, 1.0)
    cdef bint counted = job.counts
    cdef Flag moves, moved = 0, skips = has_long_stretches(job)
    for i in range(groups):
        share = 1 / max(tile.count[i], 1.0) if counted else even_share
        offset = tile.sums[i].first * share if centred else 0
        var = tile.sums[i].second * share - offset * offset
        mean = tile.pivot[i] + offset
        better = <real>mean
        moves = (not 2 * offset * offset <= var) & (fabs(better - tile.pivot[i]) > 0)
        moves &= better - better == 0
        tile.mean[i] = mean
        tile.var[i] = 0 if var < 0 else var
        tile.pivot[i] = better if moves else tile.pivot[i]
        settled[i] = skips & (not moves)
        moved |= moves
    return not moved


cdef bint measure(const Job* job, const Piece* piece, Tile* tile, void* scratch) noexcept nogil:
    cdef Py_ssize_t i, groups = piece.groups, length = piece.stop - piece.start
    cdef Piece sample = piece[0]
    cdef Flag* settled = (<Scratch*>scratch).settled
    memset(tile.pivot, 0, groups * sizeof(double))
    memset(settled, 0, groups * sizeof(Flag))
    if job.call.centred and piece.rows * length >= (
        SAMPLED_ROWS if job.tiling.columns else SAMPLED_RUN
    ):
        sample.rows = max(piece.rows // 32, (SAMPLE_VALUES + length - 1) // length)
        if not job.tiling.columns and piece.rows < 16:
            sample.stop = piece.start + max(length // 32, SAMPLE_VALUES)
        attempt(job, &sample, tile, scratch)
        for i in range(groups):
            tile.pivot[i] = <real>tile.mean[i] if fabs(tile.mean[i]) <= FLT_MAX else 0
        memset(settled, 0, groups * sizeof(Flag))
    for i in range(ATTEMPTS):
        if attempt(job, piece, tile, scratch):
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
    cdef double outside = job.call.eps - inside, ddof = job.call.ddof, divisor, count
    cdef Py_ssize_t i
    memcpy(tile.rstd, tile.var, groups * sizeof(double))
    if ddof:
        for i in range(groups):
            count = tile.count[i]
            tile.rstd[i] = tile.var[i] * (count / (count - ddof)) if count > ddof else NAN
    if job.call.scaling == INSIDE_SQRT or job.call.scaling == OUTSIDE_SQRT:
        for i in range(groups):
            divisor = sqrt(tile.rstd[i] + inside) + outside
            tile.rstd[i] = 0 if (divisor == 0) | (tile.count[i] == 0) else 1 / divisor
    else:
        for i in range(groups):
            tile.rstd[i] = 1


cdef bint mark_extremes(Tile* tile, Py_ssize_t groups) noexcept nogil:
    """Within these limits x - head and rstd * weight stay in float32's normal range."""
    cdef Flag found = 0
    cdef double rstd
    cdef Py_ssize_t i
    for i in range(groups):
        rstd = tile.rstd[i]
        tile.extreme[i] = (
            (rstd > 2.0**26) | ((rstd < 2.0**-26) & (rstd > 0)) | (fabs(tile.mean[i]) > 2.0**100)
        )
        found |= tile.extreme[i]
    return found
