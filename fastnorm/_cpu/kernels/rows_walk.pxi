# Turns a piece of the rows family into stretches for its loops, and readies their weights.
#
# Needs storage.pxi, scratch.pxi, walk.pxi, streaming.pxi, and CHAIN from formulas.pxi.

from libc.stdint cimport uintptr_t

from fastnorm._call cimport CHANNEL, GROUP, ROW, RUN, Buffer
from fastnorm._cpu.job cimport (
    ALL_REAL, CENTRED_SUMS, GRADIENT, Job, Piece, Staged, from_index, pass_groups,
)
from fastnorm._cpu.kernels.simd cimport real, splat, vec


cdef inline void walk_rows(Walk* walk, const Piece* piece) noexcept nogil:
    if walk.by_channel:
        walk_channels(walk, piece)
    else:
        walk_groups(walk, piece)


cdef void walk_groups(Walk* walk, const Piece* piece) noexcept nogil:
    """Each row of a group is one stretch."""
    cdef const Job* job = walk.job
    cdef bint down = piece.groups == 1
    cdef bint jumps = walk.step != CENTRED_SUMS or walk.mask  # as weights may between samples
    cdef Py_ssize_t row, last = piece.first + piece.groups
    cdef Stretches stretches
    cdef Piece part
    stretches.step = step_along(job, ROW if down else GROUP)
    for row in range(piece.first_row, piece.first_row + (1 if down else piece.rows)):
        part = piece[0]
        while True:
            part.groups = last - part.first
            if jumps:
                part.groups = min(part.groups, job.call.loops.size[<int>GROUP] - part.group)
            stretches.count = piece.rows if down else part.groups
            stretches.first, stretches.column = place_of(job, &part, row), 0
            trim(walk, &stretches, piece.start, piece.stop - piece.start)
            stretches.column = 0
            if walk.lanes == OWN_WEIGHTS:
                stretches.first.weight_at += piece.start
                hand_over_by_weights(walk, &stretches)
            else:
                hand_over(walk, &stretches)
            if part.first + part.groups == last:
                break
            pass_groups(&part, &job.call.loops)


cdef void walk_channels(const Walk* walk, const Piece* piece) noexcept nogil:
    """Each run is one stretch. A chunk may begin and end within one."""
    cdef const Job* job = walk.job
    cdef Py_ssize_t run = job.call.loops.size[<int>RUN], position = piece.start
    cdef Py_ssize_t channel = position // run if position else 0, skipped = position - channel * run
    cdef Py_ssize_t length, row, _
    cdef Stretches stretches
    cdef Piece part
    stretches.step = step_along(job, CHANNEL)
    while position < piece.stop:
        length = min(run - skipped, piece.stop - position)
        stretches.count = (piece.stop - position) // run if length == run else 1
        for row in range(piece.first_row, piece.first_row + piece.rows):
            part = piece[0]
            part.groups = 1
            for _ in range(piece.groups):
                stretches.first, stretches.column = place_of(job, &part, row), 0
                advance(&stretches.first, &stretches.step, channel)
                trim(walk, &stretches, skipped, length)
                hand_over(walk, &stretches)
                pass_groups(&part, &job.call.loops)
        position += stretches.count * length
        channel += stretches.count
        skipped = 0


cdef void walk_residual(const Walk* walk, const Piece* piece) noexcept nogil:
    """For both families."""
    cdef const Job* job = walk.job
    cdef Stretches groups
    cdef Py_ssize_t row, rows = piece.rows
    groups.step = step_along(job, GROUP)
    groups.count, groups.length = piece.groups, piece.stop - piece.start
    if job.tiling.joins_samples:  # They lie end to end.
        groups.count, groups.length, rows = 1, rows * piece.groups * groups.length, 1
    elif groups.length == groups.step.at:
        groups.count, groups.length = 1, piece.groups * groups.length
    for row in range(piece.first_row, piece.first_row + rows):
        groups.first = place_of(job, piece, row)
        groups.first.at += piece.start
        run_kernel(walk, &groups)


cdef inline void hand_over_by_weights(Walk* walk, Stretches* rows) noexcept nogil:
    """Where each lane has its own: in runs of rows that can share a copy, or a chain of sums."""
    cdef Py_ssize_t left = rows.count
    while left:
        stage_parameters(walk, rows.first.weight_at, rows.length)
        rows.count = left
        if rows.step.weight_at and (walk.step == GRADIENT or walk.converts):
            rows.count = 1
        if walk.step == GRADIENT:
            rows.count = join_chain(walk, rows.first.weight_at, rows.length, rows.count)
        hand_over(walk, rows)
        advance(&rows.first, &rows.step, rows.count)
        left -= rows.count


cdef inline void stage_parameters(Walk* walk, Py_ssize_t at, Py_ssize_t length) noexcept nogil:
    cdef const Job* job = walk.job
    stage(walk, &walk.weight, &walk.lane_arrays.weight, job.call.weight, 1, at, length)
    if job.centred or walk.form > ALL_REAL:
        stage(walk, &walk.bias, &walk.lane_arrays.bias, job.call.bias, 0, at, length)


cdef inline void stage(
    Walk* walk, Parameter* parameter, Staged* copy, Buffer given, real absent, Py_ssize_t at,
    Py_ssize_t length,
) noexcept nogil:
    """A thread keeps a copy that is aligned and of reals, unless the original serves as well."""
    cdef Buffer source = from_index(given, at) if given.data else reals(NULL)
    cdef bint converts = source.dtype != reals(NULL).dtype
    if given.data and not converts and (
        not walk.job.reuses_weights or <uintptr_t>source.data % sizeof(vec) == 0
    ):
        parameter[0] = Parameter(given, -1)
        return
    walk.converts |= converts
    parameter[0] = Parameter(reals(<real*>copy.values), 0)
    if copy.source == source.data and copy.length == length and copy.item == sizeof(real):
        return
    copy.source, copy.length, copy.item = source.data, length, sizeof(real)
    if given.data:
        convert(source, parameter.array, length)
    else:
        fill(<real*>copy.values, splat(absent), length)


cdef inline Py_ssize_t join_chain(
    Walk* walk, Py_ssize_t weight_at, Py_ssize_t length, Py_ssize_t rows
) noexcept nogil:
    """How many of these rows the weights' sums can take before they move on to float64."""
    cdef Chain* chain = &walk.chain
    if chain.rows == CHAIN or chain.weight_at != weight_at:
        hand_in_weight_sums(walk)
    if chain.rows == 0:
        chain.weight_at, chain.length = weight_at, length
        clear_columns(<real*>walk.lane_arrays.first, <real*>walk.lane_arrays.second, length)
    rows = min(rows, CHAIN - chain.rows)
    chain.rows += rows
    return rows


cdef void hand_in_weight_sums(Walk* walk) noexcept nogil:
    if walk.chain.rows and walk.weight_sums:
        add_columns(
            walk.weight_sums + walk.chain.weight_at, <real*>walk.lane_arrays.first,
            <real*>walk.lane_arrays.second, walk.chain.length,
        )
    walk.chain.rows = 0
