# Which of a group's values give the first guess at its mean.
#
# Needs scratch.pxi, walk.pxi, `clear_sums`, `walk_piece` and `run_kernel`.

from fastnorm._call cimport GROUP, ROW
from fastnorm._cpu.job cimport CENTRED_SUMS, PIVOTS, Job, Piece, Tile
from fastnorm._cpu.kernels.simd cimport LANES, real, splat
from fastnorm._cpu.thresholds cimport SAMPLE_ROWS, SAMPLE_VALUES, SAMPLED_VALUES


cdef inline bint picks_vectors(const Job* job) noexcept nogil:
    """The rows family does, where every value counts."""
    return job.call.centred and not (job.tiling.columns or job.counts)


cdef void plan_picks(Walk* walk, const Piece* piece) noexcept nogil:
    """A few vectors, spread over the group since its channels or ends may differ."""
    if not picks_vectors(walk.job):
        return
    cdef unsigned length = piece.stop - piece.start, in_row = (length + LANES - 1) // LANES
    cdef unsigned vectors = in_row * piece.rows, n = min(length, <unsigned>LANES), vector, row, i
    cdef unsigned wanted = max(vectors // 24, (SAMPLE_VALUES + n - 1) // n)
    walk.picks = min(wanted, vectors, <unsigned>MOST_PICKS)
    walk.pick_lanes, walk.pick_share = n, 1.0 / (walk.picks * n)
    cdef unsigned gap = vectors // walk.picks
    cdef Py_ssize_t row_step = step_along(walk.job, ROW).at
    for i in range(walk.picks):
        vector = i * gap + gap // 2
        row = vector // in_row if vector >= in_row else 0
        walk.pick_at[i] = row * row_step + min((vector - row * in_row) * LANES, length - n)


cdef inline void find_pivots(Walk* walk, const Piece* piece, Tile* tile) noexcept nogil:
    cdef Stretches groups
    if not picks_vectors(walk.job):
        fill(walk.scratch.groups.head + piece.slot, splat(0), piece.groups)
        if walk.job.call.centred:
            sample_pivots(walk, piece[0], tile)
        return
    groups.step = step_along(walk.job, GROUP)
    groups.first = place_of(walk.job, piece, piece.first_row)
    groups.first.at += piece.start
    groups.count, groups.length = piece.groups, piece.stop - piece.start
    walk.step = PIVOTS
    run_kernel(walk, &groups)
    walk.step = CENTRED_SUMS


cdef void sample_pivots(Walk* walk, Piece sample, Tile* tile) noexcept nogil:
    """The mean of some rows, or of the start of each. The pivots stay 0 if the piece is small."""
    cdef const Job* job = walk.job
    cdef Py_ssize_t length = sample.stop - sample.start, rows, ahead = walk.ahead, i
    cdef Py_ssize_t groups = min(sample.groups, job.call.loops.size[<int>GROUP])
    if job.tiling.columns:
        rows = max((SAMPLE_VALUES + length - 1) // length, SAMPLE_ROWS)
        if sample.rows < 3 * rows or sample.rows * length * groups < SAMPLED_VALUES:
            return
        sample.rows, sample.row_step, walk.ahead = rows, sample.rows // rows, 0
    elif sample.rows * length < SAMPLED_VALUES:
        return
    else:
        sample.stop = sample.start + min(max(length // 32, 2 * SAMPLE_VALUES), length)
    clear_sums(job, &sample, tile)
    walk_piece(walk, &sample, tile)
    walk.ahead = ahead
    cdef real* pivots = walk.scratch.groups.head
    cdef real mean
    for i in range(sample.slot, sample.slot + sample.groups):
        mean = <real>tile.sums[i].first / <real>tile.count[i]
        pivots[i] = mean if mean - mean == 0 else 0
