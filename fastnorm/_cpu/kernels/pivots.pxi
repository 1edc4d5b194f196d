# The PIVOTS pass: a first guess at each group's mean, for the rows family where every value
# counts. It averages a few vectors, spread over the group since its channels or ends may differ.
#
# Needs format_t, storage.pxi, scratch.pxi, walk.pxi and `run_kernel`.

from fastnorm._call cimport GROUP, ROW, Buffer
from fastnorm._cpu.job cimport Piece
from fastnorm._cpu.kernels.simd cimport LANES, lane_sum, real, vec

cdef enum:
    SAMPLE_VALUES = 32  # a pivot must be within 0.7 deviations of the mean: four standard errors


cdef inline void average_lanes(
    format_t* form, const Walk* walk, const Stretches* groups, int n
) noexcept nogil:
    cdef Buffer x = walk.job.source
    cdef Scratch* scratch = walk.scratch
    cdef Py_ssize_t group, at = groups.first.at, width = groups.step.at
    cdef int i, picks = walk.picks
    cdef real share = <real>1 / (picks * n)
    cdef vec total
    for group in range(groups.count):
        total = read_number(form, x, at + walk.pick_at[0], n)
        for i in range(1, picks):
            total = total + read_number(form, x, at + walk.pick_at[i], n)
        scratch.groups.head[group] = lane_sum(total) * share
        at += width


cdef void average_picks(format_t* form, const Walk* walk, const Stretches* groups) noexcept nogil:
    if groups.length == LANES:
        average_lanes(form, walk, groups, LANES)
    else:
        average_lanes(form, walk, groups, groups.length)


cdef void walk_picks(Walk* walk, const Piece* piece) noexcept nogil:
    cdef unsigned length = piece.stop - piece.start, in_row = (length + LANES - 1) // LANES
    cdef unsigned vectors = in_row * piece.rows, n = min(length, <unsigned>LANES), vector, row, i
    cdef unsigned wanted = max(vectors // 24, (SAMPLE_VALUES + n - 1) // n)
    walk.picks = min(wanted, vectors, <unsigned>MOST_PICKS)
    cdef unsigned gap = vectors // walk.picks
    cdef Py_ssize_t row_step = step_along(walk.job, ROW).at
    for i in range(walk.picks):
        vector = i * gap + gap // 2
        row = vector // in_row if vector >= in_row else 0
        walk.pick_at[i] = row * row_step + min((vector - row * in_row) * LANES, length - n)

    cdef Stretches groups
    groups.step = step_along(walk.job, GROUP)
    groups.first = place_of(walk.job, piece, piece.first_row)
    groups.first.at += piece.start
    groups.count, groups.length = piece.groups, n
    run_kernel(walk, &groups)
